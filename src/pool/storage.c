/* Making, validating and mapping the data file of a pool or batcher. The creator writes the
 * catalogue and then reads it back like any other process, so the groups are found in one way. */
#include "pool/storage.h"

#include <stdlib.h>
#include <string.h>

#define DATA_FILE 1

/* The start of the data file. The groups' tensor tables follow it, one after another. */
typedef struct catalogue {
    uint64_t count;
    wc_buffer_group_shape shapes[];
} catalogue;

/* Where the control blocks and the sets begin in the data file, and where it ends. */
typedef struct extents {
    uint64_t controls, sets, end;
} extents;

static uint64_t control_room(const wc_storage *storage, const wc_buffer_group *group) {
    return wc_round_up(storage->kind->control_size(group), 64);
}

static wcast_status measure(const wc_storage *storage, const wc_buffer_group *groups,
                            uint32_t count, extents *file) {
    uint64_t catalogue_bytes = sizeof(catalogue), control_bytes = 0, set_bytes = 0;
    for (const wc_buffer_group *group = groups; group < groups + count; group++) {
        catalogue_bytes += sizeof group->shape + group->layout.table_size_bytes;
        control_bytes += control_room(storage, group);
        set_bytes += group->shape.sets * group->layout.size_bytes;
        if (set_bytes > WC_MAX_BYTES)
            return wc_fail(WCAST_ERR_LIMIT, "the buffers together are past the limit of 64 TiB");
    }
    file->controls = wc_round_up(catalogue_bytes, 64);
    file->sets = wc_round_up(file->controls + control_bytes, WC_LARGEST_PAGE_BYTES);
    file->end = wc_round_up(file->sets + set_bytes, WC_LARGEST_PAGE_BYTES);
    return WCAST_OK;
}

static wcast_status make_part(wc_storage *storage, const wc_buffer_group *groups, uint32_t count) {
    extents file;
    WC_TRY(measure(storage, groups, count, &file));
    wc_path path = wc_path_data_file(&storage->segment.path, DATA_FILE);
    WC_TRY(wc_file_create(&path, file.end, "use fewer or smaller buffers", &storage->mapping));
    catalogue *list = (void *)storage->mapping.base;
    char *table = (char *)(list->shapes + count);
    list->count = count;
    for (uint32_t i = 0; i < count; i++) {
        const wc_layout *layout = &groups[i].layout;
        list->shapes[i] = groups[i].shape;
        list->shapes[i].table_size_bytes = layout->table_size_bytes;
        table = mempcpy(table, layout->table, layout->table_size_bytes);
    }
    return WCAST_OK;
}

static wcast_status map_part(wc_storage *storage) {
    wc_path path = wc_path_data_file(&storage->segment.path, DATA_FILE);
    return wc_file_map(&path, true, &storage->mapping);
}

static wcast_status fail_damaged(const wc_storage *storage) {
    return wc_fail(WCAST_ERR_REFUSED, "%s is damaged or truncated",
                   wc_path_data_file(&storage->segment.path, DATA_FILE).text);
}

static wcast_status read_catalogue(wc_storage *storage) {
    const catalogue *list = (const void *)storage->mapping.base;
    uint64_t count = list->count, size_bytes = storage->mapping.size_bytes;
    uint64_t at = sizeof *list + count * sizeof *list->shapes;
    if (count == 0 || count > WC_MAX_BUFFER_GROUPS || at > size_bytes)
        return fail_damaged(storage);
    storage->groups = calloc(count, sizeof *storage->groups);
    if (!storage->groups)
        return wc_fail_memory();
    while (storage->group_count < count) {
        wc_buffer_group *group = &storage->groups[storage->group_count];
        wc_buffer_group_shape *shape = &group->shape;
        *shape = list->shapes[storage->group_count++];
        shape->name[sizeof shape->name - 1] = '\0';
        if (shape->table_size_bytes > size_bytes - at)
            return fail_damaged(storage);
        WC_TRY(
            wc_layout_decode(&group->layout, storage->mapping.base + at, shape->table_size_bytes));
        if (shape->sets == 0 || storage->kind->control_size(group) == 0)
            return fail_damaged(storage);
        at += shape->table_size_bytes;
    }
    return WCAST_OK;
}

static wcast_status locate_groups(wc_storage *storage) {
    extents file;
    WC_TRY(read_catalogue(storage));
    if (measure(storage, storage->groups, storage->group_count, &file) != WCAST_OK ||
        file.end > storage->mapping.size_bytes)
        return fail_damaged(storage);
    storage->memory =
        wc_memory_on_host(storage->mapping.base + file.sets, file.end - file.sets, true);
    uint64_t control = file.controls, offset = 0;
    for (wc_buffer_group *group = storage->groups; group < storage->groups + storage->group_count;
         group++) {
        group->control = storage->mapping.base + control;
        group->offset = offset;
        control += control_room(storage, group);
        offset += group->shape.sets * group->layout.size_bytes;
    }
    return WCAST_OK;
}

