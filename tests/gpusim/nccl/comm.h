/* What the stand-in's communicators share. An id names a memory file of its maker's, so it works
 * only while that process lives. No rank ever learns of another's death. */
#ifndef NCCLSIM_COMM_H
#define NCCLSIM_COMM_H

#include "ncclsim.h"

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <stdatomic.h>

enum { MAX_RANKS = 16, MAX_WORDS = 512, INBOX_BYTES = 1 << 20 };

/* One rank's place in the shared file. Operations count from 1. */
typedef struct member {
    _Atomic int arrivals, seated;
    int rank_count;
    char place[128]; /* its host and GPU */

    _Atomic uint64_t shapes[2]; /* of its last two operations: serial << 48 | kind << 47 | count */
    _Atomic uint64_t summed;    /* the last sum for which it has posted words */
    int64_t words[2][MAX_WORDS];
    _Atomic uint64_t aborted_in;
    _Atomic uint64_t put, taken; /* chunks through the inbox */
    char inbox[INBOX_BYTES];
} member;

struct ncclComm {
    member *members; /* NULL if the id's maker had gone */
    int rank, rank_count, device;
    bool connected;
    ncclResult_t error;
    uint64_t operations, sums;
    struct operation *pending; /* issued, and not yet in its stream */
    int polls_left;            /* until it is */
    _Atomic bool aborted;
    _Atomic int references; /* the caller's, and one for each operation */
};

void comm_release(ncclComm_t comm);

/* Puts the pending operation in its stream. */
ncclResult_t launch_pending(ncclComm_t comm);

#endif
