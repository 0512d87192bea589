/* An actor's end of a channel. Readers take no lock: they pin the slot that they read, and the
 * publisher writes elsewhere.
 *
 * Caveats:
 * - The tensors of one pull may be on the host and on any GPUs. Each GPU's share is only queued on
 *   its stream. Later work on that stream sees the new weights; a device error is reported by a
 *   later call. The pull waits for the share of a device that cannot reach the slots.
 * - Device memory ends with its owner's process. A pull that was still queued or running then has
 *   failed, and has left its tensors undefined. The next call reports WCAST_ERR_PEER_LOST, or
 *   WCAST_ERR_DEVICE if the GPU faulted, and the next pull copies everything. To be sure of a
 *   version before using it, flush.
 * - Each snapshot held keeps one slot from the publisher. See wcast_snapshot_can_be_kept.
 * - A write through a snapshot faults on the host, and goes undetected on a GPU. A snapshot of
 *   device memory is undefined once the channel's owner has died.
 * - fork() copies the version behind a subscriber's host snapshots, once however many are held, so
 *   that the child can read them whole until it releases them. If memory has no room for the copy,
 *   the fork goes ahead and a read in the child faults. posix_spawn() copies nothing.
 * - A subscriber follows a take-over by itself. If the successor's tensors differ, its calls fail
 *   with WCAST_ERR_MISMATCH. One that has read nothing yet waits for the successor's first version.
 * - A wait for a first version fails with WCAST_ERR_PEER_LOST once no publisher lives.
 * - A run is one unbroken numbering of versions, and `channel_id` is its id. A run and a number
 *   identify the same weights on every host. */
#ifndef WEIGHTCAST_SUBSCRIBER_H
#define WEIGHTCAST_SUBSCRIBER_H

#include "tensor.h"

typedef struct wcast_subscriber wcast_subscriber;

/* Identifies a version. A pull also uses it to record what the caller's tensors hold. All zeros
 * means none. */
typedef struct wcast_version {
    uint64_t number;
    int64_t step;         /* the publisher's tag */
    uint64_t channel_id;  /* its run: numbers compare only within one */
    uint64_t destination; /* set by a pull: a digest of the tensors that it filled */
} wcast_version;

/* The state of a channel's learner, meaning all its publishers together. */
typedef enum wcast_learner_state {
    WCAST_LEARNER_RUNNING = 0,
    WCAST_LEARNER_FINISHED,   /* it has closed normally */
    WCAST_LEARNER_LOST,       /* it has died or given up, and a successor may come */
    WCAST_LEARNER_UNREACHABLE /* the relay or remote that brings its versions is silent */
} wcast_learner_state;

/* A channel as one subscriber sees it. */
typedef struct wcast_channel_status {
    wcast_version newest; /* as from wcast_subscriber_version */
    wcast_learner_state learner;
    int64_t age_ns; /* since the newest version reached this host; -1 if there is none */
} wcast_channel_status;

typedef struct wcast_subscriber_options {
    size_t size;
    const char *prefix;  /* see only the names that begin with this, and see them without it */
    int64_t timeout_ns;  /* for the channel to exist; for a mirror, in calls without a timeout */
    wcast_device device; /* where it reads; by default where the slots are */
    bool subset;         /* a pull may leave out tensors that the channel has */
    const char *role;    /* what it is to the learner, who may wait for one role; NULL is "actor" */
    bool marks_used;     /* a read counts for the learner only at wcast_subscriber_mark_used */
    bool resume;         /* for a restarted learner; see wcast_subscriber_open */
    const char *remote;  /* NULL, or where to get the versions of another host; see remote.h */
    const wcast_remote_options *remote_options;
} wcast_subscriber_options;
#define WCAST_SUBSCRIBER_OPTIONS_INIT                                                              \
    {                                                                                              \
        sizeof(wcast_subscriber_options), NULL, 600 * WCAST_SECOND, WCAST_DEVICE_AUTO, false,      \
            NULL, false, false, NULL, NULL                                                         \
    }

