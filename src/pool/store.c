/* Making, validating and mapping a store's part. Its creator derives the shelves from the catalogue
 * just as everyone else does. */
#include "pool/store.h"

#include <stdlib.h>
#include <string.h>

#define PART 1

/* The shelves' tables follow, one after another. */
typedef struct catalogue {
    uint64_t count;
    wc_shelf_shape shapes[];
} catalogue;

/* Where the control blocks and the sets begin in the part, and where it ends. */
typedef struct extents {
    uint64_t controls, sets, end;
} extents;

static uint64_t control_room(const wc_store *store, const wc_shelf *shelf) {
    return wc_round_up(store->kind->control_size(shelf), 64);
}

static wcast_status measure(const wc_store *store, const wc_shelf *shelves, uint32_t count,
                            extents *part) {
    uint64_t catalogue_bytes = sizeof(catalogue), control_bytes = 0, set_bytes = 0;
    for (const wc_shelf *shelf = shelves; shelf < shelves + count; shelf++) {
        catalogue_bytes += sizeof shelf->shape + shelf->layout.table_size_bytes;
        control_bytes += control_room(store, shelf);
        set_bytes += shelf->shape.sets * shelf->layout.size_bytes;
        if (set_bytes > WC_MAX_BYTES)
            return wc_fail(WCAST_ERR_LIMIT, "the buffers together are past the limit of 64 TiB");
    }
    part->controls = wc_round_up(catalogue_bytes, 64);
    part->sets = wc_round_up(part->controls + control_bytes, WC_LARGEST_PAGE_BYTES);
    part->end = wc_round_up(part->sets + set_bytes, WC_LARGEST_PAGE_BYTES);
    return WCAST_OK;
}

static wcast_status make_part(wc_store *store, const wc_shelf *shelves, uint32_t count) {
    extents part;
    WC_TRY(measure(store, shelves, count, &part));
    wc_path path = wc_path_part(&store->segment.path, PART);
    WC_TRY(wc_part_create(&path, part.end, "use fewer or smaller buffers", &store->mapping));
    catalogue *list = (void *)store->mapping.base;
    char *table = (char *)(list->shapes + count);
    list->count = count;
    for (uint32_t i = 0; i < count; i++) {
        const wc_layout *layout = &shelves[i].layout;
        list->shapes[i] = shelves[i].shape;
        list->shapes[i].table_size_bytes = layout->table_size_bytes;
        table = mempcpy(table, layout->table, layout->table_size_bytes);
    }
    return WCAST_OK;
}

static wcast_status map_part(wc_store *store) {
    wc_path path = wc_path_part(&store->segment.path, PART);
    return wc_file_map(&path, true, &store->mapping);
}

static wcast_status fail_damaged(const wc_store *store) {
    return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated",
                   wc_path_part(&store->segment.path, PART).text);
}

static wcast_status read_catalogue(wc_store *store) {
    const catalogue *list = (const void *)store->mapping.base;
    uint64_t count = list->count, size_bytes = store->mapping.size_bytes;
    uint64_t at = sizeof *list + count * sizeof *list->shapes;
    if (count == 0 || count > WC_MAX_SHELVES || at > size_bytes)
        return fail_damaged(store);
    store->shelves = calloc(count, sizeof *store->shelves);
    if (!store->shelves)
        return wc_fail_memory();
    while (store->shelf_count < count) {
        wc_shelf *shelf = &store->shelves[store->shelf_count];
        wc_shelf_shape *shape = &shelf->shape;
        *shape = list->shapes[store->shelf_count++];
        shape->name[sizeof shape->name - 1] = '\0';
        if (shape->table_size_bytes > size_bytes - at)
            return fail_damaged(store);
        WC_TRY(wc_layout_decode(&shelf->layout, store->mapping.base + at, shape->table_size_bytes));
        if (shape->sets == 0 || store->kind->control_size(shelf) == 0)
            return fail_damaged(store);
        at += shape->table_size_bytes;
    }
    return WCAST_OK;
}

static wcast_status locate_shelves(wc_store *store) {
    extents part;
    WC_TRY(read_catalogue(store));
    if (measure(store, store->shelves, store->shelf_count, &part) != WCAST_OK ||
        part.end > store->mapping.size_bytes)
        return fail_damaged(store);
    store->memory = wc_memory_on_host(store->mapping.base + part.sets, part.end - part.sets, true);
    uint64_t control = part.controls, offset = 0;
    for (wc_shelf *shelf = store->shelves; shelf < store->shelves + store->shelf_count; shelf++) {
        shelf->control = store->mapping.base + control;
        shelf->offset = offset;
        control += control_room(store, shelf);
        offset += shelf->shape.sets * shelf->layout.size_bytes;
    }
    return WCAST_OK;
}

