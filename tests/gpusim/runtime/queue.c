/* Runs queued work as late as CUDA allows: only while some thread waits or queries, and mostly
 * just what that thread needs. The seed decides when an unrelated stream gets a turn instead. */
#include "queue.h"

enum { POLL_NS = 200000, IDLE_NS = 100000000 };

typedef struct task {
    point after;
    task_step *step;
    void *state;
    struct task *next;
} task;

static queue *busy; /* the streams that have tasks */

bool is_reached(point target) {
    return !target.stream || target.stream->done >= target.tasks;
}

static point append(queue *stream, task contents) {
    task *fresh = zeroed(sizeof *fresh);
    *fresh = contents;
    if (stream->first) {
        stream->last->next = fresh;
    } else {
        stream->first = fresh;
        stream->next_busy = busy;
        busy = stream;
    }
    stream->last = fresh;
    return (point){stream, ++stream->queued};
}

static void retire_first(queue *stream) {
    task *old = stream->first;
    stream->first = old->next;
    stream->done++;
    free(old->state);
    free(old);
    for (queue **link = &busy; !stream->first && *link; link = &(*link)->next_busy) {
        if (*link == stream) {
            *link = stream->next_busy;
            break;
        }
    }
    wake_paused();
}

/* The legacy stream and the blocking streams of its device wait for each other's earlier work. */
static void order_with_legacy(queue *stream) {
    queue *legacy = legacy_stream(stream->device);
    for (queue *other = busy; other; other = other->next_busy)
        if (other->device == stream->device &&
            (stream == legacy ? other->blocking : stream->blocking && other == legacy))
            append(stream, (task){.after = {other, other->queued}});
}

point submit(queue *stream, task_step *step, void *state) {
    if (stream->capture) {
        if (step)
            step(state, true);
        free(state);
        return (point){0};
    }
    order_with_legacy(stream);
    return append(stream, (task){.step = step, .state = state});
}

void submit_wait(queue *stream, point awaited) {
    if (!stream->capture && !is_reached(awaited))
        append(stream, (task){.after = awaited});
}

point end_of(queue *stream) {
    if (stream == legacy_stream(stream->device))
        order_with_legacy(stream);
    return (point){stream, stream->queued};
}

point end_of_device(int device) {
    static queue followers[GPUSIM_MAX_GPUS]; /* each only ever waits for the other streams */
    queue *follower = &followers[device];
    follower->device = device;
    for (queue *other = busy; other; other = other->next_busy)
        if (other->device == device && other != follower)
            append(follower, (task){.after = {other, other->queued}});
    return (point){follower, follower->queued};
}

bool survives_start(void) {
    if (strikes(&settings.device_error))
        device_error = cudaErrorIllegalAddress;
    return !device_error;
}

static progress step_first(queue *stream, bool cancelled) {
    task *first = stream->first;
    inside_work = true;
    progress made = first->step ? first->step(first->state, cancelled) : FINISHED;
    inside_work = false;
    if (made == FINISHED || cancelled)
        retire_first(stream);
    return made;
}

static progress advance(queue *stream) {
    progress made = step_first(stream, false);
    while (device_error && busy)
        step_first(busy, true);
    return made;
}

/* The stream that must run for this one to get on, or NULL if that is held. */
static queue *needed_by(queue *stream) {
    while (!stream->held && !is_reached(stream->first->after))
        stream = stream->first->after.stream;
    return stream->held ? NULL : stream;
}

static queue *any_runnable(void) {
    queue *chosen = NULL;
    uint64_t seen = 0;
    for (queue *each = busy; each; each = each->next_busy)
        if (needed_by(each) == each && random_below(++seen) == 0)
            chosen = each;
    return chosen;
}

/* Takes one step towards an unreached point. Returns how long to pause before the next. */
static long step_towards(point target) {
    queue *needed = needed_by(target.stream);
    queue *chosen = needed && random_below(4) != 0 ? needed : any_runnable();
    if (!chosen)
        return IDLE_NS;
    return advance(chosen) == STALLED || lock_is_wanted() ? POLL_NS : 0;
}

void run_until(point target) {
    /* Sometimes be late even for a thread that waits at once, so that others get ahead of it. */
    if (!is_reached(target) && random_below(8) == 0)
        pause_ns(POLL_NS);
    while (!is_reached(target) && !device_error) {
        long pause = step_towards(target);
        if (pause && !is_reached(target))
            pause_ns(pause);
    }
}

void run_device(int device) {
    LIST(point) ends = {0};
    for (queue *each = busy; each; each = each->next_busy)
        if (each->device == device)
            *APPEND(ends) = (point){each, each->queued};
    size_t first = ends.count ? random_below(ends.count) : 0;
    for (size_t i = 0; i < ends.count; i++)
        run_until(ends.items[(first + i) % ends.count]);
    free(ends.items);
}

static int releases[GPUSIM_MAX_GPUS]; /* that are waiting for each device */

void wait_to_release(int device) {
    count_sync();
    releases[device]++;
    run_device(device);
    releases[device]--;
    wake_paused();
}

void wait_for_releases(int device) {
    while (releases[device] > 0)
        pause_ns(IDLE_NS);
}

cudaError_t query(point target) {
    while (!is_reached(target) && random_below(8) != 0 && step_towards(target) == 0)
        continue;
    TRY(call_status());
    return is_reached(target) ? cudaSuccess : cudaErrorNotReady;
}
