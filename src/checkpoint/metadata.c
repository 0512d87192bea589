/* Moves members between JSON objects as they are spelt, so that their text arrives unchanged. */
#include "checkpoint/metadata.h"

#include "base/util.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Keys, with their quotes. */
#define FORMAT "\"format\""
#define VERSION "\"weightcast.version\""
#define STEP "\"weightcast.step\""
#define META "\"weightcast.meta\""
#define CARRIED "\"" WC_SAFETENSORS_METADATA "\""

typedef struct member {
    wc_json_text key, value;
    size_t position; /* in the order of reading */
} member;

typedef struct members {
    member *at;
    size_t count, room;
} members;

static bool is(wc_json_text span, const char *text) {
    return span.size == strlen(text) && memcmp(span.start, text, span.size) == 0;
}

/* Whether a save writes this member by itself, so that no version need carry it. */
static bool is_implied(const member *entry) {
    return is(entry->key, VERSION) || is(entry->key, STEP) || is(entry->key, META) ||
           (is(entry->key, FORMAT) && is(entry->value, "\"pt\""));
}

static wcast_status read_member(wc_json_scanner *scanner, void *context) {
    members *list = context;
    member next = {.position = list->count};
    WC_TRY(wc_json_scan_text(scanner, &next.key));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
    WC_TRY(wc_json_scan_text(scanner, &next.value));
    WC_TRY(wc_reserve(*list, list->count + 1));
    list->at[list->count++] = next;
    return WCAST_OK;
}

/* Adds the members of a JSON value to the list. Fails unless it is an object. */
static wcast_status read_members(wc_json_text object, members *list) {
    wc_json_scanner scanner = wc_json_scanner_of(object, "metadata");
    return wc_json_scan_items(&scanner, '{', read_member, list);
}

static wcast_status read_meta(const char *meta, members *list) {
    return read_members((wc_json_text){meta, strlen(meta)}, list);
}

static const member *find(const members *list, const char *key) {
    for (size_t i = 0; i < list->count; i++)
        if (is(list->at[i].key, key))
            return &list->at[i];
    return NULL;
}

/* Writes each member but `except`, with commas between them. */
static void put_members(FILE *out, const members *list, const member *except) {
    const char *comma = "";
    for (size_t i = 0; i < list->count; i++) {
        const member *each = &list->at[i];
        if (each == except)
            continue;
        fprintf(out, "%s%.*s:%.*s", comma, (int)each->key.size, each->key.start,
                (int)each->value.size, each->value.start);
        comma = ",";
    }
}

/* A JSON object, to be freed: `own` but for `except`, and then any `carried` under its key. */
static wcast_status make_object(const members *own, const member *except, const members *carried,
                                char **text) {
    size_t size = 0;
    FILE *out = open_memstream(text, &size);
    if (!out)
        return wc_fail_memory();
    fputc('{', out);
    put_members(out, own, except);
    if (carried) {
        fprintf(out, "%s" CARRIED ":{", own->count ? "," : "");
        put_members(out, carried, NULL);
        fputc('}', out);
    }
    fputc('}', out);
    bool ok = !ferror(out);
    return fclose(out) == 0 && ok ? WCAST_OK : wc_fail_memory();
}

/* From a file to a version. */

static void leave_out(wc_metadata_warning *warn, const member *entry, const char *reason) {
    char key[201];
    snprintf(key, sizeof key, "%.*s", (int)entry->key.size, entry->key.start);
    if (warn)
        warn(key, reason);
}

/* The text of a string that has no NUL and fits. */
static bool unquote(wc_json_text value, char *text, size_t capacity) {
    wc_json_scanner scanner = wc_json_scanner_of(value, "metadata");
    size_t length = 0;
    return wc_json_scan_string(&scanner, text, capacity, &length) == WCAST_OK &&
           strlen(text) == length;
}

static int64_t read_step(const member *entry, wc_metadata_warning *warn) {
    char text[24], *end = text;
    errno = 0;
    int64_t step = unquote(entry->value, text, sizeof text) ? strtoll(text, &end, 10) : 0;
    if (end > text && !*end && errno == 0)
        return step;
    leave_out(warn, entry, "it is not a whole number of 64 bits");
    return 0;
}

static wcast_status read_own_meta(const member *entry, char **meta, wc_metadata_warning *warn) {
    *meta = malloc(WCAST_MAX_META + 1);
    if (!*meta)
        return wc_fail_memory();
    if (!unquote(entry->value, *meta, WCAST_MAX_META + 1) || wc_json_check(*meta) != WCAST_OK) {
        leave_out(warn, entry, "it is not JSON of at most 64 KiB");
        free(*meta);
        *meta = NULL;
    }
    return WCAST_OK;
}

static int compare(size_t a, size_t b) {
    return (a > b) - (a < b);
}

static int by_position(const void *a, const void *b) {
    return compare(((const member *)a)->position, ((const member *)b)->position);
}

static int compare_keys(const member *a, const member *b) {
    int order = compare(a->key.size, b->key.size);
    return order ? order : memcmp(a->key.start, b->key.start, a->key.size);
}

static int by_key(const void *a, const void *b) {
    int order = compare_keys(a, b);
    return order ? order : by_position(a, b);
}

