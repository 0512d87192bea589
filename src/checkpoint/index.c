/* Parses and validates an index. Nothing in it is trusted, and time and memory grow only with its
 * size. */
#include "checkpoint/index.h"

#include "base/json_scanner.h"
#include "base/util.h"
#include "checkpoint/mapped_file.h"

#include <stdlib.h>
#include <string.h>
#include <weightcast/tensor.h>

typedef struct parser {
    wc_index *index;
    size_t capacity; /* of index->rows */
    char *next_name; /* in index->names, which has room for any names that the JSON can spell */
} parser;

static wcast_status read_name(wc_json_scanner *scanner, parser *state, const char **name) {
    size_t length = 0;
    *name = state->next_name;
    WC_TRY(wc_json_scan_string(scanner, state->next_name, SIZE_MAX, &length));
    state->next_name += length + 1;
    if (strlen(*name) != length)
        return wc_fail(WCAST_ERR_REFUSED, "the name \"%.200s...\" contains a NUL", *name);
    return WCAST_OK;
}

bool wc_leaves_folder(const char *path) {
    for (const char *dots = path; (dots = strstr(dots, "..")); dots += 2)
        if ((dots == path || dots[-1] == '/') && (dots[2] == '/' || dots[2] == '\0'))
            return true;
    return *path == '/';
}

static wcast_status append(parser *state, wc_index_row row) {
    wc_index *index = state->index;
    if (index->count == WCAST_MAX_TENSORS)
        return wc_fail(WCAST_ERR_LIMIT, "it has more than %d tensors, which is the limit",
                       WCAST_MAX_TENSORS);
    WC_TRY(wc_reserve_items((void *)&index->rows, &state->capacity, index->count + 1, sizeof row));
    index->rows[index->count++] = row;
    return WCAST_OK;
}

static wcast_status read_row(wc_json_scanner *scanner, void *state) {
    wc_index_row row;
    WC_TRY(read_name(scanner, state, &row.tensor));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
    WC_TRY(read_name(scanner, state, &row.shard));
    if (!*row.shard)
        return wc_fail(WCAST_ERR_REFUSED, "tensor \"%.200s\": its shard has no name", row.tensor);
    if (wc_leaves_folder(row.shard))
        return wc_fail(WCAST_ERR_REFUSED,
                       "tensor \"%.200s\": its shard \"%.200s\" is outside the folder", row.tensor,
                       row.shard);
    return append(state, row);
}

static wcast_status read_field(wc_json_scanner *scanner, void *state) {
    const char *key = NULL;
    WC_TRY(read_name(scanner, state, &key));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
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

static wcast_status sort_rows(wc_index *index) {
    if (index->count == 0)
        return wc_fail(WCAST_ERR_REFUSED, "it has no \"weight_map\" with tensors in it");
    qsort(index->rows, index->count, sizeof *index->rows, by_tensor);
    for (size_t i = 1; i < index->count; i++)
        if (by_tensor(&index->rows[i - 1], &index->rows[i]) == 0)
            return wc_fail(WCAST_ERR_REFUSED, "tensor \"%.200s\" is in it twice",
                           index->rows[i].tensor);
    qsort(index->rows, index->count, sizeof *index->rows, by_shard);
    return WCAST_OK;
}

static wcast_status read_index(wc_index *index, const char *bytes, size_t size) {
    static const char byte_order_mark[3] = {'\xef', '\xbb', '\xbf'};
    if (memchr(bytes, '\0', size))
        return wc_fail(WCAST_ERR_REFUSED,
                       "it is not UTF-8 text; if it is UTF-16, save it as UTF-8");
    wc_json_scanner scanner = wc_json_scanner_of((wc_json_text){bytes, size}, "index");
    if (size >= 3 && memcmp(bytes, byte_order_mark, 3) == 0)
        scanner.at += 3;
    index->names = malloc(size + 1);
    if (!index->names)
        return wc_fail_memory();
    parser state = {index, 0, index->names};
    WC_TRY(wc_json_scan_items(&scanner, '{', read_field, &state));
    WC_TRY(wc_json_scan_end(&scanner));
    return sort_rows(index);
}

wcast_status wc_index_parse(wc_index *index, const char *bytes, size_t size) {
    *index = (wc_index){0};
    wcast_status status = read_index(index, bytes, size);
    if (status != WCAST_OK)
        wc_index_close(index);
    return status;
}

wcast_status wc_index_open(wc_index *index, const char *path) {
    *index = (wc_index){0};
    wc_mapped_file file;
    wcast_status status = wc_mapped_file_open(&file, path);
    if (status == WCAST_OK)
        status = wc_index_parse(index, file.bytes, file.size);
    wc_mapped_file_close(&file);
    return wc_about_path(status, path);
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
