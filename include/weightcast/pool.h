/* A fixed number of buffer sets in host memory that processes share and GPUs can read directly.
 *
 * A producer acquires a set, fills it, puts it in the pool's queue and releases it. A consumer gets
 * the set, uses it and releases it. To choose the consumer, send it a ticket instead, which is a
 * number, by any means. A set is free again when it has left the queue, all who held it have
 * released it or died, its uploads have ended, and each of its tickets is redeemed or has expired.
 *
 * Caveats:
 * - Any threads may use one handle, and one set, at once.
 * - Sets are not cleared between uses.
 * - Work that you queue on a GPU yourself must have ended before you release the set it reads,
 *   and before you put or send the set it writes.
 * - WCAST_ERR_PEER_LOST means that the work has ended, and wcast_peer_finished() is then true. When
 *   a process is only lost, the others go on waiting, for its successor. */
#ifndef WEIGHTCAST_POOL_H
#define WEIGHTCAST_POOL_H

#include "tensor.h"

#define WCAST_MAX_SETS 4096
#define WCAST_MAX_HOLDS 7 /* on one set: its acquirer, and six tickets, redeemers or consumers */

typedef struct wcast_pool wcast_pool;

typedef struct wcast_pool_options {
    size_t size;
    uint32_t sets;
    int64_t expiry_ns;  /* the age at which an exhausted pool voids a ticket; negative for never */
    int64_t timeout_ns; /* for another process that is creating or removing the pool */
    bool spills;        /* frees the sets of dead senders' tickets; see wcast_pool_recover */
} wcast_pool_options;
#define WCAST_POOL_OPTIONS_INIT                                                                    \
    { sizeof(wcast_pool_options), 4, 600 * WCAST_SECOND, 60 * WCAST_SECOND, false }

typedef struct wcast_pool_info {
    /* Random. A ticket is id + its set's index + sets * the number of that set's earlier tickets
     * and gets, modulo 2^63. */
    uint64_t id;
    uint32_t sets;
    size_t count;
    const wcast_tensor *tensors; /* of each set, without data; valid until close */
} wcast_pool_info;

/* One hold on a set. It and its memory are valid until it is released, even after a close. */
typedef struct wcast_buffer_set {
    uint32_t index;
    size_t count;
    const wcast_tensor *tensors; /* row-major, in the order of creation */
} wcast_buffer_set;

/* Creates a pool whose sets have these tensors' names, shapes and dtypes, and owns it. Fails with
 * WCAST_ERR_EXISTS if the name has a live owner. If the owner is gone while others have the pool
 * open, this takes it over with its holds, queue and tickets, if the sets are the same. */
WCAST_API wcast_status wcast_pool_create(const char *name, const wcast_tensor *tensors,
                                         size_t count, const wcast_pool_options *options,
                                         wcast_pool **pool);

/* Opens a pool, waiting for it to exist. It works just as well without its owner. */
WCAST_API wcast_status wcast_pool_attach(const char *name, int64_t timeout_ns, wcast_pool **pool);

WCAST_API wcast_status wcast_pool_describe(wcast_pool *pool, wcast_pool_info *info);

/* Pins this handle's mapping, for every GPU, through a context on `device`. The first upload does
 * so by itself. A process that does neither never touches CUDA. */
WCAST_API wcast_status wcast_pool_pin(wcast_pool *pool, wcast_device device);

/* Waits for a free set and holds it. The message of a timeout names the holders.
 *
 * It fails with WCAST_ERR_PEER_LOST rather than wait for the queue to be read, if the owner has
 * closed the pool and every handle that has called wcast_pool_get has too.
 *
 * If the process that redeems tickets has restarted, those on their way to it may be lost. So this
 * voids them, 25 s after the restart or after a twentieth of the expiry if that is less. */
WCAST_API wcast_status wcast_pool_acquire(wcast_pool *pool, int64_t timeout_ns,
                                          const wcast_buffer_set **set);

/* Waits for the queue to have a set, and holds the oldest. No other call gets the same one, even if
 * this process dies: the set is then free.
 *
 * Once the queue is empty, it fails with WCAST_ERR_PEER_LOST if the pool has been shut down, or if
 * the owner has closed it and only handles that get and never acquire are left. */
WCAST_API wcast_status wcast_pool_get(wcast_pool *pool, int64_t timeout_ns,
                                      const wcast_buffer_set **set);

/* Holds the ticket's set. Fails with WCAST_ERR_INVALID if the ticket was redeemed before, has
 * expired or is another pool's. */
WCAST_API wcast_status wcast_pool_redeem(wcast_pool *pool, uint64_t ticket,
                                         const wcast_buffer_set **set);

/* Nobody can tell whether a sender that has gone had delivered its ticket. In a pool that `spills`,
 * an acquire that finds no set therefore copies such a ticket's set to a file, and reuses the set.
 * If the ticket arrives after all, its redeem fails, and this copies that file into the tensors as
 * an upload would, waits, and removes the file. WCAST_ERR_NOT_FOUND if there is none. */
WCAST_API wcast_status wcast_pool_recover(wcast_pool *pool, uint64_t ticket,
                                          const wcast_tensor *tensors, size_t count, void *stream);

/* Makes every acquire and put, in all processes, fail with WCAST_ERR_PEER_LOST until a new owner
 * takes the pool over. Holds and tickets stay good, and the queued sets can still be got. */
WCAST_API wcast_status wcast_pool_shutdown(wcast_pool *pool);

/* Waits for uploads, and gives up the handle even if it reports that one of them failed. The pool
 * lasts while any process has it open or holds a set. NULL is allowed. */
WCAST_API wcast_status wcast_pool_close(wcast_pool *pool);

/* The same for a process that gives up. It counts as lost, as after a kill or an exit with the pool
 * open, so the others wait for its successor. */
WCAST_API wcast_status wcast_pool_abandon(wcast_pool *pool);

/* Adds the set to the queue, where it stays even after this process has ended. It never waits. The
 * caller still has its own hold to release, and must not write to the set again. Fails with
 * WCAST_ERR_INVALID if this hold has put the set before, or if the set is in the queue. */
WCAST_API wcast_status wcast_buffer_set_put(const wcast_buffer_set *set);

/* Issues a ticket for the set, good for one redeem even after this process has ended. It is at most
 * INT64_MAX. The caller still has its own hold to release. */
WCAST_API wcast_status wcast_buffer_set_send(const wcast_buffer_set *set, uint64_t *ticket);

/* Copies some or all of the set's tensors into these, matched by name, with any strides; floats
 * are cast. A copy to a GPU is only queued on `stream`, and the set may be released at once: it is
 * not reused before the copy has ended. If that fails, so does the next upload, flush or close. */
WCAST_API wcast_status wcast_buffer_set_upload(const wcast_buffer_set *set,
                                               const wcast_tensor *tensors, size_t count,
                                               void *stream);

/* The opposite of an upload, except that it waits for the copy, so the set may be put or sent at
 * once. A copy from a GPU also waits for the handle's uploads. */
WCAST_API wcast_status wcast_buffer_set_write(const wcast_buffer_set *set,
                                              const wcast_tensor *tensors, size_t count,
                                              void *stream);

/* Waits for all uploads of the handle that the set came from, and reports one that failed. */
WCAST_API wcast_status wcast_buffer_set_flush(const wcast_buffer_set *set, int64_t timeout_ns);

/* Ends the hold. NULL is allowed. */
WCAST_API void wcast_buffer_set_release(const wcast_buffer_set *set);

#endif
