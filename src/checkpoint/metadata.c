/* Moves members between JSON objects as they are spelt, so that their text arrives unchanged. */
#include "checkpoint/metadata.h"

#include "checkpoint/config.h"
#include "checkpoint/hub.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define FORMAT "format"
#define VERSION "weightcast.version"
#define STEP "weightcast.step"
#define META "weightcast.meta"
#define CARRIED WC_SAFETENSORS_METADATA
#define QUOTED(text) "\"" text "\""

#define TOO_LARGE "a version carries at most 64 KiB"
#define NO_PLACE "the file's " QUOTED(META) " has no place for it"

/* Whether a save writes this member by itself, so that no version need carry it. */
static bool is_implied(const wc_member *entry) {
    return wc_is_spelt(entry->key, QUOTED(VERSION)) || wc_is_spelt(entry->key, QUOTED(STEP)) ||
           wc_is_spelt(entry->key, QUOTED(META)) ||
           (wc_is_spelt(entry->key, QUOTED(FORMAT)) && wc_is_spelt(entry->value, "\"pt\""));
}

/* Adds the members of a JSON value to the list. Fails unless it is an object. */
static wcast_status read_members(wc_json_text object, wc_members *list) {
    return wc_members_scan(list, wc_json_scanner_of(object, "metadata"));
}

static wcast_status read_meta(const char *meta, wc_members *list) {
    return read_members((wc_json_text){meta, strlen(meta)}, list);
}

/* A JSON object, to be freed: `own` but for `except`, and then any `carried` under its key. */
static wcast_status make_object(const wc_members *own, const wc_member *except,
                                const wc_members *carried, char **text) {
    size_t size = 0;
    FILE *out = open_memstream(text, &size);
    if (!out)
        return wc_fail_memory();
    fputc('{', out);
    wc_members_put(out, own, except);
    if (carried) {
        fprintf(out, "%s" QUOTED(CARRIED) ":{", own->count ? "," : "");
        wc_members_put(out, carried, NULL);
        fputc('}', out);
    }
    fputc('}', out);
    bool ok = !ferror(out);
    return fclose(out) == 0 && ok ? WCAST_OK : wc_fail_memory();
}

/* From a file to a version. */

static void leave_out(wc_metadata_warning *warn, const wc_member *entry, const char *reason) {
    char key[201];
    snprintf(key, sizeof key, "%.*s", (int)entry->key.size, entry->key.start);
    if (warn)
        warn(key, reason);
}

static int64_t read_step(const wc_member *entry, wc_metadata_warning *warn) {
    char text[24], *end = text;
    errno = 0;
    int64_t step = wc_unquote(entry->value, text, sizeof text) ? strtoll(text, &end, 10) : 0;
    if (end > text && !*end && errno == 0)
        return step;
    leave_out(warn, entry, "it is not a whole number of 64 bits");
    return 0;
}

