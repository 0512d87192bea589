/* Encodes and decodes a layout's table, and derives offsets from it. A table is a count, that many
 * rows, and the names one after another, each ending in NUL. */
#include "tensor/layout.h"

#include "base/util.h"

#include <assert.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

typedef struct row {
    uint32_t dtype, rank, flags, root;
    int64_t shape[WCAST_MAX_RANK];
} row;
static_assert(sizeof(row) == 80, "shared layout");

typedef struct table {
    uint64_t count;
    row rows[];
} table;

/* Every tensor is aligned to a cache line. Larger tensors get what cudaMalloc gives, so that cuBLAS
 * picks the same algorithm for a view of a slot as for the learner's own tensor. */
static uint64_t alignment_for(uint64_t size_bytes) {
    return size_bytes < 1024 ? 64 : 256;
}

static uint64_t hash_text(uint64_t hash, const char *text) {
    for (; *text; text++)
        hash = (hash ^ (unsigned char)*text) * 0x100000001b3U;
    return hash;
}

/* The bucket that holds the name, or the empty one where it belongs. */
static uint32_t *bucket_for(const wc_layout *layout, const char *prefix, const char *name) {
    size_t prefix_length = strlen(prefix);
    for (uint64_t at = wc_mix(hash_text(hash_text(1, prefix), name), 0);; at++) {
        uint32_t *bucket = &layout->buckets[at & layout->bucket_mask];
        if (*bucket == 0)
            return bucket;
        const char *found = layout->tensors[*bucket - 1].name;
        if (strncmp(found, prefix, prefix_length) == 0 && strcmp(found + prefix_length, name) == 0)
            return bucket;
    }
}

uint32_t wc_layout_find(const wc_layout *layout, const char *prefix, const char *name) {
    return *bucket_for(layout, prefix, name) - 1;
}

static bool alike(const wcast_tensor *a, const wcast_tensor *b) {
    return a->dtype == b->dtype && wc_tensor_same_shape(a, b);
}

static wcast_status add_tensor(wc_layout *layout, uint32_t index, const row *from,
                               const char *name) {
    wcast_tensor *tensor = &layout->tensors[index];
    *tensor = (wcast_tensor){.name = name,
                             .dtype = (wcast_dtype)from->dtype,
                             .rank = (int32_t)from->rank,
                             .shape = from->shape,
                             .flags = from->flags};
    WC_TRY(wc_tensor_check(tensor));
    uint32_t *bucket = bucket_for(layout, "", name);
    if (*bucket)
        return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\" is given twice", name);
    *bucket = index + 1;

    if (from->root != index) {
        if (from->root > index || !alike(tensor, &layout->tensors[from->root]))
            return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\" is tied to an unlike one", name);
        layout->locations[index] = layout->locations[from->root];
        return WCAST_OK;
    }
    uint64_t size_bytes = wcast_tensor_size(tensor);
    uint64_t offset = wc_round_up(layout->size_bytes, alignment_for(size_bytes));
    layout->locations[index] = (wc_location){offset, size_bytes, index};
    layout->size_bytes = offset + size_bytes;
    if (layout->size_bytes > WC_MAX_BYTES)
        return wc_fail(WCAST_ERR_LIMIT, "the tensors together are past the limit of 64 TiB");
    return WCAST_OK;
}

/* Derives everything else from layout->table. */
static wcast_status index_table(wc_layout *layout) {
    const table *flat = layout->table;
    size_t size_bytes = layout->table_size_bytes;
    if (size_bytes < sizeof *flat || flat->count > WCAST_MAX_TENSORS ||
        flat->count > (size_bytes - sizeof *flat) / sizeof(row))
        return wc_fail(WCAST_ERR_INVALID, "its count of tensors does not fit its size");
    layout->count = (uint32_t)flat->count;
    while (layout->bucket_mask < 2 * layout->count)
        layout->bucket_mask = 2 * layout->bucket_mask + 1;
    layout->tensors = calloc(layout->count + 1, sizeof *layout->tensors);
    layout->locations = calloc(layout->count + 1, sizeof *layout->locations);
    layout->buckets = calloc(layout->bucket_mask + 1, sizeof *layout->buckets);
    if (!layout->tensors || !layout->locations || !layout->buckets)
        return wc_fail_memory();

    const char *name = (const char *)(flat->rows + flat->count);
    const char *end = (const char *)flat + size_bytes;
    for (uint32_t i = 0; i < layout->count; i++) {
        const char *nul = memchr(name, '\0', (size_t)(end - name));
        if (!nul)
            return wc_fail(WCAST_ERR_INVALID, "a name runs past its end");
        WC_TRY(add_tensor(layout, i, &flat->rows[i], name));
        name = nul + 1;
    }
    layout->size_bytes = wc_round_up(layout->size_bytes ? layout->size_bytes : 1, 256);
    return WCAST_OK;
}

