/* Streams as queues of work, and the scheduler that runs them. */
#ifndef GPUSIM_QUEUE_H
#define GPUSIM_QUEUE_H

#include "sim.h"

/* Never freed, so that a point can always be examined. */
typedef struct queue {
    int device;
    bool blocking; /* in order with the legacy stream */
    bool held;
    enum cudaStreamCaptureStatus capture;
    enum cudaStreamCaptureMode capture_mode;
    const void *capturer;  /* stands for the thread that began the capture */
    uint64_t queued, done; /* tasks */
    struct task *first, *last;
    struct queue *next_busy, *next_capturing;
} queue;

/* Reached when that many of the stream's tasks are done; with no stream, always. */
typedef struct point {
    queue *stream;
    uint64_t tasks;
} point;

typedef enum progress { FINISHED, ADVANCED, STALLED } progress;

/* Does some of a task, or with `cancelled` only releases what it holds. */
typedef progress task_step(void *state, bool cancelled);

/* queue.c */

/* Queues a task that owns `state`, an allocation or NULL. Without `step` it only marks its place.
 * A capturing stream drops it. */
point submit(queue *stream, task_step *step, void *state);
void submit_wait(queue *stream, point awaited);

/* The end of what a synchronisation with the stream must wait for. */
point end_of(queue *stream);
bool is_reached(point target);

/* The end of all the work that is queued on the device. */
point end_of_device(int device);

/* Run work until the goal or a device error. They release the lock now and then. */
void run_until(point target);
void run_device(int device);

/* A call that gives memory back waits for all the device's work, and meanwhile no other thread can
 * launch a kernel there. */
void wait_to_release(int device);
void wait_for_releases(int device);

/* Runs a little work, perhaps, so that repeated queries succeed in the end. */
cudaError_t query(point target);

/* Called as a kernel, copy or fill starts. Returns false if DEVICE_ERROR strikes it. */
bool survives_start(void);

/* stream.c */

queue *legacy_stream(int device);
queue *stream_of(cudaStream_t handle);

/* capture.c */

/* Whether work may be queued on the stream, and whether the host may wait for it. */
cudaError_t check_submission(queue *stream);
cudaError_t check_wait(queue *stream);

/* Whether anything may wait for a whole device. That ruins its captures, whatever their mode. */
cudaError_t check_device_wait(int device);

/* event.c */

/* The driver's cuCtxRecordEvent, for the context of `device`. */
cudaError_t record_device(cudaEvent_t event, int device);

#endif
