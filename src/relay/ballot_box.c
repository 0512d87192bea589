/* Each rank posts its words, waits until all have, and adds them up for itself. */
#include "relay/ballot_box.h"

#include "shm/room.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* One for each rank, which alone writes it. A rank finishes a sum only when all have posted it, so
 * none is more than one sum ahead of another, and two sets of words in turn are enough. */
typedef struct posting {
    _Atomic uint64_t sums; /* posted so far */
    wc_futex futex;        /* all ranks use rank 0's */
    int64_t words[];       /* the even sums' and then the odd sums' */
} posting;

static size_t posting_bytes(const wc_ballot_box *box) {
    return sizeof(posting) + 2 * box->most_words * sizeof(int64_t);
}

static posting *posting_of(const wc_ballot_box *box, int32_t rank) {
    return (posting *)(box->mapping.base + (size_t)rank * posting_bytes(box));
}

wcast_status wc_ballot_box_sum(const wc_ballot_box *box, int64_t *words, size_t count,
                               wc_wait *wait) {
    posting *own = posting_of(box, box->rank);
    wc_futex *futex = &posting_of(box, 0)->futex;
    uint64_t serial = atomic_load(&own->sums) + 1;
    size_t first = serial % 2 * box->most_words;
    memcpy(own->words + first, words, count * sizeof *words);
    atomic_store(&own->sums, serial); /* hands the words to the other ranks' loads below */
    wc_futex_wake(futex);
    for (int32_t rank = 0; rank < box->rank_count; rank++) {
        const posting *theirs = posting_of(box, rank);
        if (theirs == own)
            continue;
        while (atomic_load(&theirs->sums) < serial)
            WC_TRY(wc_wait_on(wait, futex, "the other ranks"));
        for (size_t i = 0; i < count; i++)
            words[i] = (int64_t)((uint64_t)words[i] + (uint64_t)theirs->words[first + i]);
    }
    return WCAST_OK;
}

/* Any rank may be the first to come, and a file of zeros is an empty box. */
static wcast_status map_file(wc_ballot_box *box, const wc_path *path) {
    int fd;
    WC_TRY(wc_file_open(path, O_RDWR | O_CREAT, &fd));
    wcast_status status = wc_room_reserve(fd, path, (size_t)box->rank_count * posting_bytes(box),
                                          "run fewer ranks on this host");
    close(fd);
    return status == WCAST_OK ? wc_file_map(path, true, &box->mapping) : status;
}

wcast_status wc_ballot_box_open(wc_ballot_box *box, uint64_t token, wc_wait *wait) {
    wc_path path;
    WC_TRY(wc_path_folder(&path));
    size_t length = strlen(path.text);
    snprintf(path.text + length, sizeof path.text - length, "/.weightcast-votes-%" PRIx64, token);
    wcast_status status = map_file(box, &path);
    if (status == WCAST_OK) /* once a sum is over, every rank has the file */
        status = wc_ballot_box_sum(box, &(int64_t){0}, 1, wait);
    unlink(path.text);
    return status == WCAST_ERR_NOT_FOUND ? WCAST_ERR_PEER_LOST : status; /* one gave up first */
}

void wc_ballot_box_close(wc_ballot_box *box) {
    wc_file_unmap(&box->mapping);
}
