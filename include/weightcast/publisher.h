/* The learner's end of a channel.
 *
 * A channel has a name and a few equal slots, each holding one whole version of its tensors. A
 * publish fills a slot that nobody reads and then makes it the head. Versions count from 1.
 *
 * By default there are two slots at first. A publish that finds none free adds one, up to
 * WCAST_MAX_SLOTS, if that leaves half of the free memory. On the host a thread adds it ahead of
 * need, in the pause after a publish that left none free. The thread also gives back slots that
 * have been idle for three seconds, or for ten minutes if a GPU uses them. The slots are on the
 * tensors' GPU if the first two fit in half of its free memory, and else on the host. With a single
 * slot, a publish waits for its readers to leave and overwrites it; if that publish is cancelled,
 * fails or dies, there is no version until the next.
 *
 * Caveats:
 * - The tensors of one call may be on the host and on any GPUs. Each GPU's share is only queued on
 *   its stream, and until that is done only later work on that stream may change or free them. The
 *   version appears when the last share is done.
 * - A publish waits for the share of a device that cannot reach the slots: the host's if they are
 *   on a GPU, and a GPU's without peer access to that one.
 * - A publish that fails after its call returned makes the next call fail, and its version
 *   number is used again.
 * - Close before main returns. Queued publishes are otherwise lost, and the library's threads may
 *   still be in CUDA while it shuts down.
 * - Slots in device memory end with their owner: after it dies or closes, nothing more is read
 *   from them or published to them until a successor takes the channel over. If a reader has yet to
 *   read the last version, a close first copies that to host memory. A close does not wait for
 *   readers to unmap the slots; a thread frees them once they have. */
#ifndef WEIGHTCAST_PUBLISHER_H
#define WEIGHTCAST_PUBLISHER_H

#include "tensor.h"

typedef struct wcast_publisher wcast_publisher;

/* Stores the castable floats whose names match a glob pattern, as in fnmatch(3), in one type. */
typedef struct wcast_dtype_rule {
    const char *pattern;
    wcast_dtype dtype; /* WCAST_DTYPE_NONE for each one's own */
} wcast_dtype_rule;

typedef struct wcast_publisher_options {
    size_t size;
    /* Where the slots are. By default that is the tensors' GPU if they fit there; see above. */
    wcast_device memory;
    wcast_dtype dtype;  /* store the castable floats in this type; by default each in its own */
    int64_t timeout_ns; /* for another process that is creating, removing or publishing */
    uint32_t slots;     /* exactly this many, or with 0 as many as are needed; see above */
    double ema_decay;   /* 0, or below 1 to publish a moving average; see wcast_publisher_create */
    bool resume;        /* adopt a predecessor's last version; see wcast_publisher_create */
    /* With slots 0: begin with one slot, for a channel that may never get a second version. */
    bool no_spare;
    /* Exceptions to `dtype`. The first that matches a name decides, and one that matches no name is
     * an error. Tied tensors that get different types are stored apart. */
    const wcast_dtype_rule *dtype_rules;
    size_t dtype_rule_count;
    const char *remote; /* NULL, or where a thread stores the versions; see remote.h */
    const wcast_remote_options *remote_options;
} wcast_publisher_options;
#define WCAST_PUBLISHER_OPTIONS_INIT                                                               \
    {                                                                                              \
        sizeof(wcast_publisher_options), WCAST_DEVICE_AUTO, WCAST_DTYPE_NONE, 60 * WCAST_SECOND,   \
            0, 0, false, false, NULL, 0, NULL, NULL                                                \
    }

typedef struct wcast_publish_options {
    size_t size;
    const char *const *only; /* the names of the tensors that changed; NULL means all */
    size_t only_count;
    int64_t step;       /* the caller's own tag, which readers get with the version */
    int64_t timeout_ns; /* for readers to free a slot, and for another publisher to finish */
    void *stream;
    bool keep;        /* the version holds its slot until wcast_publisher_release */
    const char *meta; /* NULL, or JSON that readers get with this version alone */
    wcast_streams streams;
} wcast_publish_options;
#define WCAST_PUBLISH_OPTIONS_INIT                                                                 \
    {                                                                                              \
        sizeof(wcast_publish_options), NULL, 0, 0, 60 * WCAST_SECOND, NULL, false, NULL, {         \
            NULL, 0                                                                                \
        }                                                                                          \
    }

/* Creates the channel with these tensors' names, shapes and dtypes, and owns it. Publishes
 * nothing. Tensors that describe the same memory alike are tied and stored once; with NULL data
 * none are, nor is one with WCAST_TENSOR_UNTIED.
 *
 * Fails with WCAST_ERR_EXISTS if the name has a live owner. If the owner is gone while others
 * still have the channel open, this takes it over and the count of versions continues. With
 * `resume`, the same tensors and host memory, the last version then counts as this owner's own:
 * readers get it, and publishes with `only` build on it. To take over a relay's mirror begins a new
 * run, and adopts nothing. wcast_subscriber_open says how to get the last version's values.
 *
 * With an ema_decay d, each version but this publisher's first holds d * the one before +
 * (1 - d) * the tensors. The average is kept in float32 (float64 for float64) beside the tensors,
 * whatever the channel stores. Integers and WCAST_TENSOR_EXACT tensors are copied. Such a channel
 * refuses `only`, claims and further publishers. */
WCAST_API wcast_status wcast_publisher_create(const char *name, const wcast_tensor *tensors,
                                              size_t count, const wcast_publisher_options *options,
                                              wcast_publisher **publisher);

/* Opens a further publisher on a channel, waiting for it to exist. Only one publisher writes at a
 * time. While one is waiting to, the others wait for their queued publishes before they make
 * another, so that it is not shut out. A mirror is refused with WCAST_ERR_INVALID. */
