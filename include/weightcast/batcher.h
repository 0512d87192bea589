/* Gathers many clients' rows into batches for one server, and brings each client its own reply.
 *
 * A label names a kind of request: its input and reply fields, and how many rows make a batch.
 * Clients copy their rows straight into the label's open buffer and sleep. The server gets the
 * buffer as contiguous tensors, when it is full or its first row has waited for the deadline.
 *
 * Caveats:
 * - Any threads may use one handle at once. The creator's is the server, and may also submit.
 * - A buffer is refilled only once its clients have read their replies or died. The server replaces
 *   one that a stopped client holds with a spare, which takes as much memory.
 * - So that stopped clients cannot hold every buffer, the server copies the batches of a label's
 *   last buffer, and of its spares, into memory that only it writes. Only one such batch can be
 *   open at a time.
 * - Without `retry`, a request is served at most once. One that failed may have been served. */
#ifndef WEIGHTCAST_BATCHER_H
#define WEIGHTCAST_BATCHER_H

#include "tensor.h"

#define WCAST_MAX_LABELS 256
#define WCAST_MAX_LABEL_NAME 127 /* bytes */
#define WCAST_MAX_FIELDS 256     /* of one label */
#define WCAST_MAX_BATCH_SIZE 65536
#define WCAST_MAX_BUFFERS 64       /* of one label */
#define WCAST_MAX_SPARE_BUFFERS 64 /* of one label */

typedef struct wcast_batcher wcast_batcher;

/* Fields are described by the name, dtype and shape of one row. A name in both lists is one field,
 * which the reply overwrites. Either list may be empty. */
typedef struct wcast_label {
    const char *name;
    const wcast_tensor *inputs;
    size_t input_count;
    const wcast_tensor *replies;
    size_t reply_count;
    uint32_t batch_size;
    uint32_t buffers;    /* so that one fills while another is served; 0 means 3 */
    int64_t deadline_ns; /* from a batch's first row; WCAST_FOREVER sends only full batches */
} wcast_label;

typedef struct wcast_batcher_options {
    size_t size;
    int64_t timeout_ns; /* for another process that is creating or removing the batcher */
} wcast_batcher_options;
#define WCAST_BATCHER_OPTIONS_INIT                                                                 \
    { sizeof(wcast_batcher_options), 60 * WCAST_SECOND }

/* The tensors are on the host and matched by name. They may have any strides; floats are cast. */
typedef struct wcast_request {
    size_t size;
    const char *label;
    uint32_t rows; /* the tensors' first dimension; 0 means one row, without that dimension */
    const wcast_tensor *inputs; /* all of the label's */
    size_t input_count;
    const wcast_tensor *replies; /* to be filled: those that the caller wants */
    size_t reply_count;
    int64_t timeout_ns;
    bool retry; /* if the server dies or gives up, wait for a successor and send the rows again */
} wcast_request;
#define WCAST_REQUEST_INIT                                                                         \
    { sizeof(wcast_request), NULL, 0, NULL, 0, NULL, 0, WCAST_FOREVER, false }

/* Valid until it is answered. The tensors are row-major, with `rows` as their first dimension.
 * A reply field starts as zeros, unless it is an input too. */
typedef struct wcast_batch {
    uint32_t label;  /* an index into the labels */
    uint32_t buffer; /* which of the label's; each has its tensors at fixed addresses */
    uint32_t rows;
    const wcast_tensor *inputs;
    size_t input_count;
    const wcast_tensor *replies;
    size_t reply_count;
} wcast_batch;

/* Creates the batcher and serves it. Fails with WCAST_ERR_EXISTS if the name has a live server. If
 * that is gone while clients have the batcher open, this takes it over, provided that the labels
 * differ in nothing but their deadlines. */
WCAST_API wcast_status wcast_batcher_create(const char *name, const wcast_label *labels,
                                            size_t count, const wcast_batcher_options *options,
                                            wcast_batcher **batcher);

/* Opens a batcher as a client, waiting for it to exist. */
WCAST_API wcast_status wcast_batcher_attach(const char *name, int64_t timeout_ns,
                                            wcast_batcher **batcher);

/* The labels as they were when the handle was opened. Valid until close. */
WCAST_API wcast_status wcast_batcher_labels(wcast_batcher *batcher, const wcast_label **labels,
                                            size_t *count);

/* Sends the rows and waits for their replies. Several rows stay together, in order, in one batch;
 * a batch that has no room for them goes out as it is.
 *
 * Fails with WCAST_ERR_REJECTED if the server failed the batch, and with WCAST_ERR_PEER_LOST if
 * there is no server, or it dies or shuts down first; wcast_peer_finished tells which. With `retry`
 * only a server that has finished gives that status. After any failure the replies are untouched
 * and the handle is still good, for a later server too. */
WCAST_API wcast_status wcast_batcher_submit(wcast_batcher *batcher, const wcast_request *request);

/* Pins this handle's mapping, for every GPU, through a context on `device`. The first copy to or
 * from a GPU does so by itself. Clients never touch CUDA. */
WCAST_API wcast_status wcast_batcher_pin(wcast_batcher *batcher, wcast_device device);

/* For the server: waits for a batch, the oldest of any label. Several may be open at a time, and
 * each must be answered by wcast_batch_reply or wcast_batch_reject. */
WCAST_API wcast_status wcast_batcher_next(wcast_batcher *batcher, int64_t timeout_ns,
                                          const wcast_batch **batch);

/* Describes a whole buffer, for wrapping its memory once and not in each batch: the label's inputs
 * and then its replies, for all of which `tensors` has room. Valid until close. */
WCAST_API wcast_status wcast_batcher_buffer(wcast_batcher *batcher, uint32_t label, uint32_t buffer,
                                            wcast_tensor *tensors);

/* Waits for all queued copies, and reports one that failed. */
WCAST_API wcast_status wcast_batcher_flush(wcast_batcher *batcher, int64_t timeout_ns);

/* For a server that has finished: stops serving. Every submit, and wcast_batcher_next on any
 * thread, fails with WCAST_ERR_PEER_LOST. Open batches stay valid. Safe twice. */
WCAST_API wcast_status wcast_batcher_shutdown(wcast_batcher *batcher);

/* The same for a server that gives up. It counts as lost, as after a kill, whatever it calls later.
 * The handle must still be closed. */
WCAST_API wcast_status wcast_batcher_abandon(wcast_batcher *batcher);

/* Waits for queued copies, shuts a server down, and frees the handle and its open batches even if
 * it reports that a copy failed. NULL is allowed. */
WCAST_API wcast_status wcast_batcher_close(wcast_batcher *batcher);

/* Copies some or all of the batch's fields into these tensors, matched by name, with any strides;
 * floats are cast. A copy to a GPU is only queued on `stream`, and the answer waits for it. */
WCAST_API wcast_status wcast_batch_upload(const wcast_batch *batch, const wcast_tensor *tensors,
                                          size_t count, void *stream);

/* Answers with these tensors, one for each reply field; or if `tensors` is NULL, with what the
 * caller has written into batch->replies. A copy from a GPU is only queued on `stream`: the clients
 * wake when it has ended, or are rejected if it fails. If the call fails the batch stays open. */
WCAST_API wcast_status wcast_batch_reply(const wcast_batch *batch, const wcast_tensor *tensors,
                                         size_t count, void *stream);

/* Answers with a failure, whose message has the first 255 bytes of `reason`. */
WCAST_API wcast_status wcast_batch_reject(const wcast_batch *batch, const char *reason);

#endif