typedef struct wcast_pull_options {
    size_t size;
    int64_t timeout_ns; /* for a first version, and for a mirror if one is needed */
    void *stream;
    uint64_t version;          /* 0 for the newest; else as in wcast_subscriber_snapshot_of */
    const wcast_shard *shards; /* NULL, or for each tensor the part of the channel's that it gets */
    wcast_streams streams;
} wcast_pull_options;
#define WCAST_PULL_OPTIONS_INIT                                                                    \
    {                                                                                              \
        sizeof(wcast_pull_options), WCAST_FOREVER, NULL, 0, NULL, {                                \
            NULL, 0                                                                                \
        }                                                                                          \
    }

typedef struct wcast_follow_options {
    size_t size;
    int64_t timeout_ns;    /* for a learner that is lost or unreachable to be back */
    bool wait;             /* sleep until there is a version other than the one held */
    int64_t patience_ns;   /* after this long, give WCAST_ERR_TIMEOUT; the next call carries on */
    wcast_version *newest; /* NULL, or where to store the newest version that the call found */
} wcast_follow_options;
#define WCAST_FOLLOW_OPTIONS_INIT                                                                  \
    { sizeof(wcast_follow_options), 600 * WCAST_SECOND, false, WCAST_FOREVER, NULL }

/* A pinned version, read where it lies. The library allocates it, so it may grow. */
typedef struct wcast_snapshot {
    wcast_version version;
    const wcast_tensor *tensors; /* row-major, aligned to 64 bytes, in the order of creation */
    size_t count;
    const char *meta; /* the JSON that it was published with, or NULL */
    const void *data; /* the stretch of memory in which the tensors lie */
    size_t size_bytes;
    bool is_only_slot; /* nothing can be published until it is released */
} wcast_snapshot;

typedef enum wcast_route {
    WCAST_ROUTE_NONE = 0,    /* nothing can be read until a publisher takes over */
    WCAST_ROUTE_HOST,        /* the channel's slots, in host shared memory */
    WCAST_ROUTE_CUDA,        /* the channel's slots, on the reader's GPU */
    WCAST_ROUTE_CUDA_PEER,   /* the channel's slots, on another GPU */
    WCAST_ROUTE_HOST_MIRROR, /* a copy in host memory that the owner keeps */
    WCAST_ROUTE_CUDA_MIRROR  /* a copy on the reader's GPU that a relay keeps */
} wcast_route;

typedef struct wcast_transport {
    wcast_route route;
    wcast_device device; /* where snapshots are */
    /* Why this route, and any fallback in pinning host memory for the reader's GPU. Valid until the
     * subscriber's next call. */
    const char *reason;
} wcast_transport;

/* "none", "host", "cuda", "cuda-peer", "host-mirror" or "cuda-mirror". */
WCAST_API const char *wcast_route_name(wcast_route route);

/* "running", "finished", "lost" or "unreachable". */
WCAST_API const char *wcast_learner_state_name(wcast_learner_state state);

/* Opens the channel, waiting for it to exist. With device WCAST_HOST no CUDA call is made.
 *
 * With `resume` it reads the last version that an earlier learner left. It does not wait for the
 * channel, and fails with WCAST_ERR_NOT_FOUND if there is no such version, and WCAST_ERR_EXISTS if
 * the channel's owner lives. A restarted learner pulls that version, creates its publisher with the
 * option `resume`, and only then closes this subscriber, so that the run goes on.
 *
 * With a `remote` it also waits until this host has a first version, if the log has one. With both
 * options it gets the log's last version, and fails with WCAST_ERR_EXISTS if its writer lives. */
WCAST_API wcast_status wcast_subscriber_open(const char *name,
                                             const wcast_subscriber_options *options,
                                             wcast_subscriber **subscriber);

/* Brings the tensors, matched by name in any order, to the newest version. Floats are cast to the
 * destination's dtype. Any other difference fails with WCAST_ERR_MISMATCH before anything is
 * written. Names that are tied, being the same view of the same memory, must have equal values
 * in the version, and the channel needs only one of them. Where destinations overlap in any other
 * way, the later one wins.
 *
 * With options->shards each tensor gets only its own box, and no other byte is read. A box may be
 * empty, a zeroed shard stands for the whole, and a name may be given once for each of its boxes.
 *
 * *since says which version the tensors hold, and only what changed after it is copied. It counts
 * only if it came from a pull of this channel into these same tensors. On success it is the
 * version that they now hold. Zero it, or pass NULL, for a full copy. */
