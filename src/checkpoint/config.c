/* Reads, edits and writes a configuration. Its keys and values stay as they are spelt. */
#include "checkpoint/config.h"

#include "checkpoint/mapped_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NOTICE "A `weightcast save` into this folder was cut short. Save again.\n"
#define WEIGHTS_KEY "transformers_weights"

/* The length of the string that begins at `at`, with its quotes, or else 1. */
static size_t token_length(const char *at) {
    if (*at != '"')
        return 1;
    size_t length = 1;
    while (at[length] && at[length] != '"')
        length += at[length] == '\\' && at[length + 1] ? 2 : 1;
    return length + (at[length] == '"');
}

/* Python writes an infinity as a word that JSON lacks. It reads this number back as the same. */
static void replace_infinities(char *text) {
    static const char number[] = {'1', 'e', '9', '9', '9', '9', '9', '9'};
    for (char *at = text; *at; at += token_length(at))
        if (strncmp(at, "Infinity", sizeof number) == 0)
            memcpy(at, number, sizeof number);
}

static void remove_white_space(char *json) {
    char *kept = json;
    for (size_t length; *json; json += length) {
        length = token_length(json);
        if (!strchr(" \t\r\n", *json))
            kept = (char *)memmove(kept, json, length) + length;
    }
    *kept = '\0';
}

wcast_status wc_config_parse(wc_config *config, wc_json_text text) {
    *config = (wc_config){0};
    char *json = strndup(text.start, text.size);
    if (!json)
        return wc_fail_memory();
    replace_infinities(json);
    wcast_status status = wc_json_check(json);
    remove_white_space(json);
    if (status == WCAST_OK && *json == '{') {
        config->json = json;
        return WCAST_OK;
    }
    free(json);
    return wc_fail(WCAST_ERR_REFUSED, "%s",
                   status == WCAST_OK ? "it is not a JSON object" : wcast_last_error());
}

wcast_status wc_config_read(wc_config *config, const char *path) {
    *config = (wc_config){0};
    if (access(path, F_OK) != 0 && (errno == ENOENT || errno == ENOTDIR))
        return WCAST_OK;
    wc_mapped_file file;
    WC_TRY(wc_about_path(wc_mapped_file_open(&file, path), path));
    size_t skipped = strlen(NOTICE);
    if (file.size < skipped || memcmp(file.bytes, NOTICE, skipped) != 0)
        skipped = 0;
    wcast_status status =
        wc_config_parse(config, (wc_json_text){file.bytes + skipped, file.size - skipped});
    config->is_unfinished = status == WCAST_OK && skipped > 0;
    wc_mapped_file_close(&file);
    return wc_about_path(status, path);
}

static wc_json_text text_of(const char *json) {
    return (wc_json_text){json, strlen(json)};
}

/* The value that a JSON object has under a key, or else an empty text. `json` may be any value, or
 * NULL. */
static wcast_status find_value(wc_json_text *value, const char *json, const char *key) {
    *value = text_of("");
    if (!json || json[strspn(json, " \t\r\n")] != '{')
        return WCAST_OK;
    wc_members list = {0};
    wcast_status status = wc_members_read(&list, text_of(json));
    const wc_member *found = wc_members_find(&list, key);
    if (found)
        *value = found->value;
    free(list.at);
    return status;
}

wcast_status wc_config_from_meta(wc_config *config, const char *meta, const char *name) {
    *config = (wc_config){0};
    wc_json_text value;
    WC_TRY(find_value(&value, meta, name));
    return *value.start == '{' ? wc_config_parse(config, value) : WCAST_OK;
}

static void put_indented(FILE *out, const char *json) {
    int depth = 0;
    for (size_t length; *json; json += length) {
        bool opens = strchr("{[", *json), is_empty = opens && strchr("}]", json[1]);
        length = is_empty ? 2 : token_length(json);
        if (strchr("}]", *json))
            fprintf(out, "\n%*s", 2 * --depth, "");
        fwrite(json, 1, length, out);
        if (*json == ':')
            fputc(' ', out);
        if (*json == ',' || (opens && !is_empty))
            fprintf(out, "\n%*s", 2 * (depth += opens), "");
    }
    fputc('\n', out);
}

wcast_status wc_config_write(const wc_config *config, int fd) {
    char *text = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&text, &size);
    if (!out)
        return wc_fail_memory();
    fputs(config->is_unfinished ? NOTICE : "", out);
    put_indented(out, config->json);
    bool ok = !ferror(out);
    wcast_status status = fclose(out) == 0 && ok ? WCAST_OK : wc_fail_memory();
    if (status == WCAST_OK && dprintf(fd, "%s", text) < 0)
        status = wc_fail_errno("cannot write");
    free(text);
    return status;
}

wcast_status wc_config_weights(const wc_config *config, char name[PATH_MAX]) {
    wc_json_text value;
    WC_TRY(find_value(&value, config->json, WEIGHTS_KEY));
    if (!wc_unquote(value, name, PATH_MAX))
        *name = '\0';
    return WCAST_OK;
}

