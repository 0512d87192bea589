/* The wire's collectives. */
#include "wire.h"

#include <unistd.h>

static bool meet(const wire_end *end) {
    uint64_t count = ++end->shared->arrivals[end->rank];
    for (;; usleep(100)) {
        bool cut = end->shared->cut;
        if (end->shared->arrivals[!end->rank] >= count)
            return true;
        if (cut)
            return false;
    }
}

static wcast_status sum(void *context, int64_t *words, size_t count) {
    wire_end *end = context;
    end->sums++;
    CHECK(count * sizeof *words <= sizeof *end->shared->words);
    memcpy(end->shared->words[end->rank], words, count * sizeof *words);
    if (!meet(end))
        return WCAST_ERR_PEER_LOST;
    for (size_t i = 0; i < count; i++)
        words[i] = (int64_t)((uint64_t)words[i] + (uint64_t)end->shared->words[!end->rank][i]);
    return meet(end) ? WCAST_OK : WCAST_ERR_PEER_LOST;
}

static bool carry(const wire_end *end, char *data, size_t size_bytes) {
    if (end->rank == 0)
        test_read(end->device, end->shared->bytes, data, size_bytes);
    if (end->shared->cut || !meet(end))
        return false;
    if (end->rank == 1)
        test_write(end->device, data, end->shared->bytes, size_bytes);
    return meet(end);
}

static wcast_status broadcast(void *context, void *data, size_t size_bytes) {
    wire_end *end = context;
    size_t half = size_bytes / 2;
    CHECK(size_bytes <= SLOT_BYTES);
    end->transfers += size_bytes == SLOT_BYTES;
    if (!carry(end, data, half))
        return WCAST_ERR_PEER_LOST;
    if (end->in_transfer && size_bytes == SLOT_BYTES)
        end->in_transfer(end->context);
    return carry(end, (char *)data + half, size_bytes - half) ? WCAST_OK : WCAST_ERR_PEER_LOST;
}

static bool close_end(void *context) {
    const wire_end *end = context;
    end->shared->cut = true;
    return true;
}

wcast_link wire_link(wire_end *end) {
    wcast_link link = WCAST_LINK_INIT;
    link.rank = end->rank;
    link.rank_count = 2;
    link.context = end;
    link.broadcast = broadcast;
    link.sum = sum;
    link.close = close_end;
    return link;
}
