/* Parses and validates an index. Nothing in it is trusted, and time and memory grow only with its
 * size. */
#include "checkpoint/index.h"

#include <stdlib.h>
#include <string.h>
#include <weightcast/tensor.h>

#include "checkpoint/mapped_file.h"
#include "checkpoint/scanner.h"

typedef struct parser {
    wc_index *index;
    size_t capacity; /* of index->rows */
    char *next_name; /* in index->names, which has room for any names that the JSON can spell */
} parser;

static bool read_name(wc_json_scanner *scanner, parser *state, const char **name) {
    size_t length = 0;
    *name = state->next_name;
    if (!wc_json_scan_string(scanner, state->next_name, SIZE_MAX, &length))
        return false;
    state->next_name += length + 1;
    return strlen(*name) == length || cli_fail("the name \"%.200s...\" contains a NUL", *name);
}

/* Only the spelling counts: the hub's cache makes every shard a link to another folder. */
static bool leaves_folder(const char *path) {
    for (const char *dots = path; (dots = strstr(dots, "..")); dots += 2)
        if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || dots[2] == '\0'))
            return true;
    return *path == '/';
}

static bool append(parser *state, wc_index_row row) {
    wc_index *index = state->index;
    if (index->count == WCAST_MAX_TENSORS)
        return cli_fail("it has more than %d tensors, which is the limit", WCAST_MAX_TENSORS);
    if (index->count == state->capacity) {
        state->capacity = state->capacity ? 2 * state->capacity : 64;
        wc_index_row *grown = realloc(index->rows, state->capacity * sizeof *grown);
        if (!grown)
            return cli_fail_memory();
        index->rows = grown;
    }
    index->rows[index->count++] = row;
    return true;
}

static bool read_row(wc_json_scanner *scanner, void *state) {
    wc_index_row row;
    if (!read_name(scanner, state, &row.tensor) || !wc_json_scan_expect(scanner, ':') ||
        !read_name(scanner, state, &row.shard))
        return false;
    if (!*row.shard)
        return cli_fail("tensor \"%.200s\": its shard has no name", row.tensor);
    if (leaves_folder(row.shard))
        return cli_fail("tensor \"%.200s\": its shard \"%.200s\" is outside the folder", row.tensor,
                        row.shard);
    return append(state, row);
}

static bool read_field(wc_json_scanner *scanner, void *state) {
    const char *key = NULL;
    if (!read_name(scanner, state, &key) || !wc_json_scan_expect(scanner, ':'))
        return false;
    return strcmp(key, "weight_map") == 0 ? wc_json_scan_items(scanner, '{', read_row, state)
                                          : wc_json_scan_skip(scanner);
}

static int by_tensor(const void *a, const void *b) {
    return strcmp(((const wc_index_row *)a)->tensor, ((const wc_index_row *)b)->tensor);
}

static int by_shard(const void *a, const void *b) {
    int order = strcmp(((const wc_index_row *)a)->shard, ((const wc_index_row *)b)->shard);
    return order ? order : by_tensor(a, b);
}

static bool sort_rows(wc_index *index) {
    if (index->count == 0)
        return cli_fail("it has no \"weight_map\" with tensors in it");
    qsort(index->rows, index->count, sizeof *index->rows, by_tensor);
    for (size_t i = 1; i < index->count; i++)
        if (by_tensor(&index->rows[i - 1], &index->rows[i]) == 0)
            return cli_fail("tensor \"%.200s\" is in it twice", index->rows[i].tensor);
    qsort(index->rows, index->count, sizeof *index->rows, by_shard);
    return true;
}

bool wc_index_parse(wc_index *index, const char *bytes, size_t size) {
    static const char byte_order_mark[3] = {'\xef', '\xbb', '\xbf'};
    *index = (wc_index){0};
    if (memchr(bytes, '\0', size))
        return cli_fail("it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
    wc_json_scanner scanner = {bytes, bytes, bytes + size, "index"};
    if (size >= 3 && memcmp(bytes, byte_order_mark, 3) == 0)
        scanner.at += 3;
    index->names = malloc(size + 1);
    parser state = {index, 0, index->names};
    bool ok = (index->names || cli_fail_memory()) &&
              wc_json_scan_items(&scanner, '{', read_field, &state) && wc_json_scan_end(&scanner) &&
              sort_rows(index);
    if (!ok)
        wc_index_close(index);
    return ok;
}

bool wc_index_open(wc_index *index, const char *path) {
    *index = (wc_index){0};
    wc_mapped_file file;
    bool ok = wc_mapped_file_open(&file, path) && wc_index_parse(index, file.bytes, file.size);
    wc_mapped_file_close(&file);
    return ok || cli_fail("%s: %s", path, cli_error());
}

void wc_index_close(wc_index *index) {
    free(index->rows);
    free(index->names);
    *index = (wc_index){0};
}

size_t wc_index_count_in_shard(const wc_index *index, size_t row) {
    size_t end = row + 1;
    while (end < index->count && strcmp(index->rows[end].shard, index->rows[row].shard) == 0)
        end++;
    return end - row;
}

const wc_index_row *wc_index_find(const wc_index *index, const char *shard, const char *tensor) {
    return bsearch(&(wc_index_row){tensor, shard}, index->rows, index->count, sizeof *index->rows,
                   by_shard);
}