static int compare_for_ties(const void *left, const void *right) {
    const wcast_tensor *a = *(const wcast_tensor *const *)left;
    const wcast_tensor *b = *(const wcast_tensor *const *)right;
    int order = wc_tensor_compare_views(a, b);
    return order ? order : (a > b) - (a < b);
}

static wcast_status find_ties(const wcast_tensor *tensors, size_t count, row *rows) {
    const wcast_tensor **sorted = calloc(count + 1, sizeof(const wcast_tensor *));
    if (!sorted)
        return wc_fail_memory();
    for (size_t i = 0; i < count; i++)
        sorted[i] = &tensors[i];
    qsort(sorted, count, sizeof(const wcast_tensor *), compare_for_ties);
    for (size_t i = 1; i < count; i++) {
        const wcast_tensor *earlier = sorted[i - 1], *later = sorted[i];
        if (later->data && wc_tensor_elements(later) > 0 && earlier->flags == later->flags &&
            !(later->flags & WCAST_TENSOR_UNTIED) &&
            rows[earlier - tensors].dtype == rows[later - tensors].dtype &&
            wc_tensor_compare_views(earlier, later) == 0)
            rows[later - tensors].root = rows[earlier - tensors].root;
    }
    free(sorted);
    return WCAST_OK;
}

/* In which types floats are stored. */
typedef struct storage {
    wcast_dtype dtype;
    const wcast_dtype_rule *rules;
    size_t rule_count;
} storage;

static bool matches(const wcast_dtype_rule *rule, const wcast_tensor *tensor) {
    return fnmatch(rule->pattern, tensor->name, 0) == 0;
}

static wcast_dtype stored_dtype(const storage *how, const wcast_tensor *tensor) {
    size_t i = 0;
    while (i < how->rule_count && !matches(&how->rules[i], tensor))
        i++;
    wcast_dtype dtype = i < how->rule_count ? how->rules[i].dtype : how->dtype;
    return dtype && wc_tensor_is_adjustable(tensor) ? dtype : tensor->dtype;
}

static wcast_status check_dtype(wcast_dtype dtype) {
    if (dtype == WCAST_DTYPE_NONE || wc_dtype_casts(dtype))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID,
                   "floats can be stored only as float64, float32, float16 or bfloat16");
}

static wcast_status check_rule(const wcast_dtype_rule *rule, const wcast_tensor *tensors,
                               size_t count) {
    WC_REQUIRE(rule->pattern);
    WC_TRY(wc_about(check_dtype(rule->dtype), "dtype pattern", rule->pattern));
    for (size_t i = 0; i < count; i++)
        if (matches(rule, &tensors[i]))
            return WCAST_OK;
    return wc_fail(WCAST_ERR_INVALID,
                   "dtype pattern \"%.200s\" matches no tensor; it must match a whole name, such "
                   "as \"%.200s\"",
                   rule->pattern, count ? tensors[0].name : "");
}

static wcast_status encode(wc_layout *layout, const wcast_tensor *tensors, size_t count,
                           const storage *how) {
    layout->table_size_bytes = sizeof(table) + count * sizeof(row);
    for (size_t i = 0; i < count; i++)
        layout->table_size_bytes += strlen(tensors[i].name) + 1;
    table *flat = layout->table = calloc(1, layout->table_size_bytes);
    if (!flat)
        return wc_fail_memory();
    flat->count = count;
    char *names = (char *)(flat->rows + count);
    for (uint32_t i = 0; i < count; i++) {
        const wcast_tensor *tensor = &tensors[i];
        flat->rows[i] = (row){stored_dtype(how, tensor),
                              (uint32_t)tensor->rank,
                              tensor->flags & ~WCAST_TENSOR_UNTIED,
                              i,
                              {0}};
        for (int axis = 0; axis < tensor->rank; axis++)
            flat->rows[i].shape[axis] = tensor->shape[axis];
        names = stpcpy(names, tensor->name) + 1;
    }
    return find_ties(tensors, count, flat->rows);
}

wcast_status wc_layout_create(wc_layout *layout, const wcast_tensor *tensors, size_t count,
                              wcast_dtype dtype) {
    return wc_layout_create_by_rules(layout, tensors, count, dtype, NULL, 0);
}

