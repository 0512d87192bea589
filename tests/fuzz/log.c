/* Any bytes as the objects of a remote's log. Its reader and a fetcher must give a version or a
 * message, and a pusher must survive any host's report.
 *
 * An input is a list of objects. Each has a letter for its kind, two bytes for its size, and its
 * bytes. A fuzzer would never get an edit past the checksums, so they are made right, except in an
 * object whose letter is a small one. The objects are served from memory, in the folder's place. */
#include "target.h"

#include "kernels/host/isa.h"
#include "patch/patch.h"
#include "remote/hosts.h"

#include <signal.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>
#include <weightcast/weightcast.h>

enum {
    HEAD = 'H',
    BACKUP = 'B',
    ARCHIVE = 'A',
    FIRST_PART = 'P', /* the nth is of the nth entry, in the order of the input */
    NEXT_PART = 'N',
    REPORT = 'R',
    UNREPAIRED = 0x20
};

/* Threads are slow, so only some inputs get a fetcher or a pusher. */
enum { MOST_OBJECTS = 16, ONE_IN = 8, MOST_FILE_BYTES = 16 << 20, HOST = 7 };

long fuzz_accepted;

static struct object {
    int kind;
    bool is_repaired;
    uint8_t *bytes;
    size_t size_bytes;
    wc_key key;
} objects[MOST_OBJECTS];
static size_t object_count;
static _Atomic bool serves_reports; /* and nothing else */
static _Atomic long reports_read;

/* The store. */

static wcast_status open_store(wc_store *store) {
    store->state = objects;
    snprintf(store->shown, sizeof store->shown, "memory");
    return WCAST_OK;
}

static void close_store(wc_store *store) {
    (void)store;
}

static wcast_status get(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                        wc_tag *tag) {
    (void)store;
    for (const struct object *each = objects; each < objects + object_count; each++) {
        if (strcmp(each->key.text, key) != 0 || (each->kind == REPORT) != serves_reports)
            continue;
        reports_read += each->kind == REPORT;
        if (each->size_bytes > limit_bytes)
            return wc_fail(WCAST_ERR_REFUSED, "it is too long");
        free(bytes->buffer.at); /* so that a sanitizer sees a read past its end */
        *bytes = (wc_bytes){.size = each->size_bytes};
        WC_TRY(wc_reserve(bytes->buffer, each->size_bytes));
        memcpy(bytes->buffer.at, each->bytes, each->size_bytes);
        if (tag)
            *tag = wc_tag_of(each->bytes, each->size_bytes);
        return WCAST_OK;
    }
    return wc_fail(WCAST_ERR_NOT_FOUND, "there is no such object");
}

static wcast_status put(wc_store *store, const char *key, const void *data, size_t size_bytes) {
    (void)store, (void)key, (void)data, (void)size_bytes;
    return WCAST_OK;
}

static wcast_status replace(wc_store *store, const char *key, const void *data, size_t size_bytes,
                            wc_tag *tag) {
    static const wc_tag stored = {"stored"};
    if (tag && *tag->text && strcmp(tag->text, stored.text) != 0)
        return wc_fail(WCAST_ERR_EXISTS, "it has another tag");
    if (tag)
        *tag = stored;
    return put(store, key, data, size_bytes);
}

static wcast_status remove_object(wc_store *store, const char *key) {
    return put(store, key, NULL, 0);
}

static wcast_status list(wc_store *store, const char *folder, wc_key_visitor *visit,
                         void *context) {
    (void)store;
    if (strcmp(folder, WC_REPORTS_FOLDER) == 0)
        visit(wc_report_key(HOST).text + strlen(folder), context);
    return WCAST_OK;
}

const wc_store_kind wc_folder_store = {open_store, close_store,   get,  put,
                                       replace,    remove_object, list, NULL};

/* Naming and repairing the objects. */

static uint32_t crc_of(const void *bytes, size_t size_bytes) {
    return wc_host_isa()->crc32c(0, bytes, size_bytes);
}

