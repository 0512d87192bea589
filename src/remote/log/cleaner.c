/* Syncs what a writer has committed, writes the backup of its head, and removes parts. It removes
 * only keys that a writer of this very log can have made, so nobody else's file is ever touched. */
#include "remote/log/writer.h"

#include <stdlib.h>

enum { REMOVALS_PER_CONNECTION = 32 };

wcast_status wc_part_list_add(wc_part_list *list, const wc_log_entry *entry) {
    WC_TRY(wc_reserve(list->names, list->count + entry->part_count));
    for (uint32_t part = 0; part < entry->part_count; part++)
        list->names.at[list->count++] = (wc_part_name){entry->id, part};
    return WCAST_OK;
}

wcast_status wc_part_list_move(wc_part_list *to, wc_part_list *from) {
    WC_TRY(wc_reserve(to->names, to->count + from->count));
    while (from->count > 0)
        to->names.at[to->count++] = from->names.at[--from->count];
    return WCAST_OK;
}

static wcast_status sync_parts(wc_store *store, uint64_t log_id, const wc_log_entry *entry) {
    for (uint32_t part = 0; part < entry->part_count; part++)
        WC_TRY(wc_store_sync(store, wc_part_key(log_id, entry->id, part).text));
    return WCAST_OK;
}

/* Visits new archives, since entries may have passed through the head between two rounds. */
static wcast_status sync_archives(wc_log_cleaner *cleaner, wc_log_head *archive) {
    wc_connection *connection = &cleaner->connections.at[0];
    wc_store *store = &connection->store;
    uint64_t log_id = cleaner->head.is.log_id;
    for (uint64_t id = cleaner->head.is.archive;
         id > cleaner->durable.is.archive && id >> WC_EPOCH_SHIFT == cleaner->head.is.epoch;) {
        wc_key key = wc_archive_key(log_id, id);
        WC_TRY(wc_store_get(store, key.text, WC_MAX_REPLACED_BYTES, &connection->bytes, NULL));
        WC_TRY(wc_head_decode(archive, &connection->bytes));
        WC_TRY(wc_store_sync(store, key.text));
        for (uint32_t i = 0; i < archive->is.entry_count; i++)
            WC_TRY(sync_parts(store, log_id, &archive->entries.at[i]));
        id = archive->is.archive < id ? archive->is.archive : 0;
    }
    return WCAST_OK;
}

static wcast_status sync_new_entries(wc_log_cleaner *cleaner) {
    wc_store *store = &cleaner->connections.at[0].store;
    const wc_log_head *head = &cleaner->head;
    for (uint32_t i = 0; i < head->is.entry_count; i++)
        if (head->entries.at[i].id >> WC_EPOCH_SHIFT == head->is.epoch &&
            !wc_head_has_id(&cleaner->durable, head->entries.at[i].id))
            WC_TRY(sync_parts(store, head->is.log_id, &head->entries.at[i]));
    wc_log_head archive = {0};
    wcast_status status = sync_archives(cleaner, &archive);
    wc_head_free(&archive);
    cleaner->durable.is.archive = head->is.archive; /* a damaged one would fail every round */
    return status;
}

/* A writer that was stopped may not know yet that it has been replaced, and must then leave its
 * successor's backup alone. A head that cannot be read needs the backup all the more. */
static bool has_successor(wc_connection *connection, const wc_log_head *own) {
    wc_log_head found = {0};
    bool has_one =
        wc_head_read(&found, &connection->store, &connection->bytes, &(wc_tag){""}) == WCAST_OK &&
        found.is.epoch > own->is.epoch;
    wc_head_free(&found);
    return has_one;
}

/* The backup names only what is on the disk, so it is whole after a loss of power. */
static wcast_status back_up(wc_log_cleaner *cleaner) {
    wc_connection *connection = &cleaner->connections.at[0];
    wc_store *store = &connection->store;
    if (store->config.kind->sync)
        WC_TRY(sync_new_entries(cleaner));
    if (has_successor(connection, &cleaner->head))
        return WCAST_OK;
    WC_TRY(wc_head_encode(&cleaner->head, &connection->bytes));
    WC_TRY(wc_store_replace(store, WC_BACKUP_KEY, connection->bytes.buffer.at,
                            connection->bytes.size, NULL));
    WC_TRY(wc_store_sync(store, WC_HEAD_KEY));
    return wc_head_copy(&cleaner->durable, &cleaner->head);
}

static int compare_ids(const void *left, const void *right) {
    uint64_t a = ((const wc_log_entry *)left)->id, b = ((const wc_log_entry *)right)->id;
    return (a > b) - (a < b);
}

/* The search for the parts and archives that earlier writers stored and no head names. */
typedef struct sweep {
    const wc_log_head *inherited; /* sorted by the entries' ids */
    const wc_log_head *archives;
    wc_part_list *found;
    wcast_status status;
} sweep;