WCAST_API wcast_status wcast_subscriber_pull(wcast_subscriber *subscriber,
                                             const wcast_tensor *tensors, size_t count,
                                             const wcast_pull_options *options,
                                             wcast_version *since);

/* The JSON that came with the version of the last pull, or NULL. Valid until the next pull. */
WCAST_API const char *wcast_subscriber_meta(const wcast_subscriber *subscriber);

/* Drives an actor's loop: sets *more to whether it should pull, or take a snapshot, and act again.
 * *held is the version that it last acted on, and all zeros at first.
 *
 *     while ((status = wcast_subscriber_follow(sub, &held, NULL, &more)) == WCAST_OK && more) {
 *         if ((status = wcast_subscriber_pull(sub, tensors, count, NULL, &held)) == WCAST_OK &&
 *             (status = wcast_subscriber_flush(sub, WCAST_FOREVER)) == WCAST_OK)
 *             act(tensors);
 *         else if (status != WCAST_ERR_PEER_LOST)
 *             break;
 *     }
 *
 * *more is false once the learner has finished and *held is its last version. While the learner is
 * lost or unreachable, the loop goes on with *held, or with `wait` it sleeps. That gives one
 * warning, and after the timeout WCAST_ERR_PEER_LOST. If *held is a snapshot's version, the loop
 * also sleeps while no version can be read.
 *
 * A learner that had gone before the subscriber was opened may be an earlier job's, so a loop that
 * holds nothing waits for the next. If the learner's death made a queued pull fail, this does not
 * report that. It ignores *held instead, so that the loop pulls again. */
WCAST_API wcast_status wcast_subscriber_follow(wcast_subscriber *subscriber,
                                               const wcast_version *held,
                                               const wcast_follow_options *options, bool *more);

/* Whether a pull with this *since would have nothing to copy and nothing to report. It never waits,
 * and says false where it would have to. Costs a few loads. */
WCAST_API bool wcast_subscriber_is_current(wcast_subscriber *subscriber,
                                           const wcast_version *since);

/* Whether there is a newer version in which every tensor has changed, so that a pull would copy
 * everything even with this *since. It never waits, and says false when in doubt. */
WCAST_API bool wcast_subscriber_all_changed(wcast_subscriber *subscriber,
                                            const wcast_version *since);

/* Checks, without copying, that a pull would accept these tensors. */
WCAST_API wcast_status wcast_subscriber_check(wcast_subscriber *subscriber,
                                              const wcast_tensor *tensors, size_t count);

/* The same for a pull with these options->shards. */
WCAST_API wcast_status wcast_subscriber_check_shards(wcast_subscriber *subscriber,
                                                     const wcast_tensor *tensors,
                                                     const wcast_shard *shards, size_t count);

/* The newest version that this subscriber could read; failing that the last one it read, or all
 * zeros. Costs a few loads when nothing is new. */
WCAST_API wcast_status wcast_subscriber_version(wcast_subscriber *subscriber,
                                                wcast_version *version);

/* The newest version and the learner's state. It waits for neither, nor for a mirror or a queued
 * pull. If the learner has finished, the version is its last. */
WCAST_API wcast_status wcast_subscriber_status(wcast_subscriber *subscriber,
                                               wcast_channel_status *status);

/* Sleeps until there is a version newer than *newer_than, or if that is NULL than the last one
 * read, and stores it in *version unless that is NULL. A version under another channel id is
 * newer; an id of 0 stands for that of the last version read or waited for. Fails with
 * WCAST_ERR_PEER_LOST if there is none and no publisher lives; the subscriber stays usable. */
WCAST_API wcast_status wcast_subscriber_wait(wcast_subscriber *subscriber,
                                             const wcast_version *newer_than, int64_t timeout_ns,
                                             wcast_version *version);

/* Sleeps until *wanted or a later version of its run can be read, and stores it in *version
 * unless that is NULL. A `channel_id` of 0 stands for any run. It waits through the learner's
 * restarts, and fails with WCAST_ERR_PEER_LOST only if any run will do and the learner has
 * finished. Another run may begin before the caller reads, so check what the read gives too. */
WCAST_API wcast_status wcast_subscriber_wait_for(wcast_subscriber *subscriber,
                                                 const wcast_version *wanted, int64_t timeout_ns,
                                                 wcast_version *version);

