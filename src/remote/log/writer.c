/* Takes a log over, changes its head, and commits it. */
#include "remote/log/writer.h"

#include "base/clock.h"
#include "channel/mirror/mirror.h"

#include <stdlib.h>

enum {
    ARCHIVE_ENTRIES = 128, /* with the whole history, this many leave the head together */
    MOST_CONFLICTS = 8     /* in one commit, with its own lost replies or with damage */
};

/* A lasting keyframe stays for as long as a link of 10 Mbit/s needs for it, and a little more. */
#define SLOW_NS_PER_BYTE 800
#define LASTING_EXTRA_NS (3 * WCAST_SECOND)

static uint64_t digest_of(const wc_log_head *head) {
    return wc_mix(head->is.writer, head->is.sequence);
}

static bool has_ended(const wc_log_head *head, const wc_known_ends *known) {
    return !(head->is.flags & WC_HEAD_HAS_WRITER) || digest_of(head) == known->silent ||
           (known->host != 0 && head->is.host == known->host);
}

static wcast_status fail_second_writer(const wc_store *store) {
    return wc_fail(WCAST_ERR_EXISTS,
                   "%s has a live writer; stop that learner or its push, or choose another remote",
                   store->shown);
}

/* The silence counts only up to the start of a read, however long that read takes. */
wcast_status wc_log_await_end(wc_store *store, wc_log_head *head, wc_bytes *bytes, wc_tag *tag,
                              wc_known_ends *known) {
    WC_TRY(wc_head_read(head, store, bytes, tag));
    uint64_t first = digest_of(head);
    for (int64_t end_ns = wc_now_ns() + wc_head_silence_ns(head); !has_ended(head, known);) {
        if (digest_of(head) != first)
            return fail_second_writer(store);
        WC_TRY(wc_store_pause(store, wc_head_silence_ns(head) / (4 * WC_BEATS_PER_SILENCE)));
        bool is_over = wc_now_ns() >= end_ns;
        WC_TRY(wc_head_read(head, store, bytes, tag));
        known->silent = is_over ? first : known->silent;
    }
    return WCAST_OK;
}

wcast_status wc_log_writer_fail_replaced(wc_log_writer *writer) {
    atomic_store(&writer->is_replaced, true);
    return wc_fail(WCAST_ERR_EXISTS, "%s has been taken over by another writer",
                   writer->store.shown);
}

/* The condition of a commit has failed. That is no other writer's doing if the stored head is an
 * earlier commit whose reply was lost, or if it is damaged and the backup is this writer's. */
static wcast_status resolve_conflict(wc_log_writer *writer) {
    wc_log_head found = {0};
    wc_bytes bytes = {0};
    wc_tag tag = {""};
    wcast_status status = wc_head_read(&found, &writer->store, &bytes, &tag);
    bool is_own = status == WCAST_OK && found.is.writer == writer->head.is.writer;
    free(bytes.buffer.at);
    wc_head_free(&found);
    if (is_own)
        writer->tag = tag;
    if (status == WCAST_ERR_NOT_FOUND) /* a folder may be mounted again */
        return wc_fail(status, "the log at %s has gone", writer->store.shown);
    if (is_own || status != WCAST_OK)
        return status;
    return wc_log_writer_fail_replaced(writer);
}

static wcast_status store_head(wc_log_writer *writer) {
    writer->head.is.sequence++;
    WC_TRY(wc_head_encode(&writer->head, &writer->bytes));
    for (int conflicts = 0;; conflicts++) {
        wc_tag tag = writer->tag;
        wcast_status status = wc_store_replace(&writer->store, WC_HEAD_KEY, writer->bytes.buffer.at,
                                               writer->bytes.size, &tag);
        if (status == WCAST_OK)
            writer->tag = tag;
        if (status != WCAST_ERR_EXISTS && status != WCAST_ERR_NOT_FOUND)
            return status;
        if (conflicts == MOST_CONFLICTS)
            return WCAST_ERR_TIMEOUT;
        WC_TRY(resolve_conflict(writer));
    }
}

/* Keeps the entries that are needed, or else those that are not. */
static void select_entries(wc_log_head *head, bool are_needed) {
    uint32_t count = 0;
    for (uint32_t i = 0; i < head->is.entry_count; i++)
        if (!(head->entries.at[i].flags & WC_ENTRY_NEEDED) != are_needed)
            head->entries.at[count++] = head->entries.at[i];
    head->is.entry_count = count;
}