/* The bytes that a member takes, with its colon and a comma. */
static size_t size_of(const member *entry) {
    return entry->key.size + entry->value.size + 2;
}

static int by_size(const void *a, const void *b) {
    int order = compare(size_of(a), size_of(b));
    return order ? order : by_position(a, b);
}

/* Keeps the foreign members: the strings that someone other than weightcast put in the file. Of a
 * repeated key it keeps the first. */
static void keep_foreign(members *list, wc_metadata_warning *warn) {
    qsort(list->at, list->count, sizeof *list->at, by_key);
    size_t kept = 0;
    member last = {0};
    for (size_t i = 0; i < list->count; i++) {
        member entry = list->at[i];
        bool is_repeat = i > 0 && compare_keys(&last, &entry) == 0;
        last = entry;
        if (is_repeat || is_implied(&entry))
            continue;
        if (*entry.value.start == '"')
            list->at[kept++] = entry;
        else
            leave_out(warn, &entry, "the format allows only strings");
    }
    list->count = kept;
}

/* Keeps as many as fit, the smallest first. */
static void keep_fitting(members *list, size_t room, const char *reason,
                         wc_metadata_warning *warn) {
    qsort(list->at, list->count, sizeof *list->at, by_size);
    size_t kept = 0;
    for (; kept < list->count && size_of(&list->at[kept]) <= room; kept++)
        room -= size_of(&list->at[kept]);
    for (size_t i = kept; i < list->count; i++)
        leave_out(warn, &list->at[i], reason);
    list->count = kept;
    qsort(list->at, list->count, sizeof *list->at, by_position);
}

/* Adds the list's foreign entries to *meta, or makes one of them. */
static wcast_status carry(members *list, char **meta, wc_metadata_warning *warn) {
    members own = {0};
    /* The bytes that the meta takes without the members, less the comma that the last lacks. */
    size_t used = (*meta ? strlen(*meta) + strlen(",") : strlen("{}")) + strlen(CARRIED ":{}") - 1;
    keep_foreign(list, warn);
    if (*meta && (read_meta(*meta, &own) != WCAST_OK || find(&own, CARRIED)))
        keep_fitting(list, 0, "the file's " META " has no place for it", warn);
    else
        keep_fitting(list, used < WCAST_MAX_META ? WCAST_MAX_META - used : 0,
                     "a version carries at most 64 KiB", warn);
    char *joined = NULL;
    wcast_status status = list->count > 0 ? make_object(&own, NULL, list, &joined) : WCAST_OK;
    if (joined) {
        free(*meta);
        *meta = joined;
    }
    free(own.at);
    return status;
}

static wcast_status read_files(wc_metadata *found, const wc_safetensors *files, size_t count,
                               members *list, wc_metadata_warning *warn) {
    for (size_t i = 0; i < count; i++)
        if (files[i].metadata.size > 0 && *files[i].metadata.start == '{')
            WC_TRY(read_members(files[i].metadata, list));
    const member *saved_step = find(list, STEP), *saved_meta = find(list, META);
    found->step = saved_step ? read_step(saved_step, warn) : 0;
    if (saved_meta)
        WC_TRY(read_own_meta(saved_meta, &found->meta, warn));
    return list->count > 0 ? carry(list, &found->meta, warn) : WCAST_OK;
}

wcast_status wc_metadata_read(wc_metadata *found, const wc_safetensors *files, size_t count,
                              wc_metadata_warning *warn) {
    members list = {0};
    *found = (wc_metadata){0};
    wcast_status status = read_files(found, files, count, &list, warn);
    free(list.at);
    return status;
}

/* From a version to a file. */

/* Whether `carry` could have put these members under CARRIED. If not, the learner has used that key
 * for something of its own. */
static bool are_foreign(const members *list) {
    for (size_t i = 0; i < list->count; i++)
        if (is_implied(&list->at[i]) || *list->at[i].value.start != '"')
            return false;
    return list->count > 0;
}

wcast_status wc_metadata_put(wc_json_writer *header, const wcast_version *version,
                             const char *meta) {
    members own = {0}, foreign = {0};
    const member *carried = meta && read_meta(meta, &own) == WCAST_OK ? find(&own, CARRIED) : NULL;
    char *rest = NULL, number[24], step[24];
    wcast_status status = WCAST_OK;
    if (carried && read_members(carried->value, &foreign) == WCAST_OK && are_foreign(&foreign)) {
        if (own.count > 1)
            status = make_object(&own, carried, NULL, &rest);
        meta = status == WCAST_OK ? rest : NULL;
    } else {
        foreign.count = 0;
    }
    snprintf(number, sizeof number, "%" PRIu64, version->number);
    snprintf(step, sizeof step, "%" PRId64, version->step);
    wc_json_open(header, WC_SAFETENSORS_METADATA, '{');
    if (!find(&foreign, FORMAT)) /* Hugging Face's loaders insist on one */
        wc_json_put_text(header, "format", "pt");
    wc_json_put_text(header, "weightcast.version", number);
    wc_json_put_text(header, "weightcast.step", step);
    if (meta)
        wc_json_put_text(header, "weightcast.meta", meta);
    fputs(foreign.count ? "," : "", header->out);
    put_members(header->out, &foreign, NULL);
    wc_json_close(header, '}');
    free(rest);
    free(foreign.at);
    free(own.at);
    return status;
}
