/* Each rank posts its words, waits until all have, and adds them up for itself. */
#include "relay/shared_sum.h"

#include "shm/room.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* One for each rank, which alone writes it. A rank finishes a sum only when all have posted it, so
 * none is more than one sum ahead of another, and two sets of words in turn are enough. */
typedef struct rank_entry {
    _Atomic uint64_t sums; /* posted so far */
    wc_futex futex;        /* all ranks use rank 0's */
    int64_t words[];       /* the even sums' and then the odd sums' */
} rank_entry;

static size_t entry_bytes(const wc_shared_sum *sum) {
    return sizeof(rank_entry) + 2 * sum->most_words * sizeof(int64_t);
}

static rank_entry *entry_of(const wc_shared_sum *sum, int32_t rank) {
    return (rank_entry *)(sum->mapping.base + (size_t)rank * entry_bytes(sum));
}

wcast_status wc_shared_sum_run(const wc_shared_sum *sum, int64_t *words, size_t count,
                               wc_wait *wait) {
    rank_entry *own = entry_of(sum, sum->rank);
    wc_futex *futex = &entry_of(sum, 0)->futex;
    uint64_t serial = atomic_load(&own->sums) + 1;
    size_t first = serial % 2 * sum->most_words;
    memcpy(own->words + first, words, count * sizeof *words);
    atomic_store(&own->sums, serial); /* hands the words to the other ranks' loads below */
    wc_futex_wake(futex);
    for (int32_t rank = 0; rank < sum->rank_count; rank++) {
        const rank_entry *theirs = entry_of(sum, rank);
        if (theirs == own)
            continue;
        while (atomic_load(&theirs->sums) < serial)
            WC_TRY(wc_wait_on(wait, futex, "the other ranks"));
        for (size_t i = 0; i < count; i++)
            words[i] = (int64_t)((uint64_t)words[i] + (uint64_t)theirs->words[first + i]);
    }
    return WCAST_OK;
}

/* Any rank may be the first to come, so each creates the file. Zeros are its first state. */
static wcast_status map_file(wc_shared_sum *sum, const wc_path *path) {
    int fd;
    WC_TRY(wc_file_open(path, O_RDWR | O_CREAT, &fd));
    wcast_status status = wc_room_reserve(fd, path, (size_t)sum->rank_count * entry_bytes(sum),
                                          "run fewer ranks on this host");
    close(fd);
    return status == WCAST_OK ? wc_file_map(path, true, &sum->mapping) : status;
}

wcast_status wc_shared_sum_open(wc_shared_sum *sum, uint64_t token, wc_wait *wait) {
    wc_path path;
    WC_TRY(wc_path_folder(&path));
    size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, "/.weightcast-sums-%" PRIx64, token);
    wcast_status status = map_file(sum, &path);
    if (status == WCAST_OK) /* once a sum is over, every rank has the file */
        status = wc_shared_sum_run(sum, &(int64_t){0}, 1, wait);
    unlink(path.text);
    return status == WCAST_ERR_NOT_FOUND ? WCAST_ERR_PEER_LOST
                                         : status; /* a rank gave up and removed it */
}

void wc_shared_sum_close(wc_shared_sum *sum) {
    wc_file_unmap(&sum->mapping);
}