/* Once enough entries are not needed, they move to an archive that the head names. */
static wcast_status archive_unneeded(wc_log_writer *writer, wc_log_head *archive) {
    WC_TRY(wc_head_copy(archive, &writer->head));
    select_entries(archive, false);
    if (archive->is.entry_count < ARCHIVE_ENTRIES)
        return WCAST_OK;
    uint64_t id = wc_log_writer_new_id(writer);
    WC_TRY(wc_head_encode(archive, &writer->bytes));
    WC_TRY(wc_store_put(&writer->store, wc_archive_key(writer->log_id, id).text,
                        writer->bytes.buffer.at, writer->bytes.size));
    writer->head.is.archive = id;
    select_entries(&writer->head, true);
    return WCAST_OK;
}

static wcast_status drop_unneeded(wc_log_writer *writer) {
    wc_log_head *head = &writer->head;
    size_t before = writer->leaving.count;
    wcast_status status = WCAST_OK;
    for (uint32_t i = 0; status == WCAST_OK && i < head->is.entry_count; i++)
        if (!(head->entries.at[i].flags & WC_ENTRY_NEEDED))
            status = wc_part_list_add(&writer->leaving, &head->entries.at[i]);
    if (status == WCAST_OK)
        select_entries(head, true);
    else
        writer->leaving.count = before;
    return status;
}

static wcast_status prune(wc_log_writer *writer) {
    wc_head_mark_needed(&writer->head);
    if (!(writer->head.is.flags & WC_HEAD_KEEPS_ALL))
        return drop_unneeded(writer);
    wc_log_head archive = {0};
    wcast_status status = archive_unneeded(writer, &archive);
    wc_head_free(&archive);
    return status;
}

wcast_status wc_log_writer_commit(wc_log_writer *writer) {
    if (atomic_load(&writer->is_replaced))
        return wc_log_writer_fail_replaced(writer);
    if (writer->is_dirty)
        WC_TRY(prune(writer));
    WC_TRY(store_head(writer));
    writer->changes += writer->is_dirty;
    writer->is_dirty = false;
    writer->committed_ns = wc_now_ns();
    wc_part_list_move(&writer->unnamed, &writer->leaving); /* or else the next commit does */
    return WCAST_OK;
}

/* A backup is written after its head. So if the backup is the later one, an old head has come back,
 * and to build on that would use numbers and ids again. Returns whether it has taken the backup. */
static bool prefer_later_backup(wc_log_writer *writer) {
    wc_log_head backup = {0}, head = writer->head;
    wc_bytes bytes = {0};
    bool is_later = head.is.log_id != 0 &&
                    wc_store_get(&writer->store, WC_BACKUP_KEY, WC_MAX_REPLACED_BYTES, &bytes,
                                 &(wc_tag){""}) == WCAST_OK &&
                    wc_head_decode(&backup, &bytes) == WCAST_OK && wc_head_is_later(&backup, &head);
    writer->head = is_later ? backup : head;
    wc_head_free(is_later ? &head : &backup);
    free(bytes.buffer.at);
    return is_later;
}

/* A head that is damaged or lost may have been of later epochs than its backup. A random step makes
 * it unlikely that their ids are used again. */
static uint32_t next_epoch(const wc_log_writer *writer, bool was_old, uint64_t random) {
    wc_log_head stored = {0};
    bool is_backup = writer->head.is.epoch != 0 &&
                     (!*writer->tag.text || wc_head_decode(&stored, &writer->bytes) != WCAST_OK);
    wc_head_free(&stored);
    return writer->head.is.epoch + 1 + (is_backup || was_old ? 16 + (uint32_t)(random >> 54) : 0);
}

static wcast_status take_over(wc_log_writer *writer, const wcast_remote_options *options,
                              uint64_t host) {
    wc_head_fields *fields = &writer->head.is;
    bool was_old = prefer_later_backup(writer);
    WC_TRY(wc_head_copy(&writer->inherited, &writer->head));
    if (fields->log_id == 0)
        WC_TRY(wc_random_id(&fields->log_id));
    WC_TRY(wc_random_id(&fields->writer));
    fields->epoch = next_epoch(writer, was_old, fields->writer);
    if (fields->epoch > WC_MAX_EPOCH)
        return wc_fail(WCAST_ERR_LIMIT, "%s has had too many writers", writer->store.shown);
    fields->host = host;
    fields->silence_ms = (uint32_t)(options->silence_ns / (WCAST_SECOND / 1000));
    fields->learner = WCAST_LEARNER_RUNNING;
    fields->flags &= WC_HEAD_KEEPS_ALL;
    fields->flags |= WC_HEAD_HAS_WRITER | (options->keeps_all ? WC_HEAD_KEEPS_ALL : 0);
    writer->log_id = fields->log_id;
    atomic_init(&writer->next_id, (uint64_t)fields->epoch << WC_EPOCH_SHIFT);
    writer->is_dirty = true;
    wcast_status status = wc_log_writer_commit(writer);
    return status == WCAST_ERR_EXISTS ? fail_second_writer(&writer->store) : status;
}