wcast_status wc_layout_create_by_rules(wc_layout *layout, const wcast_tensor *tensors, size_t count,
                                       wcast_dtype dtype, const wcast_dtype_rule *rules,
                                       size_t rule_count) {
    *layout = (wc_layout){0};
    WC_REQUIRE(rules || rule_count == 0);
    WC_TRY(wc_tensors_check(tensors, count));
    WC_TRY(check_dtype(dtype));
    for (size_t i = 0; i < rule_count; i++)
        WC_TRY(check_rule(&rules[i], tensors, count));
    wcast_status status = encode(layout, tensors, count, &(storage){dtype, rules, rule_count});
    if (status == WCAST_OK)
        status = index_table(layout);
    if (status != WCAST_OK)
        wc_layout_free(layout);
    return status;
}

wcast_status wc_layout_create_untied(wc_layout *layout, const wcast_tensor *tensors, size_t count) {
    WC_TRY(wc_tensors_check(tensors, count));
    wcast_tensor *bare = calloc(count + 1, sizeof *bare);
    if (!bare)
        return wc_fail_memory();
    for (size_t i = 0; i < count; i++)
        bare[i] = (wcast_tensor){.name = tensors[i].name,
                                 .dtype = tensors[i].dtype,
                                 .rank = tensors[i].rank,
                                 .shape = tensors[i].shape};
    wcast_status status = wc_layout_create(layout, bare, count, WCAST_DTYPE_NONE);
    free(bare);
    return status;
}

wcast_status wc_layout_decode(wc_layout *layout, const void *flat, size_t size_bytes) {
    *layout = (wc_layout){.table = malloc(size_bytes + 1), .table_size_bytes = size_bytes};
    if (!layout->table)
        return wc_fail_memory();
    memcpy(layout->table, flat, size_bytes);
    wcast_status status = index_table(layout);
    if (status != WCAST_OK)
        wc_layout_free(layout);
    if (status == WCAST_OK || status == WCAST_ERR_NO_MEMORY)
        return status;
    return wc_fail(WCAST_ERR_REFUSED, "the table of tensors is damaged: %s", wcast_last_error());
}

void wc_layout_free(wc_layout *layout) {
    free(layout->tensors);
    free(layout->locations);
    free(layout->buckets);
    free(layout->table);
    *layout = (wc_layout){0};
}

bool wc_layout_identical(const wc_layout *a, const wc_layout *b) {
    return a->table_size_bytes == b->table_size_bytes &&
           memcmp(a->table, b->table, a->table_size_bytes) == 0;
}

wcast_status wc_layout_match(const wc_layout *before, const wc_layout *now) {
    for (uint32_t i = 0; i < before->count; i++) {
        const wcast_tensor *old = &before->tensors[i];
        uint32_t found = wc_layout_find(now, "", old->name);
        if (found == WC_NO_TENSOR)
            return wc_fail(WCAST_ERR_MISMATCH, "tensor \"%.200s\" is gone", old->name);
        if (!alike(old, &now->tensors[found]))
            return wc_fail(WCAST_ERR_MISMATCH, "tensor \"%.200s\" was %s and is now %s", old->name,
                           wc_tensor_format(old).text, wc_tensor_format(&now->tensors[found]).text);
    }
    for (uint32_t i = 0; now->count != before->count && i < now->count; i++)
        if (wc_layout_find(before, "", now->tensors[i].name) == WC_NO_TENSOR)
            return wc_fail(WCAST_ERR_MISMATCH, "tensor \"%.200s\" is new", now->tensors[i].name);
    return WCAST_OK;
}

wcast_tensor wc_layout_tensor(const wc_layout *layout, uint32_t index, size_t prefix_length,
                              char *slot, wcast_device device) {
    wcast_tensor tensor = layout->tensors[index];
    tensor.name += prefix_length;
    tensor.data = slot ? slot + layout->locations[index].offset : NULL;
    tensor.device = device;
    return tensor;
}

size_t wc_layout_describe(const wc_layout *layout, const char *prefix, char *slot,
                          wcast_device device, wcast_tensor *tensors) {
    size_t count = 0, prefix_length = strlen(prefix);
    for (uint32_t i = 0; i < layout->count; i++)
        if (strncmp(layout->tensors[i].name, prefix, prefix_length) == 0)
            tensors[count++] = wc_layout_tensor(layout, i, prefix_length, slot, device);
    return count;
}

bool wc_layout_next_span(const wc_layout *layout, const uint8_t *selection, uint8_t action,
                         wc_span *span) {
    span->size_bytes = 0;
    for (; span->next < layout->count; span->next++) {
        const wc_location *location = &layout->locations[span->next];
        if (location->root != span->next || location->size_bytes == 0)
            continue;
        if (selection[span->next] == action) {
            if (span->size_bytes == 0)
                span->offset = location->offset;
            span->size_bytes = location->offset + location->size_bytes - span->offset;
        } else if (span->size_bytes > 0) {
            break;
        }
    }
    return span->size_bytes > 0;
}
