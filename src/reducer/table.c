/* Making and mapping the contribution table, and the steps that visit all its entries. */
#include "reducer/table.h"

#include <stdlib.h>
#include <string.h>

#define SMALL_TABLE_BYTES ((uint64_t)16 << 20)
#define PURPOSE_TAG (UINT64_C(1) << 32) /* the settings are below it */
enum { FEWEST_DEFAULT_WORKERS = 8, MOST_DEFAULT_WORKERS = 256 };

/* Sets the fields that follow from the settings and the channel's layout. */
static wcast_status lay_out_buffers(wc_contributions *table, const wc_layout *stored) {
    bool is_sum = table->settings.reduction == WCAST_SUM;
    table->buffers = is_sum ? 2 : 1;
    wcast_tensor *tensors = calloc(stored->count + 1, sizeof *tensors);
    if (!tensors)
        return wc_fail_memory();
    for (uint32_t i = 0; i < stored->count; i++) {
        tensors[i] = stored->tensors[i];
        if (is_sum && (tensors[i].dtype == WCAST_FLOAT16 || tensors[i].dtype == WCAST_BFLOAT16))
            tensors[i].dtype = WCAST_FLOAT32;
    }
    wcast_status status =
        wc_layout_create(&table->layout, tensors, stored->count, WCAST_DTYPE_NONE);
    free(tensors);
    return status;
}

static uint64_t buffers_size(const wc_contributions *table) {
    return (uint64_t)table->settings.workers * table->buffers * wc_contributions_stride(table);
}

static uint64_t file_size(const wc_contributions *table) {
    uint64_t workers = table->settings.workers, words = 1 + (2 + 2 * workers) * table->layout.count;
    return sizeof(wc_contributions_header) + workers * sizeof(wc_worker_entry) +
           words * sizeof(uint64_t);
}

wcast_status wc_contributions_purpose(const wc_layout *layout, wc_contributions_settings settings,
                                      wc_purpose *purpose) {
    wc_contributions table = {.settings = settings};
    WC_TRY(lay_out_buffers(&table, layout));
    uint64_t fitting = SMALL_TABLE_BYTES / (table.buffers * table.layout.size_bytes);
    if (settings.workers == 0 && settings.reduction != WCAST_MEAN_STD)
        table.settings.workers = fitting < FEWEST_DEFAULT_WORKERS ? FEWEST_DEFAULT_WORKERS
                                 : fitting > MOST_DEFAULT_WORKERS ? MOST_DEFAULT_WORKERS
                                                                  : (uint16_t)fitting;
    uint32_t bits;
    memcpy(&bits, &table.settings, sizeof bits);
    *purpose = (wc_purpose){PURPOSE_TAG | bits,
                            "its versions are a reducer's folds; attach to it as a worker"};
    uint64_t size_bytes = buffers_size(&table);
    wc_contributions_close(&table);
    if (size_bytes > WC_MAX_BYTES)
        return wc_fail(WCAST_ERR_LIMIT, "the contributions together are past the limit of 64 TiB");
    return WCAST_OK;
}

bool wc_contributions_settings_of(wc_purpose purpose, wc_contributions_settings *settings) {
    uint32_t bits = (uint32_t)purpose.tag;
    memcpy(settings, &bits, sizeof bits);
    return purpose.tag - bits == PURPOSE_TAG;
}

static wcast_status read_settings(wc_contributions *table, wc_arena *arena) {
    *table = (wc_contributions){.arena = arena};
    if (!wc_contributions_settings_of(arena->info.purpose, &table->settings))
        return wc_fail(WCAST_ERR_REFUSED, "the name belongs to a channel, not a reducer");
    if (table->settings.workers > WCAST_MAX_WORKERS || table->settings.reduction > WCAST_MEAN_STD)
        return wc_fail(WCAST_ERR_REFUSED, "its contribution table is damaged");
    return lay_out_buffers(table, &arena->layout);
}

static void locate(wc_contributions *table) {
    table->header = (void *)table->mapping.base;
    table->entries = (void *)(table->header + 1);
    table->arrivals = (void *)(table->entries + table->settings.workers);
    table->epochs = table->arrivals + 1;
    table->written = table->epochs + table->layout.count;
    table->refs = table->written + table->layout.count;
}

static wc_memory_spec spec_of(const wc_contributions *table) {
    return (wc_memory_spec){.segment = &table->arena->channel->segment,
                            .path = wc_arena_path(table->arena, "buffers"),
                            .descriptor = &table->header->buffers,
                            .device = table->arena->device,
                            .size_bytes = buffers_size(table)};
}

wcast_status wc_contributions_create(wc_contributions *table, wc_arena *arena) {
    wc_path path = wc_contributions_path(arena);
    WC_TRY(read_settings(table, arena));
    WC_TRY(wc_file_create(&path, file_size(table), "use fewer workers", &table->mapping));
    locate(table);
    table->was_mapped = true;
    if (table->settings.workers == 0)
        return WCAST_OK;
    wc_memory_spec spec = spec_of(table);
    return wc_memory_create(&table->memory, &spec,
                            arena->info.on_gpu ? "use fewer workers or slots, or host memory"
                                               : "use fewer workers or slots");
}

wcast_status wc_contributions_open(wc_contributions *table, wc_arena *arena) {
    wc_path path = wc_contributions_path(arena);
    WC_TRY(read_settings(table, arena));
    WC_TRY(wc_file_map(&path, true, &table->mapping));
    if (table->mapping.size_bytes != file_size(table))
        return wc_fail(WCAST_ERR_REFUSED, "its contribution table is damaged");
    locate(table);
    return arena->info.on_gpu ? WCAST_OK : wc_contributions_map(table, WCAST_HOST);
}

