/* A label's request queue: its buffers and the requests in them, shared between processes.
 *
 * A buffer has a word for each row. A request is the word of its first row: a state, a count of
 * rows and its client's participant id. The next request begins where it ends, so reserving rows is
 * one compare-and-swap on the first vacant word, and a client that dies leaves its id behind.
 *
 *     VACANT -> WRITING -> READY -> TAKEN -> ANSWERED or REJECTED -> DONE
 *                            `----> RETURNED ----------------------> DONE
 *
 * The server moves a request out of READY and TAKEN, and its client does the rest. A client that
 * gives up moves it straight to DONE, as does anyone who finds the client dead. That leaves a hole.
 * A batch must have none, so the server returns the other requests, and their clients write them
 * again in the next buffer.
 *
 * One buffer is open at a time, until it is sealed: either it is full, or its vacant rows have been
 * covered by a DONE request of no client. A client then resets a buffer whose requests are all
 * DONE, and opens that one. Each reset has a new epoch, which the vacant words carry, so a client
 * that slept through a reset cannot reserve rows.
 *
 * A stopped client may touch its rows whenever it resumes, so its buffer is never taken from it.
 * The server adds a spare buffer to the queue instead. But the server's caller knows only the sets
 * numbered below the label's `buffers`, and if clients wrote all of those, stopped ones could hold
 * them all. So the last is the *server's set*, which no client touches. The buffers before it are
 * served in place. The others are *staged*: their rows lie elsewhere, and the server copies them
 * into its set and the replies back. While that set is in use, the server returns a staged batch to
 * its clients if they can write it again in place.
 *
 *     buffer          0 ... n-2    n-1      n ... (spares)
 *     its rows        set 0...n-2  set n    a side file each
 *     served in       the same     set n-1  set n-1
 *
 * All accesses are sequentially consistent unless marked. */
#ifndef WC_BATCHER_QUEUE_H
#define WC_BATCHER_QUEUE_H

#include "pool/storage.h"

#include <weightcast/batcher.h>

extern const wc_storage_kind wc_batcher_kind;

/* How long a live client may hold up others before the server goes on without it. */
#define WC_PATIENCE_NS (WCAST_SECOND / 10)

enum { WC_MAX_QUEUE_BUFFERS = WCAST_MAX_BUFFERS + WCAST_MAX_SPARE_BUFFERS };

typedef enum wc_row_state {
    WC_VACANT,
    WC_READY,
    WC_TAKEN,
    WC_ANSWERED,
    WC_REJECTED,
    WC_RETURNED,
    WC_DONE,
    WC_WRITING, /* plus the number of the request's earlier writes that took too long */
    WC_WRITING_LAST = 15
} wc_row_state;

/* How long a batch that is due waits for a write in that state before it is returned. This grows,
 * or a row that always takes long would be returned for ever. */
static inline int64_t wc_write_patience_ns(wc_row_state writing) {
    return WC_PATIENCE_NS << 2 * (writing - WC_WRITING);
}

/* A row's word has the state in its lowest 4 bits. Above them a vacant row has its epoch, and a
 * request has 16 bits for its count of rows minus 1, and then its client's participant id. */
static inline uint64_t wc_vacant_word(uint64_t epoch) {
    return epoch << 4;
}

static inline uint64_t wc_request_word(wc_row_state state, uint32_t rows, uint64_t participant_id) {
    return participant_id << 20 | (uint64_t)(rows - 1) << 4 | state;
}

static inline wc_row_state wc_word_state(uint64_t word) {
    return (wc_row_state)(word & 15);
}

static inline uint32_t wc_word_rows(uint64_t word) {
    return (uint32_t)(word >> 4 & 0xffff) + 1;
}

static inline uint64_t wc_word_client(uint64_t word) {
    return word >> 20;
}

typedef struct wc_row {
    _Atomic uint64_t word;
    _Atomic int64_t arrived_ns; /* of a request; stored before it is READY */
} wc_row;

/* Changes a request's state, unless its word is no longer `word`. */
static inline bool wc_row_move(wc_row *row, uint64_t word, wc_row_state state) {
    return atomic_compare_exchange_strong(&row->word, &word, (word & ~UINT64_C(15)) | state);
}

typedef struct wc_buffer {
    _Atomic uint64_t opener; /* a robust lock, for the client that resets and opens the buffer */
    _Atomic uint64_t server; /* a robust lock, which stops a reset while the server uses the rows */
    _Atomic uint64_t hint;   /* an epoch, and the row at which to start looking for a vacant one */
    wc_futex answered;
    _Alignas(64) char reason[256]; /* of a rejection */
    wc_row rows[];
} wc_buffer;
static_assert(sizeof(wc_buffer) == 320, "shared layout");

/* The control block of a label's buffer group. A wc_buffer follows it for each buffer, and for
 * each spare that there may be. */
