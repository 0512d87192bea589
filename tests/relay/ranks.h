/* Ranks that connect over NCCL, for the tests that run each in a process of its own. */
#ifndef TESTS_RELAY_RANKS_H
#define TESTS_RELAY_RANKS_H

#include "job.h"

/* The ranks of different hosts, each of which has its own name for the channel. */
enum { HOSTS = 3 };
extern const char *const hosts[HOSTS];

wcast_relay *open_on(const char *name, int gpu, int64_t timeout_ns);

/* On the first GPU. NCCL is told that each rank has a host to itself, and so lets them share it. */
wcast_relay *open_as_host(int rank);

/* The file through which rank 0 gives the others its id. */
const char *id_file(void);
wcast_status connect_as(wcast_relay *relay, int rank, int rank_count);

#endif