/* Runs on the cleanup thread. If this handle takes the writer lock after the check here, it too
 * finds that the owner has gone, and stops before it touches the buffers. */
static bool unmap_if_orphaned(void *context) {
    wc_contributions *table = context;
    int64_t none = 0;
    if (wc_arena_is_orphaned(table->arena) && !wc_channel_has_writer_lock(table->arena->channel) &&
        atomic_compare_exchange_strong(&table->holds, &none, INT64_MIN))
        wc_memory_close(&table->memory);
    return table->memory.id != 0;
}

wcast_status wc_contributions_map(wc_contributions *table, wcast_device device) {
    if (table->was_mapped)
        return WCAST_OK;
    WC_TRY(wc_arena_map_near(table->arena, device));
    wc_memory_spec spec = spec_of(table);
    if (!table->memory.id && table->settings.workers > 0)
        WC_TRY(wc_memory_open(&table->memory, &spec, true));
    if (wc_arena_is_imported(table->arena))
        WC_TRY(wc_cleanup_add(&table->cleanup, unmap_if_orphaned, table));
    table->was_mapped = true;
    return WCAST_OK;
}

wcast_status wc_contributions_hold(wc_contributions *table) {
    return atomic_fetch_add(&table->holds, 1) >= 0
               ? WCAST_OK
               : wc_fail(WCAST_ERR_PEER_LOST, "the owner of its device memory is gone");
}

void wc_contributions_release(wc_contributions *table) {
    atomic_fetch_sub(&table->holds, 1);
}

void wc_contributions_close(wc_contributions *table) {
    wc_cleanup_remove(&table->cleanup);
    wc_memory_close(&table->memory);
    wc_file_unmap(&table->mapping);
    wc_layout_free(&table->layout);
    *table = (wc_contributions){0};
}

/* An entry that nobody holds is preferred to a dead worker's, because the GPU may go on writing
 * that worker's buffers after its locks have gone. */
wcast_status wc_contributions_take_entry(const wc_contributions *table, wc_worker_entry **out) {
    enum { UNHELD, EMPTY, ANY };
    const wc_segment *segment = &table->arena->channel->segment;
    for (int wanted = UNHELD; wanted <= ANY; wanted++) {
        for (wc_worker_entry *entry = table->entries;
             entry < table->entries + table->settings.workers; entry++) {
            if ((wanted == UNHELD && atomic_load(&entry->worker) != 0) ||
                (wanted != ANY && atomic_load(&entry->state) & WC_PENDING) ||
                wc_robust_trylock(segment, &entry->worker) == WC_ROBUST_BUSY)
                continue;
            if (wanted == ANY || !(atomic_load(&entry->state) & WC_PENDING)) {
                *out = entry;
                return WCAST_OK;
            }
            /* Another worker has contributed here and gone since the state was read. */
            wc_robust_unlock(segment, &entry->worker);
        }
    }
    return wc_fail(WCAST_ERR_LIMIT,
                   "live workers hold all its %u places; close one, or create it with more workers",
                   table->settings.workers);
}

bool wc_contributions_any_pending(const wc_contributions *table) {
    for (uint32_t i = 0; i < table->settings.workers; i++)
        if (atomic_load(&table->entries[i].state) & WC_PENDING)
            return true;
    return false;
}

/* A worker may be rewriting a record that was current a moment ago. Its references then show either
 * what is pending or what is being contributed, and both are right for a concurrent call. */
void wc_contributions_find_pending(const wc_contributions *table, bool *pending) {
    memset(pending, 0, table->layout.count);
    for (const wc_worker_entry *entry = table->entries;
         entry < table->entries + table->settings.workers; entry++) {
        uint64_t state = atomic_load(&entry->state), mark = wc_state_mark(state);
        if (!(state & WC_PENDING) ||
            (mark != 0 && mark <= wc_channel_version(table->arena->channel)))
            continue;
        const wc_buffer_ref *refs = wc_contributions_refs(table, entry, state);
        for (uint32_t i = 0; i < table->layout.count; i++)
            pending[i] |= wc_ref_is_current(atomic_load(&refs[i]), atomic_load(&table->epochs[i]));
    }
}

static int compare_marked(const void *left, const void *right) {
    const wc_record *a = &((const wc_marked *)left)->record,
                    *b = &((const wc_marked *)right)->record;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

/* Only the holder of the writer lock empties an entry, so one seen pending stays so. */
size_t wc_contributions_mark(const wc_contributions *table, uint64_t version, wc_marked *marked) {
    size_t count = 0;
    for (wc_worker_entry *entry = table->entries; entry < table->entries + table->settings.workers;
         entry++) {
        if (!(atomic_load(&entry->state) & WC_PENDING))
            continue;
        uint64_t state = atomic_fetch_add(&entry->state, version << WC_MARK_SHIFT);
        marked[count++] = (wc_marked){entry, wc_contributions_refs(table, entry, state),
                                      *wc_entry_record(entry, state)};
    }
    qsort(marked, count, sizeof *marked, compare_marked);
    return count;
}

void wc_contributions_settle(const wc_contributions *table, uint64_t version) {
    for (wc_worker_entry *entry = table->entries; entry < table->entries + table->settings.workers;
         entry++) {
        uint64_t state = atomic_load(&entry->state);
        uint64_t pending = wc_state_is_pending(state, version) ? WC_PENDING : 0;
        if (wc_state_mark(state)) /* no worker writes a marked state, so a plain store is safe */
            atomic_store(&entry->state, (state & WC_SECOND_RECORD) | pending);
    }
}