static void note_if_unnamed(const char *key, void *context) {
    sweep *search = context;
    const wc_log_head *head = search->inherited;
    wc_part_list *found = search->found;
    wc_part_name name;
    if (search->status != WCAST_OK ||
        !wc_parse_part_key(key, head->is.log_id, &name.id, &name.part) ||
        name.id >> WC_EPOCH_SHIFT > head->is.epoch ||
        (name.part == WC_ARCHIVE_PART
             ? wc_head_has_id(search->archives, name.id)
             : bsearch(&(wc_log_entry){.id = name.id}, head->entries.at, head->is.entry_count,
                       sizeof(wc_log_entry), compare_ids) != NULL))
        return;
    search->status = wc_reserve(found->names, found->count + 1);
    if (search->status == WCAST_OK)
        found->names.at[found->count++] = name;
}

/* No later head can name an earlier writer's part that the inherited head does not. If an archive
 * is damaged, nobody knows which parts are named, and so all stay. */
static wcast_status find_unnamed(wc_log_cleaner *cleaner, wc_log_head *inherited) {
    wc_store *store = &cleaner->connections.at[0].store;
    if (inherited->is.log_id == 0)
        return WCAST_OK;
    wcast_status status = wc_head_add_archives(inherited, store, &cleaner->archives);
    if (status != WCAST_OK)
        return status == WCAST_ERR_REFUSED ? WCAST_OK : status;
    qsort(inherited->entries.at, inherited->is.entry_count, sizeof(wc_log_entry), compare_ids);
    sweep search = {inherited, &cleaner->archives, &cleaner->waiting, WCAST_OK};
    WC_TRY(wc_store_list(store, "", note_if_unnamed, &search));
    return search.status == WCAST_OK ? WCAST_OK : wc_fail_memory();
}

typedef struct removal {
    const wc_part_list *list;
    uint64_t log_id;
    _Atomic size_t next;
} removal;

/* A part that is no plain file is not the log's. */
static wcast_status remove_parts(wc_connection *connection, void *context) {
    removal *job = context;
    for (size_t i; (i = atomic_fetch_add(&job->next, 1)) < job->list->count;) {
        wc_part_name name = job->list->names.at[i];
        wc_key key = name.part == WC_ARCHIVE_PART ? wc_archive_key(job->log_id, name.id)
                                                  : wc_part_key(job->log_id, name.id, name.part);
        wcast_status status = wc_store_remove(&connection->store, key.text);
        if (status != WCAST_ERR_REFUSED)
            WC_TRY(status);
    }
    return WCAST_OK;
}

/* After a failure all stay listed, since to remove one again does no harm. */
static wcast_status remove_due(wc_log_cleaner *cleaner, uint64_t log_id) {
    removal job = {&cleaner->due, log_id, 0};
    WC_TRY(wc_connections_run(&cleaner->connections, cleaner->due.count / REMOVALS_PER_CONNECTION,
                              remove_parts, &job));
    cleaner->due.count = 0;
    return WCAST_OK;
}

/* Takes what the writer has for this round. Sets *changes only if there is a new head. */
static wcast_status look(wc_log_cleaner *cleaner, wc_log_writer *writer, uint64_t *changes) {
    WC_TRY(wc_part_list_move(&cleaner->due, &cleaner->waiting));
    WC_TRY(wc_part_list_move(&cleaner->waiting, &writer->unnamed));
    if (writer->is_dirty || writer->changes == cleaner->changes)
        return WCAST_OK;
    *changes = writer->changes;
    return wc_head_copy(&cleaner->head, &writer->head);
}

/* Parts are removed even if the backup fails, since a full disk may be why. */
wcast_status wc_log_clean(wc_log_cleaner *cleaner, wc_log_writer *writer, bool is_last) {
    uint64_t changes = cleaner->changes;
    pthread_mutex_lock(&writer->mutex);
    wcast_status status = look(cleaner, writer, &changes);
    pthread_mutex_unlock(&writer->mutex);
    WC_TRY(status);
    wc_failure failure = {0};
    if (changes != cleaner->changes && !atomic_load(&writer->is_replaced))
        wc_failure_keep(&failure, back_up(cleaner));
    if (failure.status == WCAST_OK)
        cleaner->changes = changes;
    if (!cleaner->has_swept && failure.status != WCAST_ERR_TIMEOUT) {
        status = find_unnamed(cleaner, &writer->inherited);
        cleaner->has_swept = status == WCAST_OK;
        wc_failure_keep(&failure, status);
    }
    if (is_last)
        wc_failure_keep(&failure, wc_part_list_move(&cleaner->due, &cleaner->waiting));
    if (failure.status != WCAST_ERR_TIMEOUT)
        wc_failure_keep(&failure, remove_due(cleaner, writer->log_id));
    return wc_failure_take(&failure);
}

void wc_log_cleaner_close(wc_log_cleaner *cleaner) {
    wc_connections_close(&cleaner->connections);
    wc_head_free(&cleaner->head);
    wc_head_free(&cleaner->durable);
    wc_head_free(&cleaner->archives);
    free(cleaner->waiting.names.at);
    free(cleaner->due.names.at);
}
