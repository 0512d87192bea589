/* A link between two ranks through memory that they share, as threads or as processes. */
#ifndef TESTS_RELAY_WIRE_H
#define TESTS_RELAY_WIRE_H

#include "job.h"

#include "relay/step.h"

/* A rank that opens this name is, to a relay, on another host. */
#define FAR "far"

/* Zeros at first. */
typedef struct wire {
    _Atomic uint64_t arrivals[2];
    _Atomic bool cut; /* every wait then fails; closing either end sets it */
    int64_t words[2][sizeof(wc_step_message) / sizeof(int64_t)];
    char bytes[VERSION_BYTES / 4];
} wire;

typedef struct wire_end {
    wire *shared;
    int rank;
    wcast_device device;
    char *room; /* NULL, or shared memory that takes the place of the wire's few bytes */
    size_t room_bytes;
    void (*in_transfer)(void *context); /* runs half way through each broadcast of tensors */
    void (*tamper)(void *context, void *data, size_t size_bytes); /* with what has arrived */
    void *context;
    wc_chunk chunk;               /* from the last sum, or zeros */
    int calls;                    /* broadcasts since that sum */
    int transfers, patches, sums; /* the first two count chunks of tensors */
    uint64_t bytes;               /* of all sums and broadcasts */
} wire_end;

/* The chunk that this sum announces, or NULL if it is another message or none. */
wc_chunk *wire_chunk_in(void *sum, size_t size_bytes);

/* The end must outlive the link. */
wcast_link wire_link(wire_end *end);

#endif