static wcast_status match_groups(const wc_storage *storage, const wc_buffer_group *groups,
                                 uint32_t count) {
    if (count != storage->group_count)
        return wc_fail(WCAST_ERR_MISMATCH, "it has %u %ss", storage->group_count,
                       storage->kind->group_noun);
    for (const wc_buffer_group *was = storage->groups, *now = groups; now < groups + count;
         was++, now++) {
        if (strcmp(was->shape.name, now->shape.name) != 0)
            return wc_fail(WCAST_ERR_MISMATCH, "it has %s \"%s\" in place of \"%s\"",
                           storage->kind->group_noun, was->shape.name, now->shape.name);
        WC_TRY(wc_layout_match(&was->layout, &now->layout));
        if (was->shape.sets != now->shape.sets || was->shape.rows != now->shape.rows)
            return wc_fail(WCAST_ERR_MISMATCH, "the number or size of its buffers differs");
        if (!wc_layout_identical(&was->layout, &now->layout))
            return wc_fail(WCAST_ERR_MISMATCH, "the order or use of its tensors differs");
    }
    return WCAST_OK;
}

static wc_storage *open_storages; /* under the process lock */

static void unlist(const wc_storage *storage) {
    wc_process_lock();
    wc_storage **link = &open_storages;
    while (*link && *link != storage)
        link = &(*link)->next;
    if (*link)
        *link = storage->next;
    wc_process_unlock();
}

/* Takes one storage off the list, releases the lock that keeps its files, and gives its path. False
 * if none is left. */
static bool release_one(wc_path *path) {
    wc_process_lock();
    while (open_storages && !open_storages->segment.locks.open) /* inherited through fork */
        open_storages = open_storages->next;
    const wc_storage *storage = open_storages;
    if (storage) {
        open_storages = storage->next;
        *path = storage->segment.path;
        wc_lock(&storage->segment.locks, WC_BYTE_LIFETIME, WC_UNHELD);
    }
    wc_process_unlock();
    return storage != NULL;
}

/* A data loader's thread often still holds a set when its process exits, so the storage is never
 * closed. The last process removes the files all the same, and leaves the memory mapped. */
__attribute__((destructor)) static void remove_files_at_exit(void) {
    for (wc_path path; release_one(&path);)
        wc_segment_collect(&path);
}

static wcast_status join(wc_storage *storage, const wc_storage_kind *kind, const char *name,
                         bool create, wc_wait *wait) {
    *storage = (wc_storage){.kind = kind, .mutex = PTHREAD_MUTEX_INITIALIZER};
    wc_path path;
    WC_TRY(wc_path_of(name, &path));
    wc_segment *segment = &storage->segment;
    WC_TRY(
        create
            ? wc_segment_create(segment, &path, &kind->segment, WC_PARTICIPANT_STORAGE_OWNER, wait)
            : wc_segment_open(segment, &path, &kind->segment, WC_PARTICIPANT_STORAGE_USER, wait));
    storage->body = segment->body;
    wc_process_lock();
    storage->next = open_storages;
    open_storages = storage;
    wc_process_unlock();
    return WCAST_OK;
}

wcast_status wc_storage_create(wc_storage *storage, const wc_storage_kind *kind, const char *name,
                               const wc_buffer_group *groups, uint32_t count, int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    WC_TRY(join(storage, kind, name, true, &wait));
    WC_TRY(atomic_load(&storage->body->id) ? map_part(storage) : make_part(storage, groups, count));
    WC_TRY(locate_groups(storage));
    if (match_groups(storage, groups, count) == WCAST_OK)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "it is still open elsewhere, and %s; close it there or choose another name",
                   wcast_last_error());
}

wcast_status wc_storage_announce(wc_storage *storage) {
    uint64_t id = atomic_load(&storage->body->id);
    if (id == 0)
        WC_TRY(wc_random_id(&id));
    atomic_store(&storage->body->id, id);
    wc_futex_wake(&storage->body->futex);
    return WCAST_OK;
}

wcast_status wc_storage_open(wc_storage *storage, const wc_storage_kind *kind, const char *name,
                             int64_t timeout_ns) {
    wc_wait wait = wc_wait_for(timeout_ns);
    WC_TRY(join(storage, kind, name, false, &wait));
    while (atomic_load(&storage->body->id) == 0)
        WC_TRY(wc_wait_on(&wait, &storage->body->futex, "it to be created"));
    WC_TRY(map_part(storage));
    return locate_groups(storage);
}

wcast_status wc_storage_observe(wc_storage *storage, const wc_storage_kind *kind,
                                const wc_segment *segment) {
    *storage = (wc_storage){.segment.path = segment->path, .kind = kind, .body = segment->body};
    wc_path path = wc_path_data_file(&segment->path, DATA_FILE);
    WC_TRY(wc_segment_check_kind(segment, &kind->segment));
    if (atomic_load(&storage->body->id) == 0)
        return wc_fail(WCAST_ERR_NOT_FOUND, "%s is being made", path.text);
    WC_TRY(wc_file_map(&path, false, &storage->mapping));
    return locate_groups(storage);
}

void wc_storage_close(wc_storage *storage) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    for (uint32_t i = 0; i < storage->group_count; i++) {
        wc_buffer_group *group = &storage->groups[i];
        wc_copier_close(&group->copiers[WC_INTO_SLOT]);
        wc_copier_close(&group->copiers[WC_OUT_OF_SLOT]);
        wc_layout_free(&group->copy_layout);
        wc_layout_free(&group->layout);
    }
    free(storage->groups);
    wc_memory_close(&storage->memory);
    wc_file_unmap(&storage->mapping);
    unlist(storage);
    wc_segment_close(&storage->segment);
    wc_failure_take(&earlier);
}
