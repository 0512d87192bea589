/* Encodes, checks and reads heads and archives, and names a log's objects. No name comes from the
 * remote: each is made from numbers. */
#include "remote/log/head.h"

#include "channel/protocol/control.h"
#include "kernels/host/isa.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "WCHEAD\0"

enum { FORMAT = 1, ID_DIGITS = 16 };

wc_key wc_archive_key(uint64_t log_id, uint64_t id) {
    wc_key key;
    snprintf(key.text, sizeof key.text, "%016" PRIx64 "-%016" PRIx64 ".archive", log_id, id);
    return key;
}

wc_key wc_part_key(uint64_t log_id, uint64_t id, uint32_t part) {
    wc_key key;
    snprintf(key.text, sizeof key.text, "%016" PRIx64 "-%016" PRIx64 ".%" PRIu32, log_id, id, part);
    return key;
}

bool wc_parse_part_key(const char *key, uint64_t log_id, uint64_t *id, uint32_t *part) {
    if (strlen(key) <= 2 * ID_DIGITS + 2)
        return false;
    *id = strtoull(key + ID_DIGITS + 1, NULL, 16);
    *part = (uint32_t)strtoul(key + 2 * ID_DIGITS + 2, NULL, 10);
    if (*part != WC_ARCHIVE_PART && strcmp(key, wc_part_key(log_id, *id, *part).text) == 0)
        return true;
    *part = WC_ARCHIVE_PART;
    return strcmp(key, wc_archive_key(log_id, *id).text) == 0;
}

static size_t crc_offset(uint32_t entry_count) {
    return sizeof(wc_head_fields) + entry_count * sizeof(wc_log_entry);
}

wcast_status wc_head_encode(const wc_log_head *head, wc_bytes *bytes) {
    wc_head_fields fields = head->is;
    if (fields.entry_count > WC_MAX_ENTRIES)
        return wc_fail(WCAST_ERR_LIMIT, "the log's head is past the limit of %d entries",
                       WC_MAX_ENTRIES);
    size_t end = crc_offset(fields.entry_count);
    WC_TRY(wc_reserve(bytes->buffer, end + sizeof(uint32_t)));
    memcpy(fields.magic, MAGIC, sizeof fields.magic);
    fields.format = FORMAT;
    memcpy(bytes->buffer.at, &fields, sizeof fields);
    for (uint32_t i = 0; i < fields.entry_count; i++) {
        wc_log_entry entry = head->entries.at[i];
        entry.flags &= WC_ENTRY_STORED_FLAGS;
        memcpy(bytes->buffer.at + crc_offset(i), &entry, sizeof entry);
    }
    uint32_t crc = wc_host_isa()->crc32c(0, bytes->buffer.at, end);
    memcpy(bytes->buffer.at + end, &crc, sizeof crc);
    bytes->size = end + sizeof crc;
    return WCAST_OK;
}

static int compare_entries(const void *left, const void *right) {
    const wc_log_entry *a = left, *b = right;
    if (a->order != b->order)
        return a->order < b->order ? -1 : 1;
    if (a->number != b->number)
        return a->number < b->number ? -1 : 1;
    return (a->id > b->id) - (a->id < b->id);
}

static bool is_sound_entry(const wc_log_entry *entry, const wc_head_fields *fields) {
    bool is_keyframe = entry->base == 0;
    return entry->id != 0 && entry->id >> WC_EPOCH_SHIFT <= fields->epoch &&
           entry->order >> WC_EPOCH_SHIFT <= fields->epoch && entry->run != 0 &&
           entry->number <= fields->last_number && (is_keyframe || entry->base < entry->number) &&
           entry->part_count > 0 && entry->part_count - 1 <= entry->piece_count &&
           entry->size_bytes <= 2 * WC_MAX_BYTES && is_keyframe == (entry->table_bytes != 0) &&
           entry->table_bytes <= WC_MAX_TABLE_BYTES && entry->meta_bytes <= WCAST_MAX_META &&
           entry->flags <= WC_ENTRY_STORED_FLAGS;
}