static void split(const uint8_t *data, size_t size) {
    for (object_count = 0; size >= 3 && object_count < MOST_OBJECTS; object_count++) {
        size_t size_bytes = data[1] | (size_t)data[2] << 8;
        size_bytes = size_bytes < size - 3 ? size_bytes : size - 3;
        struct object *next = &objects[object_count];
        *next = (struct object){data[0] & ~UNREPAIRED, !(data[0] & UNREPAIRED),
                                calloc(size_bytes + sizeof(wc_host_report), 1),
                                .size_bytes = size_bytes};
        REQUIRE(next->bytes);
        memcpy(next->bytes, data + 3, size_bytes);
        data += 3 + size_bytes;
        size -= 3 + size_bytes;
    }
}

/* A piece's own checksum is made right as if its code were the piece itself, unless the patch has a
 * base. tests/fuzz/patch.c is for the codes of those. */
static void repair_patches(struct object *part, size_t at, bool is_keyframe) {
    enum { COUNT_AT = 12, TABLE_AT = WC_PATCH_HEADER_BYTES - 4 };
    while (part->is_repaired && at + WC_PATCH_HEADER_BYTES <= part->size_bytes) {
        uint8_t *patch = part->bytes + at;
        uint32_t count, row[3];
        memcpy(&count, patch + COUNT_AT, sizeof count);
        size_t crc_at = TABLE_AT + count * sizeof row;
        if ((at += crc_at + sizeof(uint32_t)) > part->size_bytes)
            return;
        for (uint32_t i = 0; i < count; i++, at += row[1]) {
            memcpy(row, patch + TABLE_AT + i * sizeof row, sizeof row);
            if (is_keyframe && at + row[1] <= part->size_bytes)
                row[2] = crc_of(part->bytes + at, row[1]);
            memcpy(patch + TABLE_AT + i * sizeof row, row, sizeof row);
        }
        uint32_t crc = crc_of(patch, crc_at);
        memcpy(patch + crc_at, &crc, sizeof crc);
    }
}

/* Gives the entry the parts that begin at or after the object *next. */
static void claim_parts(uint64_t log_id, wc_log_entry *entry, struct object **next) {
    struct object *end = objects + object_count;
    while (*next < end && (*next)->kind != FIRST_PART)
        ++*next;
    for (uint32_t index = 0; *next < end && (index == 0 || (*next)->kind == NEXT_PART); index++) {
        struct object *part = (*next)++;
        size_t prefix_bytes = index == 0 ? (size_t)entry->table_bytes + entry->meta_bytes : 0;
        part->key = wc_part_key(log_id, entry->id, index);
        if (index == 0 && part->is_repaired && prefix_bytes <= part->size_bytes)
            entry->prefix_crc = crc_of(part->bytes, prefix_bytes);
        repair_patches(part, prefix_bytes, entry->base == 0);
    }
}

/* An archive gets the name that the head or archive before it asks for, which is *archive. */
static void repair_head(struct object *head, wc_key *archive, struct object **next_part) {
    wc_head_fields fields;
    head->key = head->kind == ARCHIVE ? *archive
                : head->kind == HEAD  ? (wc_key){WC_HEAD_KEY}
                                      : (wc_key){WC_BACKUP_KEY};
    if (!head->is_repaired || head->size_bytes < sizeof fields)
        return;
    memcpy(&fields, head->bytes, sizeof fields);
    fields.entry_count = (uint32_t)((head->size_bytes - sizeof fields) / sizeof(wc_log_entry));
    memcpy(head->bytes, &fields, sizeof fields);
    *archive = wc_archive_key(fields.log_id, fields.archive);
    uint8_t *at = head->bytes + sizeof fields;
    for (uint32_t i = 0; i < fields.entry_count; i++, at += sizeof(wc_log_entry)) {
        wc_log_entry entry;
        memcpy(&entry, at, sizeof entry);
        claim_parts(fields.log_id, &entry, next_part);
        memcpy(at, &entry, sizeof entry);
    }
    uint32_t crc = crc_of(head->bytes, (size_t)(at - head->bytes));
    memcpy(at, &crc, sizeof crc);
    head->size_bytes = (size_t)(at - head->bytes) + sizeof crc;
}

static void repair_report(struct object *object) {
    wc_host_report report;
    object->key = wc_report_key(HOST);
    if (!object->is_repaired)
        return;
    memcpy(&report, object->bytes, sizeof report);
    report.host = HOST;
    wc_host_report_seal(&report);
    memcpy(object->bytes, &report, object->size_bytes = sizeof report);
}

