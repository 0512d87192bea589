/* Sums between the ranks of one host, in shared memory. A rank that waits in one sleeps, where in
 * NCCL it would keep a kernel spinning on its GPU. */
#ifndef WC_RELAY_SHARED_SUM_H
#define WC_RELAY_SHARED_SUM_H

#include "shm/file.h"
#include "shm/wait.h"

/* A zeroed one is closed. */
typedef struct wc_shared_sum {
    wc_mapping mapping;
    int32_t rank, rank_count;
    size_t most_words; /* in one sum */
} wc_shared_sum;

static inline bool wc_shared_sum_is_open(const wc_shared_sum *sum) {
    return sum->mapping.base != NULL;
}

/* Collective. Set the other fields first. All ranks give the same `token`, which must be new. The
 * shared file is unlinked before this returns. Call wc_shared_sum_close even after a failure. */
wcast_status wc_shared_sum_open(wc_shared_sum *sum, uint64_t token, wc_wait *wait);

/* Collective: replaces each word by its sum over all ranks. After a failure, only close it. */
wcast_status wc_shared_sum_run(const wc_shared_sum *sum, int64_t *words, size_t count,
                               wc_wait *wait);

void wc_shared_sum_close(wc_shared_sum *sum);

#endif
