/* What a reducer attaches to its channel's arena: a place for each worker, with buffers that lie
 * where the slots do, and two sheets that say what those hold.
 *
 * One word, a place's state, says which sheet counts, whether it is pending, and which fold has
 * marked it. All accesses to it are sequentially consistent, and carry the sheets and buffers.
 *
 *     worker                                      whoever folds, holding the turn
 *       a. read the state; wait while marked        1. mark each pending place with the version
 *       b. fill buffers and the sheet that do          that it is about to make
 *          not count                                2. fold them into a slot
 *       c. swap the state for one in which they     3. move the head
 *          do; if a fold has emptied the place      4. settle: empty the places whose mark the head
 *          since a, start over                         has reached, and unmark the others
 *
 * So c is a contribution's one commit point and 3 a fold's. Whoever takes the turn settles first,
 * which finishes the work of a fold that was killed after 3, and undoes one killed before. */
#ifndef WC_REDUCER_BOARD_H
#define WC_REDUCER_BOARD_H

#include "channel/protocol/arena.h"

#include <weightcast/reducer.h>

/* A state is these two bits, and above them the mark or 0. */
enum { WC_PENDING = 1, WC_SECOND_SHEET = 2, WC_MARK_SHIFT = 2 };

static inline uint64_t wc_state_mark(uint64_t state) {
    return state >> WC_MARK_SHIFT;
}

/* The state after step c. */
static inline uint64_t wc_state_next(uint64_t state) {
    return (state ^ WC_SECOND_SHEET) | WC_PENDING;
}

typedef struct wc_sheet {
    uint64_t rank, arrival;
    double weight;
} wc_sheet;

typedef struct wc_worker_place {
    _Alignas(64) _Atomic uint64_t worker; /* a baton */
    _Atomic uint64_t state;
    wc_sheet sheets[2];
} wc_worker_place;
static_assert(sizeof(wc_worker_place) == 64, "shared layout");

/* A sheet also has a line for each tensor: 0, or the buffer that holds it and the tensor's epoch at
 * the time. Raising an epoch drops that tensor from every place at once. */
typedef _Atomic uint64_t wc_line;

static inline uint64_t wc_line_of(uint64_t epoch, uint32_t buffer) {
    return (epoch + 1) << 1 | buffer;
}

static inline bool wc_line_counts(uint64_t line, uint64_t epoch) {
    return line >> 1 == epoch + 1;
}

/* They travel in the tag of the arena's purpose. */
typedef struct wc_board_settings {
    uint16_t places;
    uint8_t reduction, finite_only;
} wc_board_settings;
static_assert(sizeof(wc_board_settings) == sizeof(uint32_t), "shared layout");

/* One process's view. Must not move while open. A zeroed one is closed. */
typedef struct wc_board {
    wc_board_settings settings;
    wc_layout layout; /* of a buffer: in a sum, 16-bit floats are kept as float32 */
    uint32_t buffers; /* in each place: a sum adds into a second, so a death leaves the first */
    wc_arena *arena;
    wc_memory memory; /* the buffers */
    wc_mapping mapping;

    /* The cleanup thread unmaps imported buffers once their owner has gone, unless they are held or
     * this handle has the turn. */
    wc_cleanup cleanup;
    pthread_mutex_t mutex; /* guards `holds`, and the mapping and unmapping */
    size_t holds;

    /* In the mapping, in this order. */
    wc_offer *offer; /* of the buffers */
    wc_worker_place *places;
    _Atomic uint64_t *arrivals, *epochs;
    wc_line *lines;
} wc_board;

/* Gives the purpose of a reducer's arena. With no places in the settings, it chooses their number.
 */
wcast_status wc_board_plan(const wc_layout *layout, wc_board_settings settings,
                           wc_purpose *purpose);

/* The reverse. False if the purpose is not a reducer's. */
bool wc_board_settings_of(wc_purpose purpose, wc_board_settings *settings);

/* For the owner of a new arena with that purpose. The arena must outlive the board. */
wcast_status wc_board_create(wc_board *board, wc_arena *arena);

/* Fails unless the arena is a sound reducer's. The buffers are not yet mapped. */
wcast_status wc_board_open(wc_board *board, wc_arena *arena);

/* Maps the slots and the buffers, unless they are: for `device` if it can be done. */
wcast_status wc_board_map(wc_board *board, wcast_device device);

/* Keeps the buffers mapped until the release, which any thread may make. Fails if they have been
 * unmapped because their owner has gone. */
wcast_status wc_board_hold(wc_board *board);
void wc_board_release(wc_board *board);

void wc_board_close(wc_board *board);

/* The sheet that counts in that state, and its lines. */
static inline wc_sheet *wc_board_sheet(wc_worker_place *place, uint64_t state) {
    return &place->sheets[!!(state & WC_SECOND_SHEET)];
}

static inline wc_line *wc_board_lines(const wc_board *board, const wc_worker_place *place,
                                      uint64_t state) {
    size_t sheet = 2 * (size_t)(place - board->places) + !!(state & WC_SECOND_SHEET);
    return board->lines + sheet * board->layout.count;
}

/* Large buffers start at different places within a page. A fold reads them side by side, and would
 * otherwise wait for all their next pages at once. */
static inline uint64_t wc_board_stride(const wc_board *board) {
    uint64_t size_bytes = board->layout.size_bytes;
    return size_bytes < 1 << 20 ? size_bytes : wc_round_up(size_bytes, 4096) + 512;
}

/* Where in the board's memory the buffer is that a line names. */
static inline uint64_t wc_board_offset(const wc_board *board, const wc_worker_place *place,
                                       uint64_t line) {
    uint64_t buffer = (uint64_t)(place - board->places) * board->buffers + line % board->buffers;
    return buffer * wc_board_stride(board);
}

/* Takes a place for this handle: an empty one, or else that of a worker that has gone. */
wcast_status wc_board_take_place(const wc_board *board, wc_worker_place **place);

bool wc_board_any_pending(const wc_board *board);

/* Sets a flag for each tensor. It needs no turn. */
void wc_board_find_pending(const wc_board *board, bool *pending);

/* A place that a fold has marked. */
typedef struct wc_marked {
    const wc_worker_place *place;
    const wc_line *lines;
    wc_sheet sheet;
} wc_marked;

/* Step 1. Lists the places in the order of summing, and returns their number. */
size_t wc_board_mark(const wc_board *board, uint64_t version, wc_marked *marked);

/* Step 4, as if the head were at `version`. */
void wc_board_settle(const wc_board *board, uint64_t version);

#endif
