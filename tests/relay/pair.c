/* Opening and stepping a pair of ranks. */
#include "pair.h"

#include <pthread.h>
#include <stdio.h>

static void pair_connect(pair *ranks, wire *shared, wire_end *ends, const wcast_device *devices) {
    for (int rank = 0; rank < 2; rank++) {
        ends[rank] = (wire_end){.shared = shared, .rank = rank, .device = devices[rank]};
        wcast_link link = wire_link(&ends[rank]);
        CHECK_OK(wcast_relay_connect(ranks->relays[rank], &link));
    }
}

void pair_open_between(pair *ranks, const char *near_name, const char *far_name, wcast_device near,
                       wcast_device far) {
    *ranks = (pair){0};
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    options.device = near;
    CHECK_OK(wcast_relay_open(near_name, &options, &ranks->relays[0]));
    options.device = far;
    options.timeout_ns = WCAST_SECOND / 5; /* the wire has none: this is for its readers */
    CHECK_OK(wcast_relay_open(far_name, &options, &ranks->relays[1]));
    pair_connect(ranks, &ranks->wires[0], ranks->ends, (wcast_device[]){near, far});
}

void pair_open_on(pair *ranks, const char *far_name, wcast_device near, wcast_device far) {
    pair_open_between(ranks, NAME, far_name, near, far);
}

void pair_open(pair *ranks) {
    pair_open_on(ranks, FAR, test_device(), test_device());
}

void pair_reconnect(pair *ranks) {
    pair_connect(ranks, &ranks->wires[1], ranks->later_ends,
                 (wcast_device[]){ranks->ends[0].device, ranks->ends[1].device});
}

void pair_close(pair *ranks) {
    CHECK_OK(wcast_relay_close(ranks->relays[0]));
    CHECK_OK(wcast_relay_close(ranks->relays[1]));
}

static void *step_far(void *context) {
    pair *ranks = context;
    ranks->far_status = wcast_relay_step(ranks->relays[1], false, &ranks->versions[1]);
    snprintf(ranks->far_message, sizeof ranks->far_message, "%s", wcast_last_error());
    return NULL;
}

wcast_status try_step(pair *ranks) {
    pthread_t far;
    CHECK_EQ(pthread_create(&far, NULL, step_far, ranks), 0);
    wcast_status status = wcast_relay_step(ranks->relays[0], false, &ranks->versions[0]);
    CHECK_EQ(pthread_join(far, NULL), 0);
    return status;
}

uint64_t step(pair *ranks) {
    CHECK_OK(try_step(ranks));
    if (ranks->far_status != WCAST_OK)
        FAIL("rank 1: %s", ranks->far_message);
    CHECK(memcmp(&ranks->versions[0], &ranks->versions[1], sizeof(wcast_version)) == 0);
    return ranks->versions[1].number;
}
