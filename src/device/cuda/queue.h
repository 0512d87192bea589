/* The queues of gpu.h, which documents these calls, and what their enqueue functions may use. */
#ifndef WC_DEVICE_CUDA_QUEUE_H
#define WC_DEVICE_CUDA_QUEUE_H

#include "device/cuda/kernels.h"

#include <pthread.h>

/* One submission. Its event and staging memory are used again only after it has ended. */
typedef struct wc_job {
    struct wc_job *next;
    cudaEvent_t event;
    wc_completion completion;
    void *staging; /* pinned; the source of a table's upload */
    size_t staging_bytes;
} wc_job;

struct wc_queue {
    wcast_device device;
    wc_launch_shapes shapes;
    cudaStream_t own_stream;

    pthread_mutex_t submitting; /* held through a submit; guards the fields down to the next gap */
    cudaStream_t stream;
    wc_job *job;
    void *table; /* on the device; overwritten in stream order, behind the launches that read it */
    size_t table_bytes;
    uint64_t table_serial;      /* of what it holds; 0 for nothing */
    struct cublasContext *blas; /* NULL until a norm is needed */

    pthread_mutex_t mutex; /* guards the rest */
    wc_job *idle, *oldest, *newest;
    bool stopping;
    wc_failure failure;

    wc_futex submitted, completed;
    bool has_thread;
    pthread_t thread;
    wc_job jobs[WC_QUEUE_DEPTH];
};

wcast_status wc_queue_create(wcast_device device, wc_queue **queue);
void wc_queue_destroy(wc_queue *queue);
wcast_status wc_queue_submit(wc_queue *queue, void *stream,
                             wcast_status (*enqueue)(wc_queue *, void *), void *context,
                             wc_completion completion);
wcast_status wc_queue_check_stream(wc_queue *queue, void *stream);
wcast_status wc_queue_drain(wc_queue *queue, wc_wait *wait);
bool wc_queue_failed(wc_queue *queue);

/* For enqueue functions. */
wcast_status wc_queue_plan(wc_queue *queue, const wc_plan *plan, const uint64_t *bases);
wcast_status wc_queue_wait(wc_queue *queue, wc_queue *other);
wcast_status wc_queue_copy(wc_queue *queue, void *to, const void *from, size_t size_bytes);

/* Makes queue->table hold two arrays end to end, unless it already holds that serial number.
 * At most once per submit. */
wcast_status wc_queue_upload(wc_queue *queue, uint64_t serial, const void *first,
                             size_t first_bytes, const void *second, size_t second_bytes);

/* Uploads a plan likewise, and gives what wc_plan_next_pass starts from. */
wcast_status wc_queue_upload_plan(wc_queue *queue, const wc_plan *plan, const uint64_t *bases,
                                  wc_copy *copy);

#endif
