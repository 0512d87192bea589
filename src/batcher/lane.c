/* The clients' half of the protocol: booking rows, and opening the next buffer. */
#include "batcher/lane.h"

/* An epoch, with a buffer or a row in the low bits. */
enum { LOW_BITS = 17 };
static_assert(WCAST_MAX_BATCH_SIZE < 1 << LOW_BITS, "a hint may point past the last row");

static uint64_t pair(uint64_t epoch, uint32_t low) {
    return epoch << LOW_BITS | low;
}

static uint64_t epoch_of(uint64_t paired) {
    return paired >> LOW_BITS;
}

static uint32_t low_of(uint64_t paired) {
    return (uint32_t)(paired & ((1U << LOW_BITS) - 1));
}

bool wc_cursor_end(wc_cursor *cursor) {
    uint64_t rest = wc_request_word(WC_DONE, cursor->capacity - cursor->next, 0);
    return atomic_compare_exchange_strong(&cursor->row->word, &cursor->word, rest);
}

/* False once the buffer that `open` names is ended. */
static bool book_in(const wc_store *store, const wc_shelf *shelf, uint64_t open, uint64_t word,
                    wc_booking *booking) {
    uint32_t index = low_of(open) % shelf->shape.sets, rows = wc_word_rows(word);
    uint64_t hint = atomic_load(&wc_buffer_of(shelf, index)->hint), epoch = epoch_of(open);
    wc_cursor at = wc_cursor_at(shelf, index, epoch_of(hint) == epoch ? low_of(hint) : 0);
    for (;;) {
        if (wc_cursor_step(&at))
            continue;
        if (wc_cursor_ended(&at) || at.word != wc_vacant_word(epoch))
            return false;
        if (rows > at.capacity - at.next) {
            if (wc_cursor_end(&at))
                wc_bell_ring(&store->body->bell);
        } else if (atomic_compare_exchange_strong(&at.row->word, &at.word, word)) {
            atomic_store(&at.buffer->hint, pair(epoch, at.next + rows));
            *booking = (wc_booking){index, at.next, at.row};
            return true;
        }
    }
}

/* Whether nobody has a use for a buffer that is not open. The server takes its baton and then
 * looks for READY requests; this sees that there are none and then looks at the baton. */
static bool is_spent(const wc_store *store, const wc_shelf *shelf, uint32_t index, bool probe) {
    wc_cursor at = wc_cursor_at(shelf, index, 0);
    while (wc_cursor_step(&at)) {
        if (wc_word_state(at.word) == WC_DONE)
            continue;
        if (!probe || wc_roster_alive(&store->segment, wc_word_client(at.word)) ||
            !wc_row_move(at.row, at.word, WC_DONE))
            return false;
    }
    return !wc_roster_alive(&store->segment, atomic_load(&at.buffer->server));
}

/* Of two who wipe at once, one opens its buffer and the other's stays spent. */
static void wipe_and_open(const wc_shelf *shelf, uint32_t index, uint64_t ended) {
    wc_lane *lane = wc_lane_of(shelf);
    wc_row *rows = wc_buffer_of(shelf, index)->rows;
    uint64_t epoch = atomic_fetch_add(&lane->epochs, 1) + 1;
    /* Release, for a late reader of this word alone; the opening publishes them all. */
    for (uint32_t row = 0; row < shelf->shape.rows; row++)
        atomic_store_explicit(&rows[row].word, wc_vacant_word(epoch), memory_order_release);
    atomic_compare_exchange_strong(&lane->open, &ended, pair(epoch, index));
}

/* Only its wiper opens a buffer. So if the ended one is still the last to have been opened once
 * the baton is taken, no booking can arrive in this one. */