/* For a subscriber with the option `marks_used`: makes it count as a reader of that version, in
 * wcast_publisher_wait_for_readers and in the channel's figures. An earlier version than the last
 * one marked changes nothing. Any thread may call this, even during another call. */
WCAST_API void wcast_subscriber_mark_used(wcast_subscriber *subscriber,
                                          const wcast_version *version);

/* Pins the newest version, waiting only while there is none. The snapshot stays valid until it is
 * released, even past the subscriber's close. */
WCAST_API wcast_status wcast_subscriber_snapshot(wcast_subscriber *subscriber, int64_t timeout_ns,
                                                 const wcast_snapshot **snapshot);

/* The same for the version with that number, if it is the newest, kept, or pinned by anyone. Else
 * it fails with WCAST_ERR_NOT_FOUND, and the message lists those that are. 0 means the newest. */
WCAST_API wcast_status wcast_subscriber_snapshot_of(wcast_subscriber *subscriber, uint64_t version,
                                                    int64_t timeout_ns,
                                                    const wcast_snapshot **snapshot);

/* Whether the learner can spare the snapshot's slot for as long as the caller likes. If it cannot,
 * copy the tensors and release the snapshot. A window does that by itself.
 *
 * The answer is false for a channel's only slot, and once more than three quarters of the slots
 * that the channel may have are pinned or kept. Readers that heed it never make the learner wait,
 * however many they are. With a fixed count of 2 to 7 slots it is always true, and the learner
 * waits when readers hold them all. */
WCAST_API bool wcast_snapshot_can_be_kept(const wcast_snapshot *snapshot);

/* Describes the snapshot's tensor with that name, or returns false if it has none. A successor may
 * store the tensors in another order, so an index that was found in one snapshot does not hold in
 * the next. */
WCAST_API bool wcast_snapshot_find(const wcast_snapshot *snapshot, const char *name,
                                   wcast_tensor *tensor);

/* Checks that one tensor can stand for both of these names, as a pull checks tied destinations. It
 * fails with WCAST_ERR_MISMATCH if their values or dtypes differ. Tensors on a GPU are read back to
 * be compared, unless the channel stores them as one. */
WCAST_API wcast_status wcast_snapshot_check_tie(const wcast_snapshot *snapshot, const char *first,
                                                const char *second);

/* The kept versions that this subscriber can read. */
WCAST_API wcast_status wcast_subscriber_kept(wcast_subscriber *subscriber, wcast_kept *kept);

/* Releases a snapshot, from any thread. Device memory is unpinned once the work queued on `stream`
 * so far is done. On an error, such as a capturing stream, it is still held. NULL is allowed. */
WCAST_API wcast_status wcast_snapshot_release(const wcast_snapshot *snapshot, void *stream);

/* Pass this as that `stream` to mean every stream of the GPU in this process, destroyed ones
 * included. The release is then refused while a blocking stream captures a graph, and ruins a
 * capture on a non-blocking one. It waits for nothing, except before CUDA 12.5, where it
 * synchronises the GPU. */
#define WCAST_ALL_STREAMS ((void *)UINTPTR_MAX)

/* Waits until the pulls queued on a GPU are done, and reports a failure of any. */
WCAST_API wcast_status wcast_subscriber_flush(wcast_subscriber *subscriber, int64_t timeout_ns);

/* Counts the pulls that failed and left their tensors undefined, including one that no call has
 * reported yet. Once the count has risen, do not rely on the version that any earlier pull gave. It
 * never waits. */
WCAST_API uint64_t wcast_subscriber_failed_pulls(const wcast_subscriber *subscriber);

/* The tensors that this subscriber sees, as stored, without data. Valid until close. */
WCAST_API wcast_status wcast_subscriber_tensors(wcast_subscriber *subscriber,
                                                const wcast_tensor **tensors, size_t *count);

/* How the bytes arrive, and why. */
WCAST_API wcast_status wcast_subscriber_transport(wcast_subscriber *subscriber,
                                                  wcast_transport *transport);

/* Whether the learner is running and can be reached. Costs one system call. */
WCAST_API wcast_status wcast_subscriber_publisher_alive(wcast_subscriber *subscriber, bool *alive);

/* Waits for queued pulls, and frees the handle even if it reports that one of them failed. NULL
 * is allowed. */
WCAST_API wcast_status wcast_subscriber_close(wcast_subscriber *subscriber);

#endif