static bool is_sound(const wc_head_fields *fields, const wc_bytes *bytes) {
    size_t end = crc_offset(fields->entry_count);
    uint32_t crc;
    if (fields->entry_count > WC_MAX_ENTRIES || bytes->size != end + sizeof crc)
        return false;
    memcpy(&crc, bytes->buffer.at + end, sizeof crc);
    if (crc != wc_host_isa()->crc32c(0, bytes->buffer.at, end) || fields->log_id == 0 ||
        fields->archive >> WC_EPOCH_SHIFT > fields->epoch ||
        fields->last_number > WC_MAX_VERSION / 2 || fields->sequence > INT64_MAX ||
        fields->epoch > WC_MAX_EPOCH || fields->silence_ms == 0 ||
        fields->silence_ms > WC_MAX_SILENCE_MS || fields->learner > WCAST_LEARNER_UNREACHABLE)
        return false;
    wc_log_entry entry, before = {0};
    uint64_t part_count = 0;
    for (uint32_t i = 0; i < fields->entry_count; i++, before = entry) {
        memcpy(&entry, bytes->buffer.at + crc_offset(i), sizeof entry);
        if (!is_sound_entry(&entry, fields) || compare_entries(&before, &entry) >= 0)
            return false;
        part_count += entry.part_count;
    }
    return part_count <= WC_MAX_PARTS;
}

/* Every format ends in the checksum, which tells a later format from damage to its number. */
static bool is_later_format(const wc_head_fields *fields, const wc_bytes *bytes) {
    uint32_t crc;
    if (fields->format <= FORMAT)
        return false;
    memcpy(&crc, bytes->buffer.at + bytes->size - sizeof crc, sizeof crc);
    return crc == wc_host_isa()->crc32c(0, bytes->buffer.at, bytes->size - sizeof crc);
}

wcast_status wc_head_decode(wc_log_head *head, const wc_bytes *bytes) {
    wc_head_fields fields = {0};
    if (bytes->size > 0)
        memcpy(&fields, bytes->buffer.at,
               bytes->size < sizeof fields ? bytes->size : sizeof fields);
    if (memcmp(fields.magic, MAGIC, sizeof fields.magic) != 0)
        return wc_fail(WCAST_ERR_REFUSED, "it is not the head of a weightcast log");
    if (is_later_format(&fields, bytes))
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "the log has format %" PRIu32 ", and this release reads format %d",
                       fields.format, FORMAT);
    if (fields.format != FORMAT || !is_sound(&fields, bytes))
        return wc_fail(WCAST_ERR_REFUSED, "it is damaged");
    WC_TRY(wc_reserve(head->entries, fields.entry_count));
    memcpy(head->entries.at, bytes->buffer.at + sizeof fields,
           fields.entry_count * sizeof(wc_log_entry));
    head->is = fields;
    return WCAST_OK;
}

static wcast_status read_object(wc_log_head *head, wc_store *store, const char *key,
                                wc_bytes *bytes, wc_tag *tag) {
    WC_TRY(wc_store_get(store, key, WC_MAX_REPLACED_BYTES, bytes, tag));
    wcast_status status = wc_head_decode(head, bytes);
    if (status != WCAST_OK)
        wc_set_message("%s/%s: %s", store->shown, key, wcast_last_error());
    return status;
}

wcast_status wc_head_read(wc_log_head *head, wc_store *store, wc_bytes *bytes, wc_tag *tag) {
    wcast_status status = read_object(head, store, WC_HEAD_KEY, bytes, tag);
    if (status != WCAST_ERR_REFUSED && status != WCAST_ERR_NOT_FOUND)
        return status;
    wc_failure damage = {0};
    wc_failure_keep(&damage, status);
    wc_bytes backup = {0};
    status = read_object(head, store, WC_BACKUP_KEY, &backup, &(wc_tag){""});
    free(backup.buffer.at);
    bool has_none = status == WCAST_ERR_NOT_FOUND || status == WCAST_ERR_REFUSED;
    return has_none ? wc_failure_take(&damage) : status;
}

