/* The clients' half of the protocol: reserving rows, and opening the next buffer. */
#include "batcher/queue.h"

/* A queue's `open` and a buffer's `hint` each pair an epoch with an index in the low bits. */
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

bool wc_cursor_seal(wc_cursor *cursor) {
    uint64_t rest = wc_request_word(WC_DONE, cursor->capacity - cursor->next, 0);
    return atomic_compare_exchange_strong(&cursor->row->word, &cursor->word, rest);
}

/* False once the buffer that `open` names is sealed. */
static bool reserve_in(const wc_storage *storage, const wc_buffer_group *group, uint64_t open,
                       uint64_t word, wc_reservation *reservation) {
    uint32_t index = low_of(open) % wc_buffer_count(group), rows = wc_word_rows(word);
    uint64_t hint = atomic_load(&wc_buffer_of(group, index)->hint), epoch = epoch_of(open);
    wc_cursor at = wc_cursor_at(group, index, epoch_of(hint) == epoch ? low_of(hint) : 0);
    for (;;) {
        if (wc_cursor_step(&at))
            continue;
        if (wc_cursor_is_sealed(&at) || at.word != wc_vacant_word(epoch))
            return false;
        if (rows > at.capacity - at.next) {
            if (wc_cursor_seal(&at))
                wc_futex_wake(&storage->body->futex);
        } else if (atomic_compare_exchange_strong(&at.row->word, &at.word, word)) {
            atomic_store(&at.buffer->hint, pair(epoch, at.next + rows));
            *reservation = (wc_reservation){index, at.next, at.row};
            return true;
        }
    }
}

/* Whether nobody needs a buffer that is not open. With `finds_dead` it finishes the requests of
 * dead clients. The server takes its lock and then looks for READY requests, while this sees that
 * there are none and then looks at the lock, so one of the two always notices the other. */
static bool is_reusable(const wc_storage *storage, const wc_buffer_group *group, uint32_t index,
                        bool finds_dead) {
    wc_cursor at = wc_cursor_at(group, index, 0);
    while (wc_cursor_step(&at)) {
        if (wc_word_state(at.word) == WC_DONE)
            continue;
        if (!finds_dead || wc_roster_alive(&storage->segment, wc_word_client(at.word)) ||
            !wc_row_move(at.row, at.word, WC_DONE))
            return false;
    }
    return !wc_roster_alive(&storage->segment, atomic_load(&at.buffer->server));
}

bool wc_buffer_is_held(const wc_storage *storage, const wc_buffer_group *group, uint32_t index) {
    wc_cursor at = wc_cursor_at(group, index, 0);
    if (wc_roster_alive(&storage->segment, atomic_load(&at.buffer->opener)))
        return true;
    while (wc_cursor_step(&at))
        if (wc_word_state(at.word) == WC_READY)
            return false;
    return wc_cursor_is_sealed(&at) &&
           !wc_roster_alive(&storage->segment, atomic_load(&at.buffer->server)) &&
           !is_reusable(storage, group, index, true);
}

static bool is_filling(const wc_buffer_group *group, uint32_t index) {
    wc_cursor at = wc_cursor_at(group, index, 0);
    while (wc_cursor_step(&at)) {
    }
    return !wc_cursor_is_sealed(&at) &&
           low_of(atomic_load(&wc_request_queue_of(group)->open)) == index;
}

bool wc_request_queue_has_room_in_place(const wc_storage *storage, const wc_buffer_group *group) {
    for (uint32_t index = 0; !wc_buffer_is_staged(group, index); index++) {
        uint64_t opener = atomic_load(&wc_buffer_of(group, index)->opener);
        if (is_filling(group, index) || (!wc_roster_alive(&storage->segment, opener) &&
                                         is_reusable(storage, group, index, true)))
            return true;
    }
    return false;
}

/* If two clients reset buffers at once, only one is opened, and the other stays reusable. */
static void reset_and_open(const wc_buffer_group *group, uint32_t index, uint64_t sealed) {
    wc_request_queue *queue = wc_request_queue_of(group);
    wc_row *rows = wc_buffer_of(group, index)->rows;
    uint64_t epoch = atomic_fetch_add(&queue->epochs, 1) + 1;
    /* Release, for a late reader of this word alone; the opening publishes them all. */
    for (uint32_t row = 0; row < group->shape.rows; row++)
        atomic_store_explicit(&rows[row].word, wc_vacant_word(epoch), memory_order_release);
    atomic_compare_exchange_strong(&queue->open, &sealed, pair(epoch, index));
}