/* The dtypes that a loader casts a model to, the widest first. */
static const wcast_dtype floats[] = {WCAST_FLOAT64, WCAST_FLOAT32, WCAST_BFLOAT16, WCAST_FLOAT16};
enum { FLOAT64, FLOAT32, BFLOAT16, FLOAT16, FLOAT_COUNT };

wc_float_bytes wc_float_bytes_of(const wcast_tensor *tensors, size_t count) {
    wc_float_bytes bytes = {0};
    for (size_t i = 0; i < count; i++)
        for (size_t kind = 0; kind < FLOAT_COUNT; kind++)
            if (tensors[i].dtype == floats[kind]) {
                bytes.of[kind] += wcast_tensor_size(&tensors[i]);
                bytes.total += wcast_tensor_size(&tensors[i]);
            }
    return bytes;
}

/* The place in `floats` of the dtype that a value names, or FLOAT_COUNT. */
static size_t float_named(wc_json_text value) {
    char name[16];
    size_t i = wc_unquote(value, name, sizeof name) ? 0 : FLOAT_COUNT;
    while (i < FLOAT_COUNT && strcmp(name, wcast_dtype_name(floats[i])) != 0)
        i++;
    return i;
}

/* Releases of transformers before 4.56 call it torch_dtype. */
static bool is_dtype(const wc_member *entry) {
    return wc_is_spelt(entry->key, "\"dtype\"") || wc_is_spelt(entry->key, "\"torch_dtype\"");
}

typedef struct dtype_edit {
    const char *name; /* NULL to leave the dtype as it is */
    bool is_added;    /* else it only replaces those that are there */
} dtype_edit;

/* Some models keep a few tensors wider than the dtype that they state, and their loaders know
 * which. Quantised models do so with their scales. So a configuration that came with the tensors,
 * or is a quantised model's, stands if most of their bytes have its dtype. Any other gets the
 * narrowest dtype that holds every value. */
static dtype_edit choose_dtype(const wc_members *config, bool is_own, const wc_float_bytes *bytes) {
    size_t total = bytes->total, widest = 0, stated = FLOAT_COUNT;
    for (size_t i = 0; i < config->count; i++)
        if (stated == FLOAT_COUNT && is_dtype(&config->at[i]))
            stated = float_named(config->at[i].value);
    bool is_trusted = is_own || wc_members_find(config, "quantization_config");
    if (total == 0 || (is_trusted && stated < FLOAT_COUNT && bytes->of[stated] > total / 2))
        return (dtype_edit){0};
    while (bytes->of[widest] == 0)
        widest++;
    /* Told nothing, a loader takes the first tensor's dtype, which is right if all have it. */
    bool is_mixed = bytes->of[widest] < total;
    return (dtype_edit){wcast_dtype_name(floats[is_mixed && widest == BFLOAT16 ? FLOAT32 : widest]),
                        is_mixed && stated == FLOAT_COUNT};
}

/* The parts of a model, such as its "text_config", state their dtypes too. */
static bool is_part(const wc_member *entry) {
    static const char ending[] = "_config\"";
    size_t length = strlen(ending);
    return *entry->value.start == '{' && entry->key.size > length &&
           memcmp(entry->key.start + entry->key.size - length, ending, length) == 0 &&
           !wc_is_spelt(entry->key, "\"quantization_config\"");
}

static wcast_status put_fitted(FILE *out, wc_json_text object, dtype_edit dtype) {
    wc_members list = {0};
    wcast_status status = wc_members_read(&list, object);
    const char *comma = "";
    fputc('{', out);
    for (size_t i = 0; status == WCAST_OK && i < list.count; i++) {
        const wc_member *entry = &list.at[i];
        if (wc_is_spelt(entry->key, "\"" WEIGHTS_KEY "\"") || (dtype.is_added && is_dtype(entry)))
            continue;
        fprintf(out, "%s%.*s:", comma, (int)entry->key.size, entry->key.start);
        comma = ",";
        if (dtype.name && is_dtype(entry) && float_named(entry->value) < FLOAT_COUNT)
            fprintf(out, "\"%s\"", dtype.name);
        else if (is_part(entry))
            status = put_fitted(out, entry->value, (dtype_edit){dtype.name, false});
        else
            fwrite(entry->value.start, 1, entry->value.size, out);
    }
    if (dtype.is_added)
        fprintf(out, "%s\"dtype\":\"%s\"", comma, dtype.name);
    fputc('}', out);
    free(list.at);
    return status;
}

wcast_status wc_config_fit(wc_config *fitted, const wc_config *config, bool is_own,
                           const wc_float_bytes *bytes) {
    *fitted = (wc_config){0};
    size_t size = 0;
    FILE *out = open_memstream(&fitted->json, &size);
    if (!out)
        return wc_fail_memory();
    wc_members list = {0};
    wcast_status status = wc_members_read(&list, text_of(config->json));
    if (status == WCAST_OK)
        status = put_fitted(out, text_of(config->json), choose_dtype(&list, is_own, bytes));
    free(list.at);
    bool ok = !ferror(out);
    return fclose(out) == 0 && ok ? status : wc_fail_memory();
}
