/* The server's half of the protocol: which buffer goes out next, and which must be returned. */
#include "base/clock.h"
#include "batcher/batcher.h"

#define NEVER INT64_MAX
#define WRITER_POLL_NS (WCAST_SECOND / 500) /* a client that dies while it writes wakes nobody */

/* One look through a buffer's requests. */
typedef struct survey {
    wc_cursor end;
    uint32_t ready_rows;
    int64_t oldest_ns; /* of the READY ones */
    bool has_hole, has_writer, has_slow_writer;
} survey;

static wc_cursor cursor_of(const wc_served *served) {
    return wc_cursor_at(wc_served_group(served), served->public.buffer, 0);
}

static survey look_through(const wc_served *served) {
    survey seen = {.end = cursor_of(served), .oldest_ns = NEVER};
    for (wc_cursor *at = &seen.end; wc_cursor_step(at);) {
        wc_row_state state = wc_word_state(at->word);
        if (state == WC_READY) {
            int64_t arrived_ns = atomic_load_explicit(&at->row->arrived_ns, memory_order_relaxed);
            seen.oldest_ns = arrived_ns < seen.oldest_ns ? arrived_ns : seen.oldest_ns;
            seen.ready_rows += wc_word_rows(at->word);
        } else if (state == WC_WRITING || state == WC_WRITING_SLOWLY) {
            seen.has_writer = true;
            seen.has_slow_writer |= state == WC_WRITING_SLOWLY;
        } else {
            seen.has_hole |= wc_word_client(at->word) != 0; /* a request of no client is the seal */
        }
    }
    return seen;
}

static bool is_batch(const survey *seen) {
    return wc_cursor_is_sealed(&seen->end) && !seen->has_hole && !seen->has_writer &&
           seen->ready_rows > 0 && seen->ready_rows <= seen->end.capacity;
}

static void move_ready(const wc_served *served, wc_row_state state) {
    for (wc_cursor at = cursor_of(served); wc_cursor_step(&at);)
        if (wc_word_state(at.word) == WC_READY)
            wc_row_move(at.row, at.word, state);
}

static bool try_lock_buffer(const wc_served *served) {
    const wc_segment *segment = &served->batcher->storage.segment;
    return wc_robust_trylock(segment, &cursor_of(served).buffer->server) != WC_ROBUST_BUSY;
}

static void unlock_buffer(const wc_served *served) {
    wc_robust_unlock(&served->batcher->storage.segment, &cursor_of(served).buffer->server);
    wc_futex_wake(&wc_request_queue_of(wc_served_group(served))->room);
}

/* Gives the READY requests back to their clients. This needs the lock because a server that has
 * been shut down may get here while its successor is taking the rows, which would then be served
 * twice. */
static void return_ready(const wc_served *served) {
    if (!try_lock_buffer(served))
        return;
    move_ready(served, WC_RETURNED);
    unlock_buffer(served);
    wc_futex_wake(&cursor_of(served).buffer->answered);
}

static bool has_dead_writer(const wc_served *served) {
    for (wc_cursor at = cursor_of(served); wc_cursor_step(&at);) {
        wc_row_state state = wc_word_state(at.word);
        if ((state == WC_WRITING || state == WC_WRITING_SLOWLY) &&
            !wc_roster_alive(&served->batcher->storage.segment, wc_word_client(at.word)))
            return true;
    }
    return false;
}

static void wake_by(int64_t *wake_ns, int64_t time_ns) {
    *wake_ns = time_ns < *wake_ns ? time_ns : *wake_ns;
}

/* Seals a buffer whose deadline has passed. True if it is sealed and has READY requests. */
static bool seal_if_due(const wc_served *served, survey *seen, int64_t now_ns, int64_t *wake_ns) {
    int64_t deadline_ns = served->batcher->labels[served->public.label].deadline_ns, due_ns;
    while (!wc_cursor_is_sealed(&seen->end)) {
        if (seen->ready_rows == 0 || deadline_ns < 0 ||
            __builtin_add_overflow(seen->oldest_ns, deadline_ns, &due_ns))
            return false;
        if (due_ns > now_ns) {
            wake_by(wake_ns, due_ns);
            return false;
        }
        wc_cursor_seal(&seen->end);
        *seen = look_through(served);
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
static int64_t advance_buffer(wc_served *served, int64_t now_ns, int64_t *wake_ns) {
    int64_t stalled_ns = served->stalled_ns ? served->stalled_ns : now_ns;
    served->stalled_ns = 0;
    survey seen = look_through(served);
    if (!seal_if_due(served, &seen, now_ns, wake_ns))
        return NEVER;
    if (is_batch(&seen))
        return seen.oldest_ns;
    bool is_patient = seen.has_slow_writer || now_ns - stalled_ns < WC_PATIENCE_NS;
    if (seen.has_writer && !seen.has_hole && is_patient && !has_dead_writer(served)) {
        served->stalled_ns = stalled_ns;
        wake_by(wake_ns, now_ns + WRITER_POLL_NS);
    } else {
        return_ready(served);
    }
    return NEVER;
}

/* Makes the buffer an open batch, if it still is one. A request that is withdrawn after this was
 * fully written, so its rows stay in the batch and get no answer. A server that has been shut down
 * takes nothing: a client may be waiting for the successor, and would never learn that this one
 * had gone. */
static const wcast_batch *take(wc_served *served) {
    const wc_segment *segment = &served->batcher->storage.segment;
    if (!try_lock_buffer(served))
        return NULL;
    survey seen = look_through(served);
    if (is_batch(&seen) && wc_owned_by(segment, segment->participant_id)) {
        move_ready(served, WC_TAKEN);
        return wc_served_open(served, seen.ready_rows);
    }
    unlock_buffer(served);
    return NULL;
}

static const wcast_batch *take_oldest(wcast_batcher *batcher, int64_t *wake_ns) {
    int64_t now_ns = wc_now_ns(), oldest_ns = NEVER;
    wc_served *oldest = NULL;
    *wake_ns = NEVER;
    for (wc_served *at = batcher->served; at < batcher->served + batcher->served_count; at++) {
        int64_t arrived_ns = advance_buffer(at, now_ns, wake_ns);
        if (arrived_ns < oldest_ns) {
            oldest_ns = arrived_ns;
            oldest = at;
        }
    }
    if (oldest)
        *wake_ns = now_ns; /* if it has changed meanwhile, look again at once */
    return oldest ? take(oldest) : NULL;
}

static wcast_status next(wcast_batcher *batcher, int64_t timeout_ns, const wcast_batch **batch) {
    const wc_segment *segment = &batcher->storage.segment;
    if (!batcher->served)
        return wc_fail(WCAST_ERR_INVALID, "only its server, who created it, gets batches");
    for (wc_wait wait = wc_wait_for(timeout_ns);;) {
        if (!wc_owned_by(segment, segment->participant_id))
            return wc_fail(WCAST_ERR_PEER_LOST, "it has been shut down");
        pthread_mutex_lock(&batcher->mutex);
        *batch = take_oldest(batcher, &wait.wake_ns);
        pthread_mutex_unlock(&batcher->mutex);
        if (*batch)
            return WCAST_OK;
        wcast_status status = wc_wait_on(&wait, &batcher->storage.body->futex, "a batch");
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