/* A buffer is opened only under its `opener` lock. So if `sealed` is still the open buffer once
 * that lock is taken, this buffer has not been opened meanwhile, and no reservation can arrive in
 * it. */
static void try_opening(const wc_storage *storage, const wc_buffer_group *group, uint32_t index,
                        uint64_t sealed, bool finds_dead) {
    wc_request_queue *queue = wc_request_queue_of(group);
    _Atomic uint64_t *opener = &wc_buffer_of(group, index)->opener;
    if (!is_reusable(storage, group, index, finds_dead) ||
        wc_robust_trylock(&storage->segment, opener) == WC_ROBUST_BUSY)
        return;
    if (atomic_load(&queue->open) == sealed && is_reusable(storage, group, index, false))
        reset_and_open(group, index, sealed);
    wc_robust_unlock(&storage->segment, opener);
    wc_futex_wake(&queue->room);
}

/* Goes through the buffers twice, with the staged ones last. Only the second pass looks for dead
 * clients, since that costs a system call for each request. */
static bool open_another(const wc_storage *storage, const wc_buffer_group *group, uint64_t sealed) {
    uint32_t buffers = wc_buffer_count(group);
    for (uint32_t step = 0; atomic_load(&wc_request_queue_of(group)->open) == sealed; step++) {
        if (step == 2 * buffers)
            return false;
        try_opening(storage, group, step % buffers, sealed, step >= buffers);
    }
    return true;
}

bool wc_request_reserve(const wc_storage *storage, const wc_buffer_group *group, uint64_t word,
                        wc_reservation *reservation) {
    for (;;) {
        uint64_t open = atomic_load(&wc_request_queue_of(group)->open);
        if (reserve_in(storage, group, open, word, reservation))
            return true;
        if (!open_another(storage, group, open))
            return false;
    }
}

/* The server is woken only by a request that starts a deadline, or that is in a sealed buffer. No
 * wake-up is lost: whoever seals a buffer afterwards looks at its requests or wakes the server. */
void wc_request_commit(const wc_storage *storage, const wc_buffer_group *group,
                       const wc_reservation *reservation, int64_t arrived_ns) {
    atomic_store_explicit(&reservation->row->arrived_ns, arrived_ns, memory_order_relaxed);
    /* The change of state makes the time visible too. */
    wc_row_move(reservation->row, atomic_load(&reservation->row->word), WC_READY);
    wc_cursor at = wc_cursor_at(group, reservation->buffer, reservation->first);
    while (wc_cursor_step(&at)) {
    }
    bool is_first =
        reservation->first == 0 || wc_word_state(atomic_load(&at.buffer->rows[0].word)) != WC_READY;
    if (wc_cursor_is_sealed(&at) ||
        (is_first && atomic_load(&wc_request_queue_of(group)->deadline_ns) >= 0))
        wc_futex_wake(&storage->body->futex);
}

void wc_request_finish(const wc_buffer_group *group, const wc_reservation *reservation) {
    while (!wc_row_move(reservation->row, atomic_load(&reservation->row->word), WC_DONE)) {
    }
    wc_buffer_wake_if_done(group, wc_buffer_of(group, reservation->buffer));
}

void wc_buffer_wake_if_done(const wc_buffer_group *group, wc_buffer *buffer) {
    for (wc_cursor at = {.buffer = buffer, .capacity = group->shape.rows}; wc_cursor_step(&at);)
        if (wc_word_state(at.word) != WC_DONE)
            return;
    wc_futex_wake(&wc_request_queue_of(group)->room);
}

static void name_client(const wc_storage *storage, uint64_t participant_id,
                        bool named[WCAST_MAX_PARTICIPANTS]) {
    bool *is_named = &named[participant_id % WCAST_MAX_PARTICIPANTS];
    if (*is_named || !wc_roster_alive(&storage->segment, participant_id))
        return;
    *is_named = true;
    wc_set_message("%s; pid %d keeps a buffer out of use, and may be stopped", wcast_last_error(),
                   wc_roster_pid(&storage->segment, participant_id));
}

void wc_request_queue_name_blockers(const wc_storage *storage, const wc_buffer_group *group) {
    bool named[WCAST_MAX_PARTICIPANTS] = {0};
    for (uint32_t index = 0; index < wc_buffer_count(group); index++) {
        wc_cursor at = wc_cursor_at(group, index, 0);
        name_client(storage, atomic_load(&at.buffer->opener), named);
        while (wc_cursor_step(&at)) {
            wc_row_state state = wc_word_state(at.word);
            if (state != WC_READY && state != WC_TAKEN && state != WC_DONE)
                name_client(storage, wc_word_client(at.word), named);
        }
    }
}
