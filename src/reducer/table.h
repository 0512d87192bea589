/* The contribution table, which holds what a reducer's workers have contributed and no fold has yet
 * taken. It lies in two side files of the channel's arena, and its buffers are where the slots are.
 *
 * Each worker has an entry with buffers, and two records of what those hold. One record is current,
 * and the worker fills the other. One word, the entry's state, says which is current, whether it is
 * pending, and which fold has marked it. All accesses to the state are sequentially consistent, and
 * so make the records and buffers visible too.
 *
 * A worker contributes in three steps:
 *
 *     a. It reads the state, and waits while that has a mark.
 *     b. It fills the other record, and buffers that the current one does not refer to.
 *     c. It swaps the state for one in which the other record is current and pending. If a fold
 *        has emptied the entry since step a, it starts again.
 *
 * The process that folds holds the writer lock, and takes four steps:
 *
 *     1. It marks each pending entry with the version that it is about to make.
 *     2. It folds those entries into a slot.
 *     3. It moves the head.
 *     4. It settles: an entry whose mark the head has reached is emptied, and any other unmarked.
 *
 * So a contribution commits at step c, and a fold at step 3. Whoever takes the writer lock settles
 * first. That completes a fold that was killed after step 3, and undoes one killed before it. */
#ifndef WC_REDUCER_TABLE_H
#define WC_REDUCER_TABLE_H

#include "channel/protocol/arena.h"

#include <weightcast/reducer.h>

/* A state is these two bits, and above them the mark or 0. */
enum { WC_PENDING = 1, WC_SECOND_RECORD = 2, WC_MARK_SHIFT = 2 };

static inline uint64_t wc_state_mark(uint64_t state) {
    return state >> WC_MARK_SHIFT;
}

/* Whether the contribution is yet to be folded, when the head is at `version`. A fold that was
 * killed after it moved the head leaves its marks on contributions that are not. */
static inline bool wc_state_is_pending(uint64_t state, uint64_t version) {
    return wc_state_mark(state) ? wc_state_mark(state) > version : state & WC_PENDING;
}

static inline wc_path wc_contributions_path(const wc_arena *arena) {
    return wc_arena_path(arena, "contributions");
}

/* The state after step c. */
static inline uint64_t wc_state_next(uint64_t state) {
    return (state ^ WC_SECOND_RECORD) | WC_PENDING;
}

typedef struct wc_record {
    uint64_t rank, arrival;
    double weight;
} wc_record;

typedef struct wc_worker_entry {
    _Alignas(64) _Atomic uint64_t worker; /* a robust lock */
    _Atomic uint64_t state;
    wc_record records[2];
} wc_worker_entry;
static_assert(sizeof(wc_worker_entry) == 64, "shared layout");

/* A record also has a reference for each tensor: 0 if it lacks the tensor, and else the buffer that
 * holds it and the tensor's epoch when it was written. Only a reference of the tensor's present
 * epoch is valid, so raising the epoch drops that tensor from every entry at once. */
typedef _Atomic uint64_t wc_buffer_ref;

static inline uint64_t wc_ref_of(uint64_t epoch, uint32_t buffer) {
    return (epoch + 1) << 1 | buffer;
}

static inline bool wc_ref_is_current(uint64_t ref, uint64_t epoch) {
    return ref >> 1 == epoch + 1;
}

/* These are stored in the tag of the arena's purpose, where a successor can read them. */
typedef struct wc_contributions_settings {
    uint16_t workers; /* 0 for WCAST_MEAN_STD, which leaves nothing pending and has no buffers */
    uint8_t reduction, finite_only;
} wc_contributions_settings;
static_assert(sizeof(wc_contributions_settings) == sizeof(uint32_t), "shared layout");

/* The start of the table's file. */
typedef struct wc_contributions_header {
    _Alignas(64) wc_export_descriptor buffers;
    _Atomic uint64_t finished; /* whether the last owner has closed normally */
} wc_contributions_header;
static_assert(sizeof(wc_contributions_header) == 128, "shared layout");

/* One process's view. Must not move while open. A zeroed one is closed. */
typedef struct wc_contributions {
    wc_contributions_settings settings;
    wc_layout layout; /* of a buffer: in a sum, 16-bit floats are kept as float32 */
    uint32_t buffers; /* for each entry; a sum has two, so that a killed addition loses nothing */
    wc_arena *arena;
    wc_memory memory; /* the buffers */
    bool was_mapped;  /* they are mapped only once, since an owner that has gone never returns */
    wc_mapping mapping;

    /* Once the owner of imported buffers has gone, the cleanup thread unmaps them, though not while
     * they are held or this handle has the writer lock. So take either before using them. */
    wc_cleanup cleanup;
    _Atomic int64_t holds; /* negative once the cleanup thread has taken the buffers */

    /* In the mapping, in this order. */
    wc_contributions_header *header;
    wc_worker_entry *entries;
    _Atomic uint64_t *arrivals, *epochs;
    _Atomic uint64_t *written; /* see wc_contributions_note_written */
    wc_buffer_ref *refs;
} wc_contributions;

