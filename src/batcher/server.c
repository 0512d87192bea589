/* The server's half of the protocol: which buffer goes out next, and which must be returned. */
#include "base/clock.h"
#include "batcher/batcher.h"

#define NEVER INT64_MAX
/* The server is woken neither when a client dies in mid-write, nor when a buffer becomes free. */
#define POLL_NS (WCAST_SECOND / 500)

/* One of a label's buffers. */
typedef struct queue_buffer {
    wcast_batcher *batcher;
    uint32_t label, index;
} queue_buffer;

/* One look through a buffer's requests. */
typedef struct survey {
    wc_cursor end;
    uint32_t ready_rows;
    int64_t oldest_ns;   /* of the READY ones */
    int64_t patience_ns; /* the longest that one of its writes is owed; 0 if there is no write */
    bool has_hole;
} survey;

static const wc_segment *segment_of(const queue_buffer *buffer) {
    return &buffer->batcher->storage.segment;
}

static const wc_buffer_group *group_of(const queue_buffer *buffer) {
    return &buffer->batcher->storage.groups[buffer->label];
}

static wc_cursor cursor_of(const queue_buffer *buffer) {
    return wc_cursor_at(group_of(buffer), buffer->index, 0);
}

static survey look_through(const queue_buffer *buffer) {
    survey seen = {.end = cursor_of(buffer), .oldest_ns = NEVER};
    for (wc_cursor *at = &seen.end; wc_cursor_step(at);) {
        wc_row_state state = wc_word_state(at->word);
        if (state == WC_READY) {
            int64_t arrived_ns = atomic_load_explicit(&at->row->arrived_ns, memory_order_relaxed);
            seen.oldest_ns = arrived_ns < seen.oldest_ns ? arrived_ns : seen.oldest_ns;
            seen.ready_rows += wc_word_rows(at->word);
        } else if (state >= WC_WRITING) {
            int64_t patience_ns = wc_write_patience_ns(state);
            seen.patience_ns = patience_ns > seen.patience_ns ? patience_ns : seen.patience_ns;
        } else {
            seen.has_hole |= wc_word_client(at->word) != 0; /* a request of no client is the seal */
        }
    }
    return seen;
}

static bool is_batch(const survey *seen) {
    return wc_cursor_is_sealed(&seen->end) && !seen->has_hole && seen->patience_ns == 0 &&
           seen->ready_rows > 0 && seen->ready_rows <= seen->end.capacity;
}

static void move_ready(const queue_buffer *buffer, wc_row_state state) {
    for (wc_cursor at = cursor_of(buffer); wc_cursor_step(&at);)
        if (wc_word_state(at.word) == WC_READY)
            wc_row_move(at.row, at.word, state);
}

static bool try_lock_buffer(const queue_buffer *buffer) {
    return wc_robust_trylock(segment_of(buffer), &cursor_of(buffer).buffer->server) !=
           WC_ROBUST_BUSY;
}

static void unlock_buffer(const queue_buffer *buffer) {
    wc_robust_unlock(segment_of(buffer), &cursor_of(buffer).buffer->server);
    wc_futex_wake(&wc_request_queue_of(group_of(buffer))->room);
}

/* Gives the READY requests back to their clients. This needs the lock because a server that has
 * been shut down may get here while its successor is taking the rows, which would then be served
 * twice. */
static void return_ready(const queue_buffer *buffer) {
    if (!try_lock_buffer(buffer))
        return;
    move_ready(buffer, WC_RETURNED);
    unlock_buffer(buffer);
    wc_futex_wake(&cursor_of(buffer).buffer->answered);
}

static bool has_dead_writer(const queue_buffer *buffer) {
    for (wc_cursor at = cursor_of(buffer); wc_cursor_step(&at);)
        if (wc_word_state(at.word) >= WC_WRITING &&
            !wc_roster_alive(segment_of(buffer), wc_word_client(at.word)))
            return true;
    return false;
}

static void wake_by(int64_t *wake_ns, int64_t time_ns) {
    *wake_ns = time_ns < *wake_ns ? time_ns : *wake_ns;
}

/* Seals a buffer whose deadline has passed. True if it is sealed and has READY requests. */
static bool seal_if_due(const queue_buffer *buffer, survey *seen, int64_t now_ns,
                        int64_t *wake_ns) {
    int64_t deadline_ns = buffer->batcher->labels[buffer->label].deadline_ns, due_ns;
    while (!wc_cursor_is_sealed(&seen->end)) {
        if (seen->ready_rows == 0 || deadline_ns < 0 ||
            __builtin_add_overflow(seen->oldest_ns, deadline_ns, &due_ns))
            return false;
        if (due_ns > now_ns) {
            wake_by(wake_ns, due_ns);
            return false;
        }
        wc_cursor_seal(&seen->end);
        *seen = look_through(buffer);
    }
    return seen->ready_rows > 0;
}

/* Seals the buffer if its deadline has passed, and returns its requests to their clients if it
 * cannot become a batch. Gives the arrival of its oldest request if it is a batch now, and else
 * NEVER.
 *
 * The buffer may have been reset and reopened since it was looked through. That is harmless:
 * sealing it then only makes a smaller batch, and returning its requests only makes their clients
 * write again. */
