/* The wire's collectives. */
#include "wire.h"

#include <unistd.h>

static bool meet(const wire_end *end) {
    if (end->shared->cut) /* or two ranks that arrive at the same moment would get through */
        return false;
    uint64_t count = ++end->shared->arrivals[end->rank];
    for (;; usleep(100)) {
        bool cut = end->shared->cut;
        if (end->shared->arrivals[!end->rank] >= count)
            return true;
        if (cut)
            return false;
    }
}

wc_chunk *wire_chunk_in(void *sum, size_t size_bytes) {
    wc_step_message *news = sum;
    if (size_bytes == sizeof *news && wc_forecast_holds(&news->forecast))
        return &news->forecast.first;
    return size_bytes == sizeof(wc_chunk_message) ? &((wc_chunk_message *)sum)->chunk : NULL;
}

static wcast_status sum(void *context, int64_t *words, size_t count) {
    wire_end *end = context;
    end->sums++;
    end->calls = 0;
    CHECK(count * sizeof *words <= sizeof *end->shared->words);
    memcpy(end->shared->words[end->rank], words, count * sizeof *words);
    if (!meet(end))
        return WCAST_ERR_PEER_LOST;
    for (size_t i = 0; i < count; i++)
        words[i] = (int64_t)((uint64_t)words[i] + (uint64_t)end->shared->words[!end->rank][i]);
    end->bytes += count * sizeof *words;
    if (end->tamper)
        end->tamper(end->context, words, count * sizeof *words);
    const wc_chunk *chunk = wire_chunk_in(words, count * sizeof *words);
    end->chunk = chunk ? *chunk : (wc_chunk){0};
    return meet(end) ? WCAST_OK : WCAST_ERR_PEER_LOST;
}

static bool carry(const wire_end *end, char *data, size_t size_bytes) {
    char *room = end->room ? end->room : end->shared->bytes;
    size_t most = end->room ? end->room_bytes : sizeof end->shared->bytes;
    for (size_t at = 0; at < size_bytes; at += most) {
        size_t part = size_bytes - at < most ? size_bytes - at : most;
        if (end->rank == 0)
            test_read(end->device, room, data + at, part);
        if (!meet(end))
            return false;
        if (end->rank == 1)
            test_write(end->device, data + at, room, part);
        if (!meet(end))
            return false;
    }
    return true;
}

static wcast_status broadcast(void *context, void *data, size_t size_bytes) {
    wire_end *end = context;
    size_t half = size_bytes / 2;
    bool has_tensors = end->chunk.piece_count != 0;
    if (end->calls++ == 0) {
        end->transfers += has_tensors;
        end->patches += end->chunk.is_patch != 0;
    }
    end->bytes += size_bytes;
    if (!carry(end, data, half))
        return WCAST_ERR_PEER_LOST;
    if (end->in_transfer && has_tensors)
        end->in_transfer(end->context);
    if (!carry(end, (char *)data + half, size_bytes - half))
        return WCAST_ERR_PEER_LOST;
    if (end->tamper)
        end->tamper(end->context, data, size_bytes);
    return WCAST_OK;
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