/* Some servers ignore the condition of a write, and two writers could then damage the log. */
static wcast_status check_conditions(wc_log_writer *writer) {
    wc_tag wrong = {"\"0\""};
    wcast_status status = wc_store_replace(&writer->store, WC_HEAD_KEY, writer->bytes.buffer.at,
                                           writer->bytes.size, &wrong);
    if (status != WCAST_OK)
        return status == WCAST_ERR_EXISTS ? WCAST_OK : status;
    return wc_fail(WCAST_ERR_INVALID,
                   "%s: the server ignores If-Match on a write, so it cannot keep "
                   "a second writer out",
                   writer->store.shown);
}

wcast_status wc_log_writer_open(wc_log_writer *writer, const wc_store_config *config,
                                const wcast_remote_options *options, wc_known_ends *known) {
    *writer = (wc_log_writer){.mutex = PTHREAD_MUTEX_INITIALIZER};
    if (options->silence_ns < WCAST_SECOND / 100 ||
        options->silence_ns > WC_MAX_SILENCE_MS * (WCAST_SECOND / 1000))
        return wc_fail(WCAST_ERR_INVALID, "a remote's silence must be from 0.01 to %d s",
                       WC_MAX_SILENCE_MS / 1000);
    if (!wc_store_can_write(config))
        return wc_fail(WCAST_ERR_INVALID, "an HTTP remote can only be read; push to the folder "
                                          "that its server shows, or to s3://");
    WC_TRY(wc_store_open(&writer->store, config));
    wcast_status status =
        wc_log_await_end(&writer->store, &writer->head, &writer->bytes, &writer->tag, known);
    if (status != WCAST_ERR_NOT_FOUND)
        WC_TRY(status);
    WC_TRY(take_over(writer, options, known->host));
    return check_conditions(writer);
}

wcast_status wc_log_writer_add(wc_log_writer *writer, wc_log_entry entry) {
    int64_t now_ns = wc_now_ns();
    if (entry.base == 0 && entry.number != 0 && now_ns >= writer->lasting_ns) {
        entry.flags |= WC_ENTRY_LASTING;
        writer->lasting_ns =
            now_ns + LASTING_EXTRA_NS + SLOW_NS_PER_BYTE * (int64_t)entry.size_bytes;
    }
    const wc_log_entry *same = wc_head_find(&writer->head, entry.run, entry.number);
    entry.flags |= same ? same->flags & (WC_ENTRY_KEPT | WC_ENTRY_WAS_KEPT) : 0;
    writer->is_dirty = true;
    return wc_head_insert(&writer->head, entry);
}

void wc_log_writer_keep(wc_log_writer *writer, uint64_t run, uint64_t kept_by,
                        const wcast_kept *kept) {
    wc_log_head *head = &writer->head;
    for (uint32_t i = 0; i < head->is.entry_count; i++) {
        wc_log_entry *entry = &head->entries.at[i];
        uint32_t flags = entry->flags & ~(uint32_t)WC_ENTRY_KEPT;
        if (entry->run == run && wc_kept_has(kept, entry->number))
            flags = (flags & ~(uint32_t)WC_ENTRY_WAS_KEPT) | WC_ENTRY_KEPT;
        else if (entry->flags & WC_ENTRY_KEPT && head->is.kept_by != kept_by)
            flags |= WC_ENTRY_WAS_KEPT;
        writer->is_dirty |= flags != entry->flags;
        entry->flags = flags;
    }
    head->is.kept_by = kept_by;
}

void wc_log_writer_set_learner(wc_log_writer *writer, wcast_learner_state learner) {
    writer->is_dirty |= writer->head.is.learner != learner;
    writer->head.is.learner = learner;
}

/* Without the memory to list the parts, they are left to the next writer. */
void wc_log_writer_discard(wc_log_writer *writer, const wc_log_entry *entry) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    pthread_mutex_lock(&writer->mutex);
    wc_part_list_add(&writer->unnamed, entry);
    pthread_mutex_unlock(&writer->mutex);
    wc_failure_take(&earlier);
}

void wc_log_writer_close(wc_log_writer *writer) {
    wc_store_close(&writer->store);
    wc_head_free(&writer->head);
    wc_head_free(&writer->inherited);
    free(writer->bytes.buffer.at);
    free(writer->leaving.names.at);
    free(writer->unnamed.names.at);
}