WCAST_API wcast_status wcast_publisher_attach(const char *name, int64_t timeout_ns,
                                              wcast_publisher **publisher);

/* The same for a process that may never publish. Until its first publish it is only an observer: it
 * does not keep the learner running, and neither its close nor its death says how the learner
 * ended. */
WCAST_API wcast_status wcast_publisher_observe(const char *name, int64_t timeout_ns,
                                               wcast_publisher **publisher);

/* Publishes the tensors, matched by name in any order, as the next version, and stores its number
 * in *version unless that is NULL. A name that is unknown, missing or of another shape fails with
 * WCAST_ERR_MISMATCH before anything is written. Floats are cast to the channel's dtype.
 *
 * With `only`, the other tensors keep their values and need not be passed. The first publish
 * after a create or take-over ignores `only` and needs them all.
 *
 * It waits for a reader only if no slot is free and none can be added. */
WCAST_API wcast_status wcast_publisher_publish(wcast_publisher *publisher,
                                               const wcast_tensor *tensors, size_t count,
                                               const wcast_publish_options *options,
                                               uint64_t *version);

/* Begins a streamed publish, for a caller that has its tensors only a few at a time. Any number of
 * writes follow, and then a commit or a cancel. options->stream is not used. A channel with an
 * ema_decay refuses this. */
WCAST_API wcast_status wcast_publisher_begin(wcast_publisher *publisher,
                                             const wcast_publish_options *options);

/* Copies tensors into the version that has begun, those on a GPU behind the work on `stream`, and
 * waits for that: the caller may then free or reuse them.
 *
 * `shards` is NULL, or says of each tensor which region it is, so that one can come in parts.
 * Nothing may come twice. Of tied tensors one is enough, and any other must have the same values.
 * With `only`, tensors that it does not name are passed over. After a failed write, or if anything
 * is missing, the commit fails and gives the slot back. */
WCAST_API wcast_status wcast_publisher_write(wcast_publisher *publisher,
                                             const wcast_tensor *tensors, const wcast_shard *shards,
                                             size_t count, void *stream);

/* Claims a slot for the caller to fill in place, and describes it as *count tensors that stay
 * valid until the commit or cancel that must follow. Fill those named by `only`, or all. Fill
 * device memory on options->stream. Where a full publish is due, `only` is an error. */
WCAST_API wcast_status wcast_publisher_claim(wcast_publisher *publisher,
                                             const wcast_publish_options *options,
                                             const wcast_tensor **tensors, size_t *count);

/* Makes what was begun or claimed the next version. A claim in device memory becomes visible once
 * its stream gets here. If that stream is capturing a graph, or a wait is interrupted, the call
 * fails and the claim stays open. The same holds for a cancel. */
WCAST_API wcast_status wcast_publisher_commit(wcast_publisher *publisher, uint64_t *version);

/* Gives the slot of a begin or a claim back unpublished. */
WCAST_API wcast_status wcast_publisher_cancel(wcast_publisher *publisher);

/* Lets a kept version go; readers that have pinned it keep it until they are done. Fails with
 * WCAST_ERR_NOT_FOUND if it is not kept. The timeout is for another publisher to finish. */
WCAST_API wcast_status wcast_publisher_release(wcast_publisher *publisher, uint64_t version,
                                               int64_t timeout_ns);

/* Lists the visible versions that any publisher has kept. In host memory they outlive the publisher
 * that kept them. */
WCAST_API wcast_status wcast_publisher_kept(wcast_publisher *publisher, wcast_kept *kept);

/* Returns once everything published is visible. Mirrors may follow later. */
WCAST_API wcast_status wcast_publisher_flush(wcast_publisher *publisher, int64_t timeout_ns);

/* Flushes, then waits until `count` live subscribers with that role have read the newest version,
 * or have opened if this learner has none yet. Those of other hosts count if they report to a
 * remote that the channel is pushed to. NULL means "actor". */
WCAST_API wcast_status wcast_publisher_wait_for_role(wcast_publisher *publisher, const char *role,
                                                     size_t count, int64_t timeout_ns);

/* The same for the role "actor". */
WCAST_API wcast_status wcast_publisher_wait_for_readers(wcast_publisher *publisher, size_t count,
                                                        int64_t timeout_ns);

/* The channel's tensors as stored, in the order of creation, without data. Valid until close. */
WCAST_API wcast_status wcast_publisher_tensors(wcast_publisher *publisher,
                                               const wcast_tensor **tensors, size_t *count);

/* The number of the newest visible version, by any publisher; 0 if there is none. */
WCAST_API wcast_status wcast_publisher_version(wcast_publisher *publisher, uint64_t *version);

/* The id of the run that its versions belong to, which is their `channel_id` for a reader. It is 0
 * for a handle that cannot be used. */
WCAST_API uint64_t wcast_publisher_run(const wcast_publisher *publisher);

/* Cancels an open claim, waits for publishes in flight, and frees the handle even if it reports
 * that one of them failed. If none did and it is the last publisher, the learner has finished,
 * which ends wcast_subscriber_follow. It also fails, though the learner has finished, if a reader
 * needs its last version and that cannot be copied to host memory. The channel lasts while any
 * process has it open. With a remote it waits until that has the last version, and fails if it
 * cannot be stored. NULL is allowed. */
WCAST_API wcast_status wcast_publisher_close(wcast_publisher *publisher);

/* The same for a learner that gives up. It counts as lost, as after a kill or an exit with the
 * publisher open, so its actors wait for a successor. */
WCAST_API wcast_status wcast_publisher_abandon(wcast_publisher *publisher);

#endif