static wcast_status add_archive(wc_log_head *head, wc_store *store, wc_bytes *bytes,
                                wc_log_head *archive) {
    uint64_t id = head->is.archive;
    wc_key key = wc_archive_key(head->is.log_id, id);
    wcast_status status = read_object(archive, store, key.text, bytes, NULL);
    WC_TRY(status == WCAST_ERR_NOT_FOUND ? WCAST_ERR_REFUSED : status);
    uint32_t count = archive->is.entry_count;
    if (archive->is.log_id != head->is.log_id || archive->is.archive >= id || count == 0 ||
        head->is.entry_count + count > WC_MAX_ARCHIVED_ENTRIES)
        return wc_fail(WCAST_ERR_REFUSED, "%s/%s: it is damaged", store->shown, key.text);
    WC_TRY(wc_reserve(head->entries, head->is.entry_count + count));
    memcpy(head->entries.at + head->is.entry_count, archive->entries.at,
           count * sizeof(wc_log_entry));
    head->is.entry_count += count;
    head->is.archive = archive->is.archive;
    return WCAST_OK;
}

wcast_status wc_head_add_archives(wc_log_head *head, wc_store *store, wc_log_head *archives) {
    wc_bytes bytes = {0};
    wc_log_head archive = {0};
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK && head->is.archive != 0) {
        if (archives)
            status = wc_head_insert(archives, (wc_log_entry){.id = head->is.archive});
        if (status == WCAST_OK)
            status = add_archive(head, store, &bytes, &archive);
    }
    free(bytes.buffer.at);
    wc_head_free(&archive);
    qsort(head->entries.at, head->is.entry_count, sizeof(wc_log_entry), compare_entries);
    return status;
}

wcast_status wc_head_copy(wc_log_head *to, const wc_log_head *from) {
    WC_TRY(wc_reserve(to->entries, from->is.entry_count));
    for (uint32_t i = 0; i < from->is.entry_count; i++)
        to->entries.at[i] = from->entries.at[i];
    to->is = from->is;
    return WCAST_OK;
}

wcast_status wc_head_insert(wc_log_head *head, wc_log_entry entry) {
    WC_TRY(wc_reserve(head->entries, head->is.entry_count + 1));
    wc_log_entry *entries = head->entries.at;
    for (uint32_t i = 0; entry.order == 0 && i < head->is.entry_count; i++)
        if (entries[i].run == entry.run && entries[i].number >= entry.number)
            entry.order = entries[i].order;
    entry.order = entry.order ? entry.order : entry.id;
    uint32_t at = head->is.entry_count++;
    for (; at > 0 && compare_entries(&entries[at - 1], &entry) > 0; at--)
        entries[at] = entries[at - 1];
    entries[at] = entry;
    if (head->is.last_number < entry.number)
        head->is.last_number = entry.number;
    return WCAST_OK;
}

wc_log_entry *wc_head_find(const wc_log_head *head, uint64_t run, uint64_t number) {
    for (uint32_t i = head->is.entry_count; i-- > 0;)
        if (head->entries.at[i].number == number && (run == 0 || head->entries.at[i].run == run))
            return &head->entries.at[i];
    return NULL;
}

bool wc_head_has_id(const wc_log_head *head, uint64_t id) {
    for (uint32_t i = 0; i < head->is.entry_count; i++)
        if (head->entries.at[i].id == id)
            return true;
    return false;
}

wc_log_entry *wc_head_newest(const wc_log_head *head) {
    for (uint32_t i = head->is.entry_count; i-- > 0;)
        if (head->entries.at[i].number != 0)
            return &head->entries.at[i];
    return NULL;
}

void wc_head_free(wc_log_head *head) {
    free(head->entries.at);
    *head = (wc_log_head){0};
}