static wcast_status read_own_meta(const wc_member *entry, char **meta, wc_metadata_warning *warn) {
    *meta = malloc(WCAST_MAX_META + 1);
    if (!*meta)
        return wc_fail_memory();
    if (!wc_unquote(entry->value, *meta, WCAST_MAX_META + 1) || wc_json_check(*meta) != WCAST_OK) {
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
    return compare(((const wc_member *)a)->position, ((const wc_member *)b)->position);
}

static int compare_keys(const wc_member *a, const wc_member *b) {
    int order = compare(a->key.size, b->key.size);
    return order ? order : memcmp(a->key.start, b->key.start, a->key.size);
}

static int by_key(const void *a, const void *b) {
    int order = compare_keys(a, b);
    return order ? order : by_position(a, b);
}

/* The bytes that a member takes, with its colon and a comma. */
static size_t size_of(const wc_member *entry) {
    return entry->key.size + entry->value.size + 2;
}

static int by_size(const void *a, const void *b) {
    int order = compare(size_of(a), size_of(b));
    return order ? order : by_position(a, b);
}

/* Keeps the foreign members: the strings that someone other than weightcast put in the file. Of a
 * repeated key it keeps the first. */
static void keep_foreign(wc_members *list, wc_metadata_warning *warn) {
    qsort(list->at, list->count, sizeof *list->at, by_key);
    size_t kept = 0;
    wc_member last = {0};
    for (size_t i = 0; i < list->count; i++) {
        wc_member entry = list->at[i];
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
static void keep_fitting(wc_members *list, size_t room, const char *reason,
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
static wcast_status carry(wc_members *list, char **meta, wc_metadata_warning *warn) {
    wc_members own = {0};
    /* The bytes that the meta takes without the members, less the comma that the last lacks. */
    size_t used =
        (*meta ? strlen(*meta) + strlen(",") : strlen("{}")) + strlen(QUOTED(CARRIED) ":{}") - 1;
    keep_foreign(list, warn);
    if (*meta && (read_meta(*meta, &own) != WCAST_OK || wc_members_find(&own, CARRIED)))
        keep_fitting(list, 0, NO_PLACE, warn);
    else
        keep_fitting(list, used < WCAST_MAX_META ? WCAST_MAX_META - used : 0, TOO_LARGE, warn);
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
                               wc_members *list, wc_metadata_warning *warn) {
    for (size_t i = 0; i < count; i++)
        if (files[i].metadata.size > 0 && *files[i].metadata.start == '{')
            WC_TRY(read_members(files[i].metadata, list));
    const wc_member *saved_step = wc_members_find(list, STEP),
                    *saved_meta = wc_members_find(list, META);
    found->step = saved_step ? read_step(saved_step, warn) : 0;
    if (saved_meta)
        WC_TRY(read_own_meta(saved_meta, &found->meta, warn));
    return list->count > 0 ? carry(list, &found->meta, warn) : WCAST_OK;
}

wcast_status wc_metadata_read(wc_metadata *found, const wc_safetensors *files, size_t count,
                              wc_metadata_warning *warn) {
    wc_members list = {0};
    *found = (wc_metadata){0};
    wcast_status status = read_files(found, files, count, &list, warn);
    free(list.at);
    return status;
}

/* From a folder to a version. */

/* Makes *meta anew from `own`, its members, with `json` under `name`. With NULL, or if that does
 * not fit, it has nothing under that name. */
static wcast_status replace_member(char **meta, const wc_members *own, const char *name,
                                   const char *json, const char **refusal) {
    char *rest = NULL, *joined = NULL;
    wcast_status status = make_object(own, wc_members_find(own, name), NULL, &rest);
    if (status == WCAST_OK && json &&
        asprintf(&joined, "%.*s%s\"%s\":%s}", (int)strlen(rest) - 1, rest,
                 strcmp(rest, "{}") == 0 ? "" : ",", name, json) < 0) {
        joined = NULL;
        status = wc_fail_memory();
    }
    if (joined && (strlen(joined) > WCAST_MAX_META || wc_json_check(joined) != WCAST_OK)) {
        *refusal = strlen(joined) > WCAST_MAX_META ? TOO_LARGE : "it is nested too deeply";
        free(joined);
        joined = NULL;
    }
    if (status == WCAST_OK && (joined || *meta)) {
        free(*meta);
        *meta = strdup(joined ? joined : rest);
        status = *meta ? WCAST_OK : wc_fail_memory();
    }
    free(joined);
    free(rest);
    return status;
}

static wcast_status add_config(char **meta, const char *folder, const char *name,
                               wc_metadata_warning *warn) {
    char path[PATH_MAX], key[64], damage[1024];
    WC_TRY(wc_hub_join(path, folder, name));
    const char *refusal = NULL;
    wc_config config;
    if (wc_config_read(&config, path) != WCAST_OK) {
        snprintf(damage, sizeof damage, "%s", wcast_last_error());
        refusal = damage;
    } else if (config.is_unfinished) {
        refusal = "a save into the folder was cut short";
    } else if (!config.json) {
        return WCAST_OK;
    }
    wc_members own = {0};
    wcast_status status = WCAST_OK;
    if (*meta && wc_members_read(&own, (wc_json_text){*meta, strlen(*meta)}) != WCAST_OK)
        refusal = NO_PLACE;
    else
        status = replace_member(meta, &own, name, refusal ? NULL : config.json, &refusal);
    snprintf(key, sizeof key, QUOTED("%s"), name);
    if (refusal && warn)
        warn(key, refusal);
    free(own.at);
    free(config.json);
    return status;
}

wcast_status wc_metadata_add_configs(wc_metadata *found, const wc_checkpoint *checkpoint,
                                     wc_metadata_warning *warn) {
    const char *folder = checkpoint->folder;
    if (!*folder)
        return WCAST_OK;
    if (checkpoint->is_adapter)
        return add_config(&found->meta, folder, WC_ADAPTER_CONFIG, warn);
    WC_TRY(add_config(&found->meta, folder, WC_MODEL_CONFIG, warn));
    return add_config(&found->meta, folder, WC_GENERATION_CONFIG, warn);
}

/* From a version to a file. */

/* Whether `carry` could have put these members under CARRIED. If not, the learner has used that key
 * for something of its own. */
static bool are_foreign(const wc_members *list) {
    for (size_t i = 0; i < list->count; i++)
        if (is_implied(&list->at[i]) || *list->at[i].value.start != '"')
            return false;
    return list->count > 0;
}

wcast_status wc_metadata_put(wc_json_writer *header, const wcast_version *version,
                             const char *meta) {
    wc_members own = {0}, foreign = {0};
    const wc_member *carried =
        meta && read_meta(meta, &own) == WCAST_OK ? wc_members_find(&own, CARRIED) : NULL;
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
    if (!wc_members_find(&foreign, FORMAT)) /* Hugging Face's loaders insist on one */
        wc_json_put_text(header, FORMAT, "pt");
    wc_json_put_text(header, VERSION, number);
    wc_json_put_text(header, STEP, step);
    if (meta)
        wc_json_put_text(header, META, meta);
    fputs(foreign.count ? "," : "", header->out);
    wc_members_put(header->out, &foreign, NULL);
    wc_json_close(header, '}');
    free(rest);
    free(foreign.at);
    free(own.at);
    return status;
}
