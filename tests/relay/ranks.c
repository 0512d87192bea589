/* Opens and connects the ranks of ranks.h. */
#include "ranks.h"

#include <stdio.h>
#include <stdlib.h>

const char *const hosts[HOSTS] = {NAME, "second", "third"};

wcast_relay *open_on(const char *name, int gpu, int64_t timeout_ns) {
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    options.device = WCAST_CUDA(gpu);
    options.timeout_ns = timeout_ns;
    wcast_relay *relay;
    CHECK_OK(wcast_relay_open(name, &options, &relay));
    return relay;
}

wcast_relay *open_as_host(int rank) {
    setenv("NCCL_HOSTID", hosts[rank], 1);
    return open_on(hosts[rank], 0, WCAST_FOREVER);
}

const char *id_file(void) {
    static char path[256];
    snprintf(path, sizeof path, "%s/id", getenv("WEIGHTCAST_DIR"));
    return path;
}

wcast_status connect_as(wcast_relay *relay, int rank, int rank_count) {
    wcast_nccl_options options = WCAST_NCCL_OPTIONS_INIT;
    options.rank = rank;
    options.rank_count = rank_count;
    options.id_file = id_file();
    options.pause_ns = WCAST_SECOND / 1000;
    return wcast_relay_connect_nccl(relay, &options);
}