typedef struct wc_request_queue {
    _Alignas(64) _Atomic uint64_t open; /* the epoch and the index of the open buffer */
    _Atomic uint64_t epochs;            /* the last epoch that was given out */
    _Atomic int64_t deadline_ns;
    _Atomic uint64_t server_set; /* a robust lock, held while a staged batch is in that set */
    _Atomic uint64_t adder;      /* a robust lock, for the server that adds a spare */
    _Atomic uint32_t spares;     /* how many have their files; it never falls */
    wc_futex room;
} wc_request_queue;
static_assert(sizeof(wc_request_queue) == 64, "shared layout");

static inline size_t wc_buffer_size(const wc_buffer_group *group) {
    return wc_round_up(sizeof(wc_buffer) + group->shape.rows * sizeof(wc_row), 64);
}

static inline wc_request_queue *wc_request_queue_of(const wc_buffer_group *group) {
    return group->control;
}

static inline wc_buffer *wc_buffer_of(const wc_buffer_group *group, uint32_t index) {
    return (wc_buffer *)((char *)(wc_request_queue_of(group) + 1) + index * wc_buffer_size(group));
}

/* The label's `buffers`. Its group has one set more than that. */
static inline uint32_t wc_label_buffers(const wc_buffer_group *group) {
    return group->shape.sets - 1;
}

static inline uint32_t wc_server_set(const wc_buffer_group *group) {
    return wc_label_buffers(group) - 1;
}

static inline bool wc_buffer_is_staged(const wc_buffer_group *group, uint32_t index) {
    return index >= wc_server_set(group);
}

/* How many buffers the queue has now, with its spares. */
static inline uint32_t wc_buffer_count(const wc_buffer_group *group) {
    uint32_t spares = atomic_load(&wc_request_queue_of(group)->spares);
    return wc_label_buffers(group) +
           (spares < WCAST_MAX_SPARE_BUFFERS ? spares : WCAST_MAX_SPARE_BUFFERS);
}

/* A position in a walk through a buffer's requests. */
typedef struct wc_cursor {
    wc_buffer *buffer;
    uint32_t capacity, next;
    wc_row *row;
    uint64_t word; /* as the row had it */
} wc_cursor;

static inline wc_cursor wc_cursor_at(const wc_buffer_group *group, uint32_t buffer, uint32_t row) {
    return (wc_cursor){wc_buffer_of(group, buffer), group->shape.rows, row, NULL, 0};
}

static inline bool wc_cursor_is_sealed(const wc_cursor *cursor) {
    return cursor->next >= cursor->capacity;
}

/* Moves to the next request. If there is none, either the buffer is sealed or the cursor is at its
 * first vacant row. During a reset it may see nonsense, but it stays within the buffer. */
static inline bool wc_cursor_step(wc_cursor *cursor) {
    if (wc_cursor_is_sealed(cursor))
        return false;
    cursor->row = &cursor->buffer->rows[cursor->next];
    cursor->word = atomic_load(&cursor->row->word);
    if (wc_word_state(cursor->word) == WC_VACANT)
        return false;
    cursor->next += wc_word_rows(cursor->word);
    return true;
}

/* Tries to seal the buffer at the cursor's row, which must be vacant. */
bool wc_cursor_seal(wc_cursor *cursor);

/* A client's rows. */
typedef struct wc_reservation {
    uint32_t buffer, first;
    wc_row *row;
} wc_reservation;

/* Puts `word`, a request, into the open buffer. False if no buffer has room for now. */
bool wc_request_reserve(const wc_storage *storage, const wc_buffer_group *group, uint64_t word,
                        wc_reservation *reservation);

/* Makes the reserved rows READY, and wakes the server if it has reason to look. */
void wc_request_commit(const wc_storage *storage, const wc_buffer_group *group,
                       const wc_reservation *reservation, int64_t arrived_ns);

/* Makes the request DONE, whatever its state. */
void wc_request_finish(const wc_buffer_group *group, const wc_reservation *reservation);

/* Whether only live clients keep the buffer out of use: it waits neither for rows nor for a server.
 * Costs system calls, and finishes the requests of dead clients on the way. */
bool wc_buffer_is_held(const wc_storage *storage, const wc_buffer_group *group, uint32_t index);

/* Whether a buffer that is served in place is filling, or can be opened. Costs as much. */
bool wc_request_queue_has_room_in_place(const wc_storage *storage, const wc_buffer_group *group);

/* Adds to a timeout's message the live clients that keep a buffer out of use. */
void wc_request_queue_name_blockers(const wc_storage *storage, const wc_buffer_group *group);

/* Wakes those who wait for room, if the buffer's requests are all DONE. */
void wc_buffer_wake_if_done(const wc_buffer_group *group, wc_buffer *buffer);

#endif
