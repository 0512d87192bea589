/* A learner whose ranks each hold a part of every tensor. Each rank on the host writes its own
 * shards straight into one slot, and the version appears once all have.
 *
 * The handle is an ordinary publisher, on which wcast_publisher_publish takes the rank's shards
 * and is collective: the nth call of every rank makes one version, or fails on all of them. A call
 * that fails still counts, so ranks that carry on are in step again at their next one.
 * A streamed publish, from its begin to its commit, counts as one call.
 *
 * Caveats:
 * - Every publish needs all of the rank's shards, and the same `step` and `only` on every rank.
 *   Its timeout holds for each of two waits: for the others to call, and for them to write.
 * - With shards on a GPU, a publish waits for the others to call and for the publish before it,
 *   but not for its own stream. A rank that cannot reach the slots does wait for that.
 * - Once a rank has died or closed, every publish fails with WCAST_ERR_PEER_LOST. Close the others
 *   and create the publisher again; subscribers follow.
 * - If rank 0 is lost at the very commit, the others fail and yet the version may appear, whole.
 * - There is no filling in place and no moving average. */
#ifndef WEIGHTCAST_SHARD_H
#define WEIGHTCAST_SHARD_H

#include "publisher.h"

#define WCAST_MAX_GROUP_SIZE 256

/* One process's place among the ranks, which share a host and its shared-memory folder. */
typedef struct wcast_group {
    uint32_t rank, rank_count;
    uint64_t id; /* any number that the ranks agree on; keeps out another job's ranks */
} wcast_group;

/* Creates the channel together with the other ranks, who may call in any order, and waits for them
 * up to options->timeout_ns. Rank 0 owns the channel, and its other options and its ties hold.
 *
 * tensors[i] is this rank's part of a tensor and shards[i] says which; it may be empty. Every rank
 * names every tensor. Shards that are alike are replicas, and the lowest such rank writes. The
 * rest must tile their tensor, or all ranks fail with WCAST_ERR_MISMATCH. */
WCAST_API wcast_status wcast_publisher_create_sharded(const char *name, const wcast_tensor *tensors,
                                                      const wcast_shard *shards, size_t count,
                                                      wcast_group group,
                                                      const wcast_publisher_options *options,
                                                      wcast_publisher **publisher);

/* Call this in place of a publish that this rank cannot make, or to cancel a streamed one that it
 * has begun. The other ranks' publish then fails with `reason`. */
WCAST_API wcast_status wcast_publisher_withdraw(wcast_publisher *publisher, const char *reason);

#endif
