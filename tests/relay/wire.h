/* A link between two ranks through memory that they share, as threads or as processes. */
#ifndef TESTS_RELAY_WIRE_H
#define TESTS_RELAY_WIRE_H

#include "job.h"

/* A rank that opens this name is, to a relay, on another host. */
#define FAR "far"

/* Zeros at first. */
typedef struct wire {
    _Atomic uint64_t arrivals[2];
    _Atomic bool cut; /* every wait then fails; closing either end sets it */
    int64_t words[2][32];
    char bytes[SLOT_BYTES / 2];
} wire;

typedef struct wire_end {
    wire *shared;
    int rank;
    wcast_device device;
    void (*in_transfer)(void *context); /* runs half way through each broadcast of a slot */
    void *context;
    int transfers, sums;
} wire_end;

/* The end must outlive the link. */
wcast_link wire_link(wire_end *end);

#endif
