/* Mirrors a channel to other GPUs and hosts, so that each version crosses each link once however
 * many subscribers there are. They open the usual name and get the nearest mirror.
 *
 * A relay is one of several ranks that a link joins: NCCL, or two collectives of the caller's.
 * Rank 0 reads the channel. Every other rank needs only the name, and keeps a mirror with the same
 * version numbers, steps, meta and kept versions. On a host without the channel, the lowest rank
 * owns its name. Only the tensors that changed are sent, and between hosts only the elements.
 *
 *     wcast_relay_open
 *     wcast_relay_connect_nccl or wcast_relay_connect    again after WCAST_ERR_PEER_LOST
 *     wcast_relay_step, in a loop
 *     wcast_relay_close
 *
 * Caveats:
 * - The slowest rank sets the pace of all, and versions that come faster are skipped.
 * - A learner that has no slot to spare, and can add none, spoils one transfer and then waits for
 *   the next.
 * - Mirrors close when the channel's last publisher has gone, and open again for the next.
 * - Rank 0 keeps the channel open while it has no link, so that a finish arrives over the next.
 * - A mirror's subscribers see WCAST_LEARNER_UNREACHABLE while its rank has no working link, has
 *   waited three seconds in one collective, is stopped, or has gone before the learner did.
 * - No publisher can attach to a mirror. One that takes over an ownerless mirror begins a new run.
 * - Give an NCCL relay a process of its own: two communicators on one GPU can deadlock.
 * - Leave NCCL_COMM_BLOCKING and NCCL_COMM_ID unset. With the first, NCCL can wait past the
 *   timeout; with the second every id is the same, so ranks cannot meet again through a file. */
#ifndef WEIGHTCAST_RELAY_H
#define WEIGHTCAST_RELAY_H

#include "subscriber.h"

#define WCAST_MAX_RANKS 65536

typedef struct wcast_relay wcast_relay;

typedef struct wcast_relay_options {
    size_t size;
    int64_t timeout_ns;  /* for each NCCL operation, and for readers to free a slot of a mirror */
    wcast_device device; /* where this rank's link works, and its mirror lies */
    uint32_t slots;      /* of the mirror; 0 means as many as the channel has */
} wcast_relay_options;
#define WCAST_RELAY_OPTIONS_INIT                                                                   \
    { sizeof(wcast_relay_options), 60 * WCAST_SECOND, WCAST_HOST, 0 }

/* Collectives that the caller provides. They run on the thread that steps, in the same order on
 * every rank, and return once their result is complete. Each must keep a deadline of its own, and
 * should fail with WCAST_ERR_PEER_LOST when a rank is gone or silent. */
typedef struct wcast_link {
    size_t size;
    int32_t rank, rank_count;
    void *context;

    /* Copies rank 0's bytes, which may be read-only, over every other rank's. They are on the
     * relay's device. A long transfer takes several calls, each sized by the link's speed. */
    wcast_status (*broadcast)(void *context, void *data, size_t size_bytes);

    /* Replaces each word, in host memory, by its sum over all ranks. */
    wcast_status (*sum)(void *context, int64_t *words, size_t count);

    /* Called once, after a failure or when the relay is done with the link. Returns whether a
     * failed broadcast has stopped using its memory; if not, the relay keeps that memory until the
     * process ends. May be NULL if a broadcast never outlives its call. */
    bool (*close)(void *context);

    /* With 0, idle ranks wait for rank 0 inside `sum`. Where that would spin, as on a GPU, all
     * sleep this long between looks instead. */
    int64_t pause_ns;
} wcast_link;
#define WCAST_LINK_INIT                                                                            \
    { sizeof(wcast_link), 0, 1, NULL, NULL, NULL, NULL, 0 }

/* An ncclUniqueId. It serves one connect, and its maker must live until that is over. */
typedef struct wcast_nccl_id {
    char bytes[128];
} wcast_nccl_id;

/* Give one of `id` and `id_file`. */
typedef struct wcast_nccl_options {
    size_t size;
    int32_t rank, rank_count;
    const wcast_nccl_id *id;
    const char *id_file; /* a path that all ranks see; rank 0 writes it, and removes it again */
    int64_t pause_ns;    /* as in wcast_link; ranks that are all on one host need none */
} wcast_nccl_options;
#define WCAST_NCCL_OPTIONS_INIT                                                                    \
    { sizeof(wcast_nccl_options), 0, 1, NULL, NULL, WCAST_SECOND / 100 }

/* Makes a relay that is not yet connected. The channel need not exist. */
WCAST_API wcast_status wcast_relay_open(const char *name, const wcast_relay_options *options,
                                        wcast_relay **relay);

/* Uses a copy of *link from now on, and closes the one before. Makes no collective call. If this
 * fails, link->close is not called. */
WCAST_API wcast_status wcast_relay_connect(wcast_relay *relay, const wcast_link *link);

/* Collective: the same with a new NCCL communicator on the relay's GPU, which no other rank may
 * have. Fails with WCAST_ERR_PEER_LOST if some rank does not come in time. */
WCAST_API wcast_status wcast_relay_connect_nccl(wcast_relay *relay,
                                                const wcast_nccl_options *options);

/* Collective: forwards the newest and kept versions that are new, and stores the last one that has
 * reached this rank, or all zeros, in *version unless that is NULL. With `wait`, a step that finds
 * nothing new may take a tenth of a second, so that a loop does not spin.
 *
 * WCAST_ERR_TIMEOUT means that readers pin every slot of some mirror, and the ranks may step again.
 * Any other failure closes the link, and is WCAST_ERR_PEER_LOST on the ranks that were not its
 * cause. Mirrors on other hosts than the channel's then stay, with the last whole version. If the
 * learner is on another host than rank 0's, every rank fails with WCAST_ERR_INVALID. */
WCAST_API wcast_status wcast_relay_step(wcast_relay *relay, bool wait, wcast_version *version);

/* Closes the link and the mirror, and frees the handle even if it reports that a finished learner's
 * last version could not be moved from the mirror's GPU to host memory. NULL is allowed. */
WCAST_API wcast_status wcast_relay_close(wcast_relay *relay);

/* Where a channel's slots are, which is the best device for rank 0. Waits for the channel to have
 * a publisher, and creates no CUDA context. */
WCAST_API wcast_status wcast_relay_locate(const char *name, int64_t timeout_ns,
                                          wcast_device *device);

/* This process's rank, the number of ranks, and its rank on this host, from the variables of
 * torchrun, Open MPI, MPICH or Slurm, in that order. WCAST_ERR_NOT_FOUND if there are none. */
WCAST_API wcast_status wcast_launcher_ranks(int32_t *rank, int32_t *rank_count,
                                            int32_t *local_rank);

/* Loads NCCL and gives its version, such as 22809 for 2.28.9. Needs no GPU. */
WCAST_API wcast_status wcast_nccl_version(int *version);

/* Makes an id, for the caller to hand to every rank. NCCL then listens on a socket. */
WCAST_API wcast_status wcast_nccl_id_create(wcast_nccl_id *id);

#endif