/* Returns whether there is a report. */
static bool repair(void) {
    wc_key archive = {""};
    bool has_report = false;
    struct object *next_part = objects;
    for (struct object *each = objects; each < objects + object_count; each++) {
        if (each->kind == HEAD || each->kind == BACKUP || each->kind == ARCHIVE)
            repair_head(each, &archive, &next_part);
        if (each->kind == REPORT)
            repair_report(each);
        has_report |= each->kind == REPORT;
    }
    return has_report;
}

/* The readers. */

static bool succeeds(wcast_status status) {
    if (status != WCAST_OK)
        require_printable(wcast_last_error());
    return status == WCAST_OK;
}

static void touch_version(const wcast_snapshot *snapshot) {
    for (size_t i = 0; i < snapshot->count; i++) {
        const wcast_tensor *tensor = &snapshot->tensors[i];
        touch_bytes(tensor->name, strlen(tensor->name) + 1);
        touch_bytes(tensor->data, wcast_tensor_size(tensor));
    }
    REQUIRE(!snapshot->meta || strlen(snapshot->meta) <= WCAST_MAX_META);
}

/* Returns whether it has a head. */
static bool read_log(void) {
    wcast_log *log;
    if (!succeeds(wcast_log_open("fuzz", "/memory", NULL, &log)))
        return false;
    const wcast_snapshot *read;
    for (const wcast_log_entry *entry = wcast_log_list(log)->entries; entry; entry = entry->next) {
        if (!succeeds(wcast_log_read(log, &entry->version, NULL, NULL, &read)))
            continue;
        REQUIRE(read->version.number == entry->version.number &&
                read->version.channel_id == entry->version.channel_id);
        touch_version(read);
    }
    fuzz_accepted += succeeds(wcast_log_read(log, NULL, NULL, NULL, &read));
    wcast_log_close(log);
    return true;
}

/* A table may ask for any amount of shared memory, which the limit on files then refuses. */
static void fetch(void) {
    signal(SIGXFSZ, SIG_IGN);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){MOST_FILE_BYTES, MOST_FILE_BYTES}) == 0);
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.remote = "/memory";
    options.timeout_ns = WCAST_SECOND / 200;
    wcast_subscriber *subscriber;
    const wcast_snapshot *snapshot;
    if (!succeeds(wcast_subscriber_open("fuzz", &options, &subscriber)))
        return;
    if (succeeds(wcast_subscriber_snapshot(subscriber, 0, &snapshot))) {
        touch_version(snapshot);
        REQUIRE(wcast_snapshot_release(snapshot, NULL) == WCAST_OK);
    }
    REQUIRE(wcast_subscriber_close(subscriber) == WCAST_OK);
}

/* The first read of the report has been taken in once the second begins. */
static void push(void) {
    static float weight;
    wcast_tensor tensor = {"weight", &weight, .dtype = WCAST_FLOAT32};
    wcast_remote_options remote = WCAST_REMOTE_OPTIONS_INIT;
    remote.silence_ns = WCAST_SECOND / 100;
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.remote = "/memory";
    options.remote_options = &remote;
    wcast_publisher *publisher;
    serves_reports = true;
    reports_read = 0;
    REQUIRE(wcast_publisher_create("fuzz", &tensor, 1, &options, &publisher) == WCAST_OK);
    REQUIRE(wcast_publisher_publish(publisher, &tensor, 1, NULL, NULL) == WCAST_OK);
    while (reports_read < 2) {
        succeeds(wcast_publisher_wait_for_readers(publisher, 1, 0));
        usleep(200);
    }
    const wcast_stats *stats;
    REQUIRE(wcast_stats_read("fuzz", &stats) == WCAST_OK);
    for (const wcast_host_stats *host = stats->channel->hosts; host; host = host->next)
        REQUIRE(memchr(host->name, '\0', sizeof host->name));
    wcast_stats_free(stats);
    REQUIRE(wcast_publisher_close(publisher) == WCAST_OK);
    serves_reports = false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    split(data, size);
    bool has_report = repair(), has_head = read_log();
    bool has_threads = size > 0 && crc_of(data, size) % ONE_IN == 0;
    if (has_head && has_threads)
        fetch();
    if (has_report && has_threads)
        push();
    for (size_t i = 0; i < object_count; i++)
        free(objects[i].bytes);
    return 0;
}
