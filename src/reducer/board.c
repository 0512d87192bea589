/* The board's size and shape, and the steps of board.h that concern every place. */
#include "reducer/board.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_BOARD_BYTES ((uint64_t)16 << 20)
#define PURPOSE_TAG (UINT64_C(1) << 32) /* the settings are below it */
enum { FEWEST_DEFAULT_PLACES = 8, MOST_DEFAULT_PLACES = 256 };

/* Sets the fields that follow from the settings and the channel's layout. */
static wcast_status shape(wc_board *board, const wc_layout *stored) {
    bool is_sum = board->settings.reduction == WCAST_SUM;
    board->buffers = is_sum ? 2 : 1;
    wcast_tensor *tensors = calloc(stored->count + 1, sizeof *tensors);
    if (!tensors)
        return wc_fail_memory();
    for (uint32_t i = 0; i < stored->count; i++) {
        tensors[i] = stored->tensors[i];
        if (is_sum && (tensors[i].dtype == WCAST_FLOAT16 || tensors[i].dtype == WCAST_BFLOAT16))
            tensors[i].dtype = WCAST_FLOAT32;
    }
    wcast_status status =
        wc_layout_create(&board->layout, tensors, stored->count, WCAST_DTYPE_NONE);
    free(tensors);
    return status;
}

static uint64_t buffers_size(const wc_board *board) {
    return (uint64_t)board->settings.places * board->buffers * wc_board_stride(board);
}

static uint64_t places_offset(void) {
    return wc_round_up(sizeof(wc_offer), _Alignof(wc_worker_place));
}

static uint64_t file_size(const wc_board *board) {
    uint64_t places = board->settings.places, words = 1 + (1 + 2 * places) * board->layout.count;
    return places_offset() + places * sizeof(wc_worker_place) + words * sizeof(uint64_t);
}

wcast_status wc_board_plan(const wc_layout *layout, wc_board_settings settings,
                           wc_purpose *purpose) {
    wc_board board = {.settings = settings};
    WC_TRY(shape(&board, layout));
    uint64_t fitting = SMALL_BOARD_BYTES / (board.buffers * board.layout.size_bytes);
    if (settings.places == 0)
        board.settings.places = fitting < FEWEST_DEFAULT_PLACES ? FEWEST_DEFAULT_PLACES
                                : fitting > MOST_DEFAULT_PLACES ? MOST_DEFAULT_PLACES
                                                                : (uint16_t)fitting;
    uint32_t bits;
    memcpy(&bits, &board.settings, sizeof bits);
    *purpose = (wc_purpose){PURPOSE_TAG | bits,
                            "its versions are a reducer's folds; attach to it as a worker"};
    uint64_t size_bytes = buffers_size(&board);
    wc_board_close(&board);
    if (size_bytes > WC_MAX_BYTES)
        return wc_fail(WCAST_ERR_LIMIT, "the contributions together are past the limit of 64 TiB");
    return WCAST_OK;
}

bool wc_board_settings_of(wc_purpose purpose, wc_board_settings *settings) {
    uint32_t bits = (uint32_t)purpose.tag;
    memcpy(settings, &bits, sizeof bits);
    return purpose.tag - bits == PURPOSE_TAG;
}

static wcast_status read_settings(wc_board *board, wc_arena *arena) {
    *board = (wc_board){.arena = arena, .mutex = PTHREAD_MUTEX_INITIALIZER};
    if (!wc_board_settings_of(arena->shape.purpose, &board->settings))
        return wc_fail(WCAST_ERR_REFUSED, "the name belongs to a channel, not a reducer");
    if (board->settings.places > WCAST_MAX_WORKERS || board->settings.reduction > WCAST_SUM)
        return wc_fail(WCAST_ERR_REFUSED, "its places are damaged");
    return shape(board, &arena->layout);
}

static void locate(wc_board *board) {
    board->offer = (void *)board->mapping.base;
    board->places = (void *)(board->mapping.base + places_offset());
    board->arrivals = (void *)(board->places + board->settings.places);
    board->epochs = board->arrivals + 1;
    board->lines = board->epochs + board->layout.count;
}

static wc_memory_site site_of(const wc_board *board) {
    return (wc_memory_site){.segment = &board->arena->channel->segment,
                            .path = wc_arena_path(board->arena, "buffers"),
                            .offer = board->offer,
                            .device = board->arena->device,
                            .size_bytes = buffers_size(board)};
}

wcast_status wc_board_create(wc_board *board, wc_arena *arena) {
    wc_path path = wc_arena_path(arena, "board");
    WC_TRY(read_settings(board, arena));
    WC_TRY(wc_part_create(&path, file_size(board), "use fewer workers", &board->mapping));
    locate(board);
    wc_memory_site site = site_of(board);
    return wc_memory_create(&board->memory, &site,
                            arena->shape.on_gpu ? "use fewer workers or slots, or host memory"
                                                : "use fewer workers or slots");
}

wcast_status wc_board_open(wc_board *board, wc_arena *arena) {
    wc_path path = wc_arena_path(arena, "board");
    WC_TRY(read_settings(board, arena));
    WC_TRY(wc_file_map(&path, true, &board->mapping));
    if (board->mapping.size_bytes != file_size(board))
        return wc_fail(WCAST_ERR_REFUSED, "its places are damaged");
    locate(board);
    return arena->shape.on_gpu ? WCAST_OK : wc_board_map(board, WCAST_HOST);
}