static void try_opening(const wc_store *store, const wc_shelf *shelf, uint32_t index,
                        uint64_t ended, bool probe) {
    wc_lane *lane = wc_lane_of(shelf);
    _Atomic uint64_t *wiper = &wc_buffer_of(shelf, index)->wiper;
    if (!is_spent(store, shelf, index, probe) ||
        wc_baton_take(&store->segment, wiper) == WC_BATON_BUSY)
        return;
    if (atomic_load(&lane->open) == ended && is_spent(store, shelf, index, false))
        wipe_and_open(shelf, index, ended);
    wc_baton_drop(&store->segment, wiper);
    wc_bell_ring(&lane->room);
}

/* Looks for the dead, at a system call each, only when no buffer is spent without that. */
static bool open_another(const wc_store *store, const wc_shelf *shelf, uint64_t ended) {
    uint32_t buffers = shelf->shape.sets;
    for (uint32_t step = 0; atomic_load(&wc_lane_of(shelf)->open) == ended; step++) {
        if (step == 2 * buffers)
            return false;
        try_opening(store, shelf, step % buffers, ended, step >= buffers);
    }
    return true;
}

bool wc_lane_book(const wc_store *store, const wc_shelf *shelf, uint64_t word,
                  wc_booking *booking) {
    for (;;) {
        uint64_t open = atomic_load(&wc_lane_of(shelf)->open);
        if (book_in(store, shelf, open, word, booking))
            return true;
        if (!open_another(store, shelf, open))
            return false;
    }
}

/* The server sleeps through all rows but one that starts a deadline or finishes an ended buffer.
 * Whoever ends a buffer looks at its requests afterwards, or has the server do so. */
void wc_lane_commit(const wc_store *store, const wc_shelf *shelf, const wc_booking *booking,
                    int64_t arrived_ns) {
    atomic_store_explicit(&booking->row->arrived_ns, arrived_ns, memory_order_relaxed);
    wc_row_move(booking->row, atomic_load(&booking->row->word), WC_READY); /* publishes that too */
    wc_cursor at = wc_cursor_at(shelf, booking->buffer, booking->first);
    while (wc_cursor_step(&at)) {
    }
    bool is_first =
        booking->first == 0 || wc_word_state(atomic_load(&at.buffer->rows[0].word)) != WC_READY;
    if (wc_cursor_ended(&at) || (is_first && atomic_load(&wc_lane_of(shelf)->deadline_ns) >= 0))
        wc_bell_ring(&store->body->bell);
}

void wc_lane_leave(const wc_shelf *shelf, const wc_booking *booking) {
    while (!wc_row_move(booking->row, atomic_load(&booking->row->word), WC_DONE)) {
    }
    wc_lane_offer(shelf, wc_buffer_of(shelf, booking->buffer));
}

void wc_lane_offer(const wc_shelf *shelf, wc_buffer *buffer) {
    for (wc_cursor at = {.buffer = buffer, .capacity = shelf->shape.rows}; wc_cursor_step(&at);)
        if (wc_word_state(at.word) != WC_DONE)
            return;
    wc_bell_ring(&wc_lane_of(shelf)->room);
}

static void name_client(const wc_store *store, uint64_t badge, bool named[WCAST_MAX_PARTICIPANTS]) {
    bool *is_named = &named[badge % WCAST_MAX_PARTICIPANTS];
    if (*is_named || !wc_roster_alive(&store->segment, badge))
        return;
    *is_named = true;
    wc_set_message("%s; pid %d keeps a buffer out of use, and may be stopped", wcast_last_error(),
                   wc_roster_pid(&store->segment, badge));
}

void wc_lane_name_clients(const wc_store *store, const wc_shelf *shelf) {
    bool named[WCAST_MAX_PARTICIPANTS] = {0};
    for (uint32_t index = 0; index < shelf->shape.sets; index++) {
        wc_cursor at = wc_cursor_at(shelf, index, 0);
        name_client(store, atomic_load(&at.buffer->wiper), named);
        while (wc_cursor_step(&at)) {
            wc_row_state state = wc_word_state(at.word);
            if (state != WC_READY && state != WC_TAKEN && state != WC_DONE)
                name_client(store, wc_word_client(at.word), named);
        }
    }
}
