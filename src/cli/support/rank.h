/* The ranks of an NCCL relay: one in this process, or one child for each of a host's GPUs. */
#ifndef CLI_RANK_H
#define CLI_RANK_H

#include <limits.h>
#include <weightcast/publisher.h>
#include <weightcast/relay.h>

#include "cli/support/child.h"

enum { CLI_MAX_GPUS = 64 };

/* Without pointers, since it travels to a child. */
typedef struct cli_rank {
    char name[WCAST_MAX_NAME + 2]; /* with room for the library to see that one is too long */
    char id_file[PATH_MAX];
    wcast_relay_options options;
    int32_t rank, rank_count;
    int64_t pause_ns;
    bool as_json;
    bool on_trial; /* for doctor: print nothing, and fail where it would connect again */
} cli_rank;

#define CLI_RANK_INIT                                                                              \
    { .options = WCAST_RELAY_OPTIONS_INIT, .pause_ns = WCAST_SECOND / 100 }

/* Relays until a stop is requested, connecting again whenever another rank is lost. */
bool cli_rank_run(const cli_rank *rank);

/* The children that relay to this host's GPUs. */
typedef struct cli_host_ranks {
    wcast_device devices[CLI_MAX_GPUS + 1]; /* by rank */
    int count;
    cli_child children[CLI_MAX_GPUS + 1];
    char id_file[PATH_MAX];
} cli_host_ranks;

/* Starts a rank like `pattern` on each of the devices. cli_host_ranks_stop must follow. */
bool cli_host_ranks_start(cli_host_ranks *ranks, const cli_rank *pattern);

/* Waits that long, or for a stop. Fails at once, and says why, if a rank ends. */
bool cli_host_ranks_watch(cli_host_ranks *ranks, int64_t timeout_ns);

/* Keeps cli_error() as it is. */
void cli_host_ranks_stop(cli_host_ranks *ranks);

#endif
