/* Weights that show whether they are whole. Every word of a tensor derives from its place and the
 * tensor's stamp, and the stamps that belong together travel as the version's step. */
#ifndef TESTS_FAULTS_PAYLOAD_H
#define TESTS_FAULTS_PAYLOAD_H

#include "support/memory.h"

#define CHANNEL "policy"

enum { PAYLOAD_TENSORS = 3, PAYLOAD_ALL = 7, PAYLOAD_STAMP_BITS = 21 };

typedef struct payload {
    wcast_tensor tensors[PAYLOAD_TENSORS];
    int64_t stamps; /* that it was last filled with, packed */
    const char *only[PAYLOAD_TENSORS];
} payload;

payload payload_create(wcast_device device);
void payload_free(payload *weights);

/* Packed stamps: the low bits of `stamp` for the tensors in `mask`, and `others` for the rest. */
int64_t payload_stamps(unsigned mask, uint64_t stamp, int64_t others);

/* Fills the tensors in `mask`, which may be a claim's, with their stamps. */
void payload_fill(const wcast_tensor *tensors, unsigned mask, int64_t stamps);

/* Gives the tensors in `mask` a new stamp, and returns the options that publish just those. */
wcast_publish_options payload_change(payload *weights, unsigned mask, uint64_t stamp);

/* The tensors' packed stamps. Fails the test if any one tensor is torn. */
int64_t payload_read(const wcast_tensor *tensors);

/* For plain tests: creates CHANNEL; publishes every tensor, waiting for no reader; and pulls every
 * tensor, checks them and returns the version's number. */
wcast_status payload_own(payload *weights, uint32_t slots, wcast_publisher **publisher);
wcast_status payload_publish(payload *weights, wcast_publisher *publisher, uint64_t stamp);
uint64_t payload_pull(payload *weights, wcast_subscriber *subscriber);

#endif