/* Runs on the cleanup thread. Whoever takes the turn later finds the owner gone too, and stops. */
static bool unmap_if_orphaned(void *context) {
    wc_board *board = context;
    pthread_mutex_lock(&board->mutex);
    if (board->memory.id && board->holds == 0 && wc_arena_is_orphaned(board->arena) &&
        !wc_channel_has_turn(board->arena->channel))
        wc_memory_close(&board->memory);
    pthread_mutex_unlock(&board->mutex);
    return true;
}

static wcast_status map_buffers(wc_board *board) {
    if (board->memory.id)
        return WCAST_OK;
    wc_memory_site site = site_of(board);
    return wc_memory_open(&board->memory, &site, true);
}

wcast_status wc_board_map(wc_board *board, wcast_device device) {
    WC_TRY(wc_arena_map_near(board->arena, device));
    if (wc_arena_is_imported(board->arena))
        WC_TRY(wc_cleanup_add(&board->cleanup, unmap_if_orphaned, board));
    pthread_mutex_lock(&board->mutex);
    wcast_status status = map_buffers(board);
    pthread_mutex_unlock(&board->mutex);
    return status;
}

wcast_status wc_board_hold(wc_board *board) {
    pthread_mutex_lock(&board->mutex);
    wcast_status status = map_buffers(board);
    board->holds += status == WCAST_OK;
    pthread_mutex_unlock(&board->mutex);
    return status;
}

void wc_board_release(wc_board *board) {
    pthread_mutex_lock(&board->mutex);
    board->holds--;
    pthread_mutex_unlock(&board->mutex);
}

void wc_board_close(wc_board *board) {
    wc_cleanup_remove(&board->cleanup);
    wc_memory_close(&board->memory);
    wc_file_unmap(&board->mapping);
    wc_layout_free(&board->layout);
    *board = (wc_board){0};
}

/* Places that nobody holds come before those of the dead, whose GPU work may outlive their locks.
 */
wcast_status wc_board_take_place(const wc_board *board, wc_worker_place **out) {
    enum { UNHELD, EMPTY, ANY };
    const wc_segment *segment = &board->arena->channel->segment;
    for (int wanted = UNHELD; wanted <= ANY; wanted++) {
        for (wc_worker_place *place = board->places; place < board->places + board->settings.places;
             place++) {
            if ((wanted == UNHELD && atomic_load(&place->worker) != 0) ||
                (wanted != ANY && atomic_load(&place->state) & WC_PENDING) ||
                wc_baton_take(segment, &place->worker) == WC_BATON_BUSY)
                continue;
            if (wanted == ANY || !(atomic_load(&place->state) & WC_PENDING)) {
                *out = place;
                return WCAST_OK;
            }
            wc_baton_drop(segment, &place->worker); /* another came, contributed and went */
        }
    }
    return wc_fail(WCAST_ERR_LIMIT,
                   "live workers hold all its %u places; close one, or create it with more workers",
                   board->settings.places);
}

bool wc_board_any_pending(const wc_board *board) {
    for (uint32_t i = 0; i < board->settings.places; i++)
        if (atomic_load(&board->places[i].state) & WC_PENDING)
            return true;
    return false;
}

/* A worker may be rewriting a sheet that has just stopped counting. Its lines then show what is
 * pending or is being contributed, and a call at the same time may see either. */
void wc_board_find_pending(const wc_board *board, bool *pending) {
    memset(pending, 0, board->layout.count);
    for (const wc_worker_place *place = board->places;
         place < board->places + board->settings.places; place++) {
        uint64_t state = atomic_load(&place->state), mark = wc_state_mark(state);
        if (!(state & WC_PENDING) ||
            (mark != 0 && mark <= wc_channel_version(board->arena->channel)))
            continue;
        const wc_line *lines = wc_board_lines(board, place, state);
        for (uint32_t i = 0; i < board->layout.count; i++)
            pending[i] |= wc_line_counts(atomic_load(&lines[i]), atomic_load(&board->epochs[i]));
    }
}

static int compare_marked(const void *left, const void *right) {
    const wc_sheet *a = &((const wc_marked *)left)->sheet, *b = &((const wc_marked *)right)->sheet;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

/* Only the holder of the turn empties a place, so one seen pending stays so. */
size_t wc_board_mark(const wc_board *board, uint64_t version, wc_marked *marked) {
    size_t count = 0;
    for (wc_worker_place *place = board->places; place < board->places + board->settings.places;
         place++) {
        if (!(atomic_load(&place->state) & WC_PENDING))
            continue;
        uint64_t state = atomic_fetch_add(&place->state, version << WC_MARK_SHIFT);
        marked[count++] =
            (wc_marked){place, wc_board_lines(board, place, state), *wc_board_sheet(place, state)};
    }
    qsort(marked, count, sizeof *marked, compare_marked);
    return count;
}

void wc_board_settle(const wc_board *board, uint64_t version) {
    for (wc_worker_place *place = board->places; place < board->places + board->settings.places;
         place++) {
        uint64_t state = atomic_load(&place->state), mark = wc_state_mark(state);
        if (mark != 0) /* so its worker leaves the state alone */
            atomic_store(&place->state,
                         (state & WC_SECOND_SHEET) | (mark > version ? WC_PENDING : 0));
    }
}
