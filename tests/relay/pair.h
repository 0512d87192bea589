/* Two ranks of a relay on a wire. Rank 1 steps on a thread. */
#ifndef TESTS_RELAY_PAIR_H
#define TESTS_RELAY_PAIR_H

#include "wire.h"

/* Must not move. */
typedef struct pair {
    wire wires[2]; /* the second is for connecting again */
    wire_end ends[2], later_ends[2];
    wcast_relay *relays[2];
    wcast_version versions[2];
    wcast_status far_status;
    char far_message[1024];
} pair;

void pair_open_between(pair *ranks, const char *near_name, const char *far_name, wcast_device near,
                       wcast_device far);
void pair_open_on(pair *ranks, const char *far_name, wcast_device near, wcast_device far);
void pair_open(pair *ranks); /* rank 1 as FAR, and both on the tests' device */
void pair_reconnect(pair *ranks);
void pair_close(pair *ranks);

/* Gives rank 0's status. */
wcast_status try_step(pair *ranks);

/* Both must succeed and agree. Gives the number of the version that they have. */
uint64_t step(pair *ranks);

#endif
