/* A fixed number of buffer sets in host memory that processes share and GPUs can read directly.
 *
 * One process acquires a set, fills it and sends a ticket, which is a number, by any means. Another
 * redeems the ticket, uses the set and releases it. A set is free again when all who held it have
 * released it or died, its uploads have ended, and each of its tickets is redeemed or has expired.
 *
 * Caveats:
 * - Any threads may use one handle, and one set, at once.
 * - Sets are not cleared between uses.
 * - Work that you queue on a GPU yourself must have ended before you release the set it reads. */
#ifndef WEIGHTCAST_POOL_H
#define WEIGHTCAST_POOL_H

#include "tensor.h"

#define WCAST_MAX_SETS 4096
#define WCAST_MAX_HOLDS 7 /* on one set: its acquirer, and six tickets or their redeemers */

typedef struct wcast_pool wcast_pool;

typedef struct wcast_pool_options {
    size_t size;
    uint32_t sets;
    int64_t expiry_ns;  /* the age at which an exhausted pool voids a ticket; negative for never */
    int64_t timeout_ns; /* for another process that is creating or removing the pool */
} wcast_pool_options;
#define WCAST_POOL_OPTIONS_INIT                                                                    \
    { sizeof(wcast_pool_options), 4, 600 * WCAST_SECOND, 60 * WCAST_SECOND }

typedef struct wcast_pool_info {
    uint64_t id; /* random. A ticket is id + its set's index + sets * that set's earlier tickets */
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
 * open, this takes it over with its holds and tickets, provided that the sets are the same. */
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
 * If the consumer has restarted, its queue may be lost. So rather than time out, this voids the
 * tickets from before the restart that are past a twentieth of the expiry. */
WCAST_API wcast_status wcast_pool_acquire(wcast_pool *pool, int64_t timeout_ns,
                                          const wcast_buffer_set **set);

/* Holds the ticket's set. Fails with WCAST_ERR_INVALID if the ticket was redeemed before, has
 * expired or is another pool's. */
WCAST_API wcast_status wcast_pool_redeem(wcast_pool *pool, uint64_t ticket,
                                         const wcast_buffer_set **set);

/* Makes every acquire, in all processes, fail with WCAST_ERR_PEER_LOST until a new owner takes
 * the pool over. Holds and tickets stay good. */
WCAST_API wcast_status wcast_pool_shutdown(wcast_pool *pool);

/* Waits for uploads, and gives up the handle even if it reports that one of them failed. The pool
 * lasts while any process has it open or holds a set. NULL is allowed. */
WCAST_API wcast_status wcast_pool_close(wcast_pool *pool);

/* Issues a ticket for the set, good for one redeem even after this process has ended. The caller
 * still has its own hold to release. */
WCAST_API wcast_status wcast_buffer_set_send(const wcast_buffer_set *set, uint64_t *ticket);

/* Copies some or all of the set's tensors into these, matched by name, with any strides; floats
 * are cast. A copy to a GPU is only queued on `stream`, and the set may be released at once: it is
 * not reused before the copy has ended. If that fails, so does the next upload, flush or close. */
WCAST_API wcast_status wcast_buffer_set_upload(const wcast_buffer_set *set,
                                               const wcast_tensor *tensors, size_t count,
                                               void *stream);

/* Waits for all uploads of the handle that the set came from, and reports one that failed. */
WCAST_API wcast_status wcast_buffer_set_flush(const wcast_buffer_set *set, int64_t timeout_ns);

/* Ends the hold. NULL is allowed. */
WCAST_API void wcast_buffer_set_release(const wcast_buffer_set *set);

#endif
