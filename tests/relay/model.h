/* Weights of many sizes in host memory, for the tests of what a relay leaves out. A version's step
 * is a digest of all its bytes. */
#ifndef TESTS_RELAY_MODEL_H
#define TESTS_RELAY_MODEL_H

#include "job.h"

enum { MODEL_TENSORS = 12, MODEL_ALL = (1 << MODEL_TENSORS) - 1 };

/* Must not move. */
typedef struct model {
    wcast_tensor tensors[MODEL_TENSORS];
    int64_t lengths[MODEL_TENSORS];
    size_t size_bytes;
    wcast_version held; /* by an actor */
} model;

/* All zeros. The first two tensors have `large_bytes`, and the rest are small or empty. */
void model_create(model *self, int64_t large_bytes);
void model_free(model *self);

/* Changes about one in `one_in` of a tensor's pairs of bytes, often to a NaN or a signed zero. */
void model_change(model *self, int tensor, uint64_t one_in, uint64_t *random);

wcast_publisher *model_own_as(const char *name, const model *self, wcast_device memory,
                              uint32_t slots);
wcast_publisher *model_own(const model *self, wcast_device memory, uint32_t slots); /* as NAME */

/* Publishes the tensors in `mask` and flushes, without waiting for a slot. */
wcast_status model_publish(const model *self, wcast_publisher *publisher, unsigned mask, bool keep);

/* Pulls version `number`, or with 0 the newest, and checks its bytes against its step. */
wcast_status model_pull(model *self, wcast_subscriber *subscriber, uint64_t number,
                        int64_t timeout_ns);

int64_t model_digest(const model *self);

#endif