static int64_t advance_buffer(const queue_buffer *buffer, int64_t now_ns, int64_t *wake_ns) {
    wc_buffer_history *history = &buffer->batcher->states[buffer->label].history[buffer->index];
    int64_t stalled_ns = history->stalled_ns ? history->stalled_ns : now_ns;
    history->stalled_ns = 0;
    survey seen = look_through(buffer);
    if (!seal_if_due(buffer, &seen, now_ns, wake_ns))
        return NEVER;
    if (is_batch(&seen))
        return seen.oldest_ns;
    if (now_ns - stalled_ns < seen.patience_ns && !seen.has_hole && !has_dead_writer(buffer)) {
        history->stalled_ns = stalled_ns;
        wake_by(wake_ns, now_ns + POLL_NS);
    } else {
        return_ready(buffer);
    }
    return NEVER;
}

/* The lock of the set in which a staged buffer is served, or NULL for another buffer. */
static _Atomic uint64_t *set_lock_of(const queue_buffer *buffer) {
    const wc_buffer_group *group = group_of(buffer);
    return wc_buffer_is_staged(group, buffer->index) ? &wc_request_queue_of(group)->server_set
                                                     : NULL;
}

static bool waits_for_set(const queue_buffer *buffer) {
    _Atomic uint64_t *lock = set_lock_of(buffer);
    return lock && wc_roster_alive(segment_of(buffer), atomic_load(lock));
}

/* The caller may want another batch before it answers the one in the server's set. A batch that
 * waits for that set must then move to a buffer that is served in place, or both would wait. */
static void move_in_place(const queue_buffer *buffer, int64_t now_ns, int64_t *wake_ns) {
    if (wc_request_queue_has_room_in_place(&buffer->batcher->storage, group_of(buffer)))
        return_ready(buffer);
    else
        wake_by(wake_ns, now_ns + POLL_NS);
}

/* Takes the buffer's requests, if it still is a batch, and keeps the locks. A request that is
 * withdrawn after this was fully written, so its rows stay in the batch and get no answer. A server
 * that has been shut down takes nothing, since the requests are its successor's. */
static wc_served *take(const queue_buffer *buffer, char *memory) {
    const wc_segment *segment = segment_of(buffer);
    _Atomic uint64_t *set_lock = set_lock_of(buffer);
    if (!try_lock_buffer(buffer))
        return NULL;
    survey seen = look_through(buffer);
    if (!is_batch(&seen) || !wc_owned_by(segment, segment->participant_id) ||
        (set_lock && wc_robust_trylock(segment, set_lock) == WC_ROBUST_BUSY)) {
        unlock_buffer(buffer);
        return NULL;
    }
    move_ready(buffer, WC_TAKEN);
    uint32_t set = set_lock ? wc_server_set(group_of(buffer)) : buffer->index;
    wc_served *served = &buffer->batcher->states[buffer->label].served[set];
    served->public.rows = seen.ready_rows;
    served->buffer = buffer->index;
    served->staged_rows = set_lock ? memory : NULL;
    return served;
}

/* Leaves *taken as it is if there is no batch. */
static wcast_status take_oldest(wcast_batcher *batcher, int64_t *wake_ns, wc_served **taken) {
    int64_t now_ns = wc_now_ns(), oldest_ns = NEVER;
    queue_buffer oldest = {0};
    wc_replace_held_buffers(batcher, now_ns);
    *wake_ns = batcher->checked_ns + WC_PATIENCE_NS;
    for (queue_buffer at = {batcher, 0, 0}; at.label < batcher->storage.group_count; at.label++)
        for (at.index = 0; at.index < wc_buffer_count(group_of(&at)); at.index++) {
            int64_t arrived_ns = advance_buffer(&at, now_ns, wake_ns);
            if (arrived_ns != NEVER && waits_for_set(&at)) {
                move_in_place(&at, now_ns, wake_ns);
            } else if (arrived_ns < oldest_ns) {
                oldest_ns = arrived_ns;
                oldest = at;
            }
        }
    if (!oldest.batcher)
        return WCAST_OK;
    char *memory;
    WC_TRY(wc_buffer_memory(batcher, oldest.label, oldest.index, &memory));
    *taken = take(&oldest, memory);
    *wake_ns = now_ns; /* if it has changed meanwhile, look again at once */
    return WCAST_OK;
}

static wcast_status next(wcast_batcher *batcher, int64_t timeout_ns, const wcast_batch **batch) {
    const wc_segment *segment = &batcher->storage.segment;
    if (!batcher->is_server)
        return wc_fail(WCAST_ERR_INVALID, "only its server, who created it, gets batches");
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        if (!wc_owned_by(segment, segment->participant_id))
            return wc_fail_peer(wc_batcher_is_finished(batcher), "it has been shut down");
        wc_served *taken = NULL;
        pthread_mutex_lock(&batcher->mutex);
        wcast_status status = take_oldest(batcher, &wait.wake_ns, &taken);
        pthread_mutex_unlock(&batcher->mutex);
        WC_TRY(status);
        if (taken) {
            *batch = wc_served_open(taken);
            return WCAST_OK;
        }
        status = wc_wait_on(&wait, &batcher->storage.body->futex, "a batch");
        if (status == WCAST_ERR_TIMEOUT && timeout_ns >= WC_PATIENCE_NS) /* polling stays cheap */
            for (uint32_t label = 0; label < batcher->storage.group_count; label++)
                wc_request_queue_name_blockers(&batcher->storage, &batcher->storage.groups[label]);
        WC_TRY(status);
    }
}

wcast_status wcast_batcher_next(wcast_batcher *batcher, int64_t timeout_ns,
                                const wcast_batch **batch) {
    WC_REQUIRE(batch);
    *batch = NULL;
    WC_TRY(wc_batcher_usable(batcher));
    return wc_storage_report(&batcher->storage, next(batcher, timeout_ns, batch));
}
