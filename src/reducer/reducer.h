/* The inside of a reducer's handle. */
#ifndef WC_REDUCER_REDUCER_H
#define WC_REDUCER_REDUCER_H

#include "channel/mirror/host_mirror.h"
#include "copy/copier.h"
#include "copy/fold_runner.h"
#include "reducer/table.h"

struct wcast_reducer {
    char name[WCAST_MAX_NAME + 1];
    int64_t rank;
    wcast_reduction reduction;
    wc_layout layout; /* callers keep pointers into this, so a successor's must be the same */
    wc_writer writer;
    bool is_owner;
    bool owner_finished;             /* as the table said when this handle last left one */
    wc_mirror_thread *mirror_thread; /* NULL unless it owns slots on a GPU */

    /* These are closed and made again when a successor replaces the arena. */
    wc_contributions table;
    wc_worker_entry *entry; /* NULL until the first contribution */
    wc_copier contributor, loader, reader;
    wc_fold_runner runner;

    /* The slot that this handle last found with a version in it. See find_stale in fold.c. */
    uint64_t stale_memory_id, stale_version;

    wcast_fold fold;
    WC_ARRAY(wc_marked) marked;
    /* For each tensor. */
    WC_ARRAY(bool) contributed;
    WC_ARRAY(uint8_t) selection;
};

/* As the public calls, which refuse WCAST_MEAN_STD. The options have been read. */
wcast_status wc_reducer_create(const char *name, const wcast_tensor *tensors, size_t count,
                               const wcast_reducer_options *options, wcast_reducer **reducer);
wcast_status wc_reducer_attach(const char *name, bool is_mean_std, int64_t rank, int64_t timeout_ns,
                               wcast_reducer **reducer);

/* Puts the reducer's name before the message of a failed status. For WCAST_ERR_PEER_LOST it also
 * sets whether the owner had finished. */
wcast_status wc_reducer_report(const wcast_reducer *reducer, wcast_status status);

/* Whether a call failed only because a successor replaced the arena in host memory meanwhile. The
 * call has then changed nothing, and is to be made again. */
bool wc_reducer_must_retry(const wcast_reducer *reducer, wcast_status status);

/* Fails for NULL, and for a handle that a fork has inherited. */
wcast_status wc_reducer_usable(const wcast_reducer *reducer);

/* The same, and it follows a take-over and reports queued work that has failed. */
wcast_status wc_reducer_check(wcast_reducer *reducer);

/* As wc_reducer_check, and waits until this worker's last contribution is pending. */
wcast_status wc_reducer_await_contribution(wcast_reducer *reducer, wc_wait *wait);

/* Binds the sources of a contribution or a load, and maps the buffers. The tensors must have the
 * channel's dtypes, and with `all` none may be missing. */
wcast_status wc_reducer_bind(wcast_reducer *reducer, wc_copier *copier, const wcast_tensor *tensors,
                             size_t count, bool all);

/* Takes the writer lock, and settles the marks that a dead holder left. On success
 * wc_reducer_unlock must follow. */
wcast_status wc_reducer_lock(wcast_reducer *reducer, wc_wait *wait);

/* Settles and lets go of the writer lock. */
void wc_reducer_unlock(wcast_reducer *reducer);

/* The work of wcast_reducer_fold, once the handle's last contribution is pending. */
wcast_status wc_reducer_fold(wcast_reducer *reducer, const wcast_fold_options *options,
                             wc_wait *wait);

/* Publishes the tensors unless there is a version to read. What is pending stays. */
wcast_status wc_reducer_load_initial(wcast_reducer *reducer, const wcast_tensor *tensors,
                                     size_t count, void *stream, wc_wait *wait);

#endif