/* Makes the purpose that marks an arena as a reducer's. If the settings have 0 workers, it chooses
 * their number. */
wcast_status wc_contributions_purpose(const wc_layout *layout, wc_contributions_settings settings,
                                      wc_purpose *purpose);

/* Reads the settings back from a purpose. False if the purpose is not a reducer's. */
bool wc_contributions_settings_of(wc_purpose purpose, wc_contributions_settings *settings);

/* For the owner of a new arena with that purpose. The arena must outlive the table. */
wcast_status wc_contributions_create(wc_contributions *table, wc_arena *arena);

/* Fails unless the arena is a sound reducer's. The buffers are not yet mapped. */
wcast_status wc_contributions_open(wc_contributions *table, wc_arena *arena);

/* Maps the slots and the buffers at its first call, for `device` if that can reach them. */
wcast_status wc_contributions_map(wc_contributions *table, wcast_device device);

/* Keeps the buffers mapped until the release, which any thread may make. Fails, and then needs no
 * release, if they have been unmapped because their owner has gone. */
wcast_status wc_contributions_hold(wc_contributions *table);
void wc_contributions_release(wc_contributions *table);

void wc_contributions_close(wc_contributions *table);

/* The record that is current in that state, and its references. */
static inline wc_record *wc_entry_record(wc_worker_entry *entry, uint64_t state) {
    return &entry->records[!!(state & WC_SECOND_RECORD)];
}

static inline wc_buffer_ref *wc_contributions_refs(const wc_contributions *table,
                                                   const wc_worker_entry *entry, uint64_t state) {
    size_t record = 2 * (size_t)(entry - table->entries) + !!(state & WC_SECOND_RECORD);
    return table->refs + record * table->layout.count;
}

/* Large buffers start at different offsets within a page. A fold reads them side by side, and would
 * otherwise wait for all their next pages at once. */
static inline uint64_t wc_contributions_stride(const wc_contributions *table) {
    uint64_t size_bytes = table->layout.size_bytes;
    return size_bytes < 1 << 20 ? size_bytes : wc_round_up(size_bytes, 4096) + 512;
}

/* The offset in the table's memory of the buffer that a reference names. */
static inline uint64_t wc_contributions_offset(const wc_contributions *table,
                                               const wc_worker_entry *entry, uint64_t ref) {
    uint64_t buffer = (uint64_t)(entry - table->entries) * table->buffers + ref % table->buffers;
    return buffer * wc_contributions_stride(table);
}

/* A version has zeros for the tensors that nobody contributed. So that a fold need not write all of
 * those again, the table has for each tensor the last version that may hold anything else. That is
 * noted before the tensor is written, so it also covers a version that never commits. The writer
 * lock orders all accesses. */
static inline void wc_contributions_note_written(const wc_contributions *table, uint32_t index,
                                                 uint64_t version) {
    atomic_store_explicit(&table->written[index], version, memory_order_relaxed);
}

/* Whether the tensor is sure to be zeros in that version. Version 0 stands for unknown contents. */
static inline bool wc_contributions_is_zero_in(const wc_contributions *table, uint32_t index,
                                               uint64_t version) {
    return atomic_load_explicit(&table->written[index], memory_order_relaxed) < version;
}

/* Takes an entry for this handle: an empty one, or else that of a worker that has gone. */
wcast_status wc_contributions_take_entry(const wc_contributions *table, wc_worker_entry **entry);

bool wc_contributions_any_pending(const wc_contributions *table);

/* Says for each tensor whether any entry has some of it pending. It needs no lock. */
void wc_contributions_find_pending(const wc_contributions *table, bool *pending);

/* An entry that a fold has marked. */
typedef struct wc_marked {
    const wc_worker_entry *entry;
    const wc_buffer_ref *refs;
    wc_record record;
} wc_marked;

/* Step 1. Lists the entries in the order of summing, and returns their number. */
size_t wc_contributions_mark(const wc_contributions *table, uint64_t version, wc_marked *marked);

/* Step 4, as if the head were at `version`. */
void wc_contributions_settle(const wc_contributions *table, uint64_t version);

#endif