static wcast_status match_shelves(const wc_store *store, const wc_shelf *shelves, uint32_t count) {
    if (count != store->shelf_count)
        return wc_fail(WCAST_ERR_MISMATCH, "it has %u %ss", store->shelf_count,
                       store->kind->shelf_noun);
    for (const wc_shelf *was = store->shelves, *now = shelves; now < shelves + count;
         was++, now++) {
        if (strcmp(was->shape.name, now->shape.name) != 0)
            return wc_fail(WCAST_ERR_MISMATCH, "it has %s \"%s\" in place of \"%s\"",
                           store->kind->shelf_noun, was->shape.name, now->shape.name);
        WC_TRY(wc_layout_match(&was->layout, &now->layout));
        if (was->shape.sets != now->shape.sets || was->shape.rows != now->shape.rows)
            return wc_fail(WCAST_ERR_MISMATCH, "the number or size of its buffers differs");
        if (!wc_layout_identical(&was->layout, &now->layout))
            return wc_fail(WCAST_ERR_MISMATCH, "the order or use of its tensors differs");
    }
    return WCAST_OK;
}

static wc_store *open_stores; /* under the process lock */

static void unlist(const wc_store *store) {
    wc_process_lock();
    wc_store **link = &open_stores;
    while (*link && *link != store)
        link = &(*link)->next;
    if (*link)
        *link = store->next;
    wc_process_unlock();
}

/* Ends this process's claim on the life of one open store, and gives its path. */
static bool abandon_one(wc_path *path) {
    wc_process_lock();
    while (open_stores && !open_stores->segment.locks.open) /* inherited through fork */
        open_stores = open_stores->next;
    const wc_store *store = open_stores;
    if (store) {
        open_stores = store->next;
        *path = store->segment.path;
        wc_lock(&store->segment.locks, WC_BYTE_LIFETIME, WC_UNHELD);
    }
    wc_process_unlock();
    return store != NULL;
}

/* A data loader's thread often still holds a set when its process exits. The last one out removes
 * the files all the same, and leaves the memory mapped for that thread. */
__attribute__((destructor)) static void remove_files_at_exit(void) {
    for (wc_path path; abandon_one(&path);)
        wc_segment_collect(&path);
}

static wcast_status join(wc_store *store, const wc_store_kind *kind, const char *name, bool create,
                         wc_wait *wait) {
    *store = (wc_store){.kind = kind, .mutex = PTHREAD_MUTEX_INITIALIZER};
    wc_path path;
    WC_TRY(wc_path_of(name, &path));
    wc_segment *segment = &store->segment;
    WC_TRY(create ? wc_segment_create(segment, &path, &kind->segment, WC_DUTY_STORE_OWNER, wait)
                  : wc_segment_open(segment, &path, &kind->segment, WC_DUTY_STORE_USER, wait));
    store->body = segment->body;
    wc_process_lock();
    store->next = open_stores;
    open_stores = store;
    wc_process_unlock();
    return WCAST_OK;
}

wcast_status wc_store_create(wc_store *store, const wc_store_kind *kind, const char *name,
                             const wc_shelf *shelves, uint32_t count, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    WC_TRY(join(store, kind, name, true, &wait));
    WC_TRY(atomic_load(&store->body->id) ? map_part(store) : make_part(store, shelves, count));
    WC_TRY(locate_shelves(store));
    if (match_shelves(store, shelves, count) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "it is still open elsewhere, and %s; close it there or choose another name",
                   wcast_last_error());
}

wcast_status wc_store_announce(wc_store *store) {
    uint64_t id = atomic_load(&store->body->id);
    if (id == 0)
        WC_TRY(wc_random_id(&id));
    atomic_store(&store->body->id, id);
    wc_bell_ring(&store->body->bell);
    return WCAST_OK;
}

wcast_status wc_store_open(wc_store *store, const wc_store_kind *kind, const char *name,
                           int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    WC_TRY(join(store, kind, name, false, &wait));
    while (atomic_load(&store->body->id) == 0)
        WC_TRY(wc_wait_on(&wait, &store->body->bell, "it to be created"));
    WC_TRY(map_part(store));
    return locate_shelves(store);
}

void wc_store_close(wc_store *store) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    for (uint32_t i = 0; i < store->shelf_count; i++) {
        wc_shelf *shelf = &store->shelves[i];
        wc_copier_close(&shelf->copiers[WC_INTO_SLOT]);
        wc_copier_close(&shelf->copiers[WC_OUT_OF_SLOT]);
        wc_layout_free(&shelf->cut);
        wc_layout_free(&shelf->layout);
    }
    free(store->shelves);
    wc_memory_close(&store->memory);
    wc_file_unmap(&store->mapping);
    unlist(store);
    wc_segment_close(&store->segment);
    wc_failure_take(&earlier);
}
