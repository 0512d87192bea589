/* A model with memory for a learner and an actor, and channels between the two. */
#ifndef BENCH_RIG_H
#define BENCH_RIG_H

#include "measure.h"
#include "models.h"

/* Each side's tensors lie in one block, 64-byte aligned as PyTorch's are, so that a flat copy can
 * move the very same memory. */
typedef struct rig {
    model model;
    wcast_tensor *learner, *actor;
    char *learner_block, *actor_block;
    size_t block_bytes;
    uint32_t generation;
} rig;

typedef struct channel {
    rig *rig;
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    wcast_publish_options options;
    wcast_version held;
    uint32_t slots;
} channel;

/* Takes over the model. */
rig rig_create(model m);
void rig_free(rig *r);

/* Gives the learner's tensors new values. */
void rig_renew(rig *r);

/* The actor's elements that differ from the learner's. */
size_t rig_count_wrong(const rig *r);

/* Memory of the kind that slots are made of, already touched. Release it with munmap. */
char *map_shared(size_t size_bytes);

/* Opens both ends, and passes one version through. */
channel channel_open(rig *r, const char *name, wcast_dtype dtype);
channel channel_open_in(rig *r, const char *name, wcast_dtype dtype, wcast_device memory);
void channel_close(channel *c);
void channel_publish(channel *c);
void channel_pull(channel *c);

/* Gives what the channel publishes new values, passes them through, and counts the elements of the
 * whole model that then differ. */
size_t channel_count_wrong(channel *c);

#endif
