/* Sums between the ranks of one host, in shared memory. A rank that waits in one sleeps, where in
 * NCCL it would keep a kernel spinning on its GPU. */
#ifndef WC_RELAY_BALLOT_BOX_H
#define WC_RELAY_BALLOT_BOX_H

#include "shm/file.h"
#include "shm/wait.h"

/* A zeroed one is closed. */
typedef struct wc_ballot_box {
    wc_mapping mapping;
    int32_t rank, rank_count;
    size_t most_words; /* in one sum */
} wc_ballot_box;

static inline bool wc_ballot_box_is_open(const wc_ballot_box *box) {
    return box->mapping.base != NULL;
}

/* Collective. Set the box's other fields first. All ranks give the same `token`, which no other
 * box has had. The file is gone again when this returns, and the box must be closed even after a
 * failure. */
wcast_status wc_ballot_box_open(wc_ballot_box *box, uint64_t token, wc_wait *wait);

/* Collective: replaces each word by its sum over all ranks. After a failure only close the box. */
wcast_status wc_ballot_box_sum(const wc_ballot_box *box, int64_t *words, size_t count,
                               wc_wait *wait);

void wc_ballot_box_close(wc_ballot_box *box);

#endif
