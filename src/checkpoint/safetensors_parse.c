/* Parses and validates a safetensors header. Nothing in the file is trusted, and time and memory
 * grow only with the header's size. */
#include "checkpoint/safetensors.h"

#include "base/util.h"

#include <endian.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct counts {
    int64_t values[WCAST_MAX_RANK];
    int32_t length;
} counts;

typedef struct wc_safetensors_entry {
    const char *name;
    counts shape;
    int64_t begin, end;
    wcast_dtype dtype;
} entry;

typedef struct parser {
    wc_safetensors *file;
    size_t capacity; /* of file->entries */
    char *next_name; /* in file->names, which has room for any names that the header can spell */
} parser;

/* What people pass by mistake, by its first bytes. */
#define CONVERT "; convert it with safetensors.torch.save_file"
static const struct {
    const char *start, *what;
} other_formats[] = {
    {"version https://git-lfs", "a Git LFS pointer; fetch the real file with `git lfs pull`"},
    {"PK\3\4", "a zip archive, such as a PyTorch .bin or .pt checkpoint" CONVERT},
    {"\x80\2", "a pickle, such as an old PyTorch .bin or .pt checkpoint" CONVERT},
    {"\x80\3", "a pickle" CONVERT},
    {"\x80\4", "a pickle" CONVERT},
    {"\x80\5", "a pickle" CONVERT},
    {"GGUF", "a GGUF model"},
    {"\x89HDF", "an HDF5 file, such as a Keras model"},
    {"\x93NUMPY", "a NumPy array"},
    {"\x1f\x8b", "compressed; unpack it with gunzip"},
    {"\x28\xb5\x2f\xfd", "compressed; unpack it with unzstd"},
    {"<!", "a web page; download the file itself, from a link with /resolve/ and not /blob/"},
    {"<html", "a web page; download the file itself"},
    {"{", "JSON, such as a config; name the model's folder, or a .safetensors file"},
};

static wcast_status explain_other_format(const char *bytes, size_t size) {
    if (size == 0)
        return wc_fail(WCAST_ERR_REFUSED, "the file is empty");
    for (size_t i = 0; i < sizeof other_formats / sizeof *other_formats; i++) {
        size_t length = strlen(other_formats[i].start);
        if (size >= length && memcmp(bytes, other_formats[i].start, length) == 0)
            return wc_fail(WCAST_ERR_REFUSED, "not a safetensors file: it is %s",
                           other_formats[i].what);
    }
    if (size <= WC_SAFETENSORS_PREFIX)
        return wc_fail(WCAST_ERR_REFUSED,
                       "truncated, or not a safetensors file: it has only %zu bytes", size);
    return wc_fail(WCAST_ERR_REFUSED,
                   "not a safetensors file: it does not begin with a length and a JSON header");
}

/* A real length may begin with the same bytes as another format does, so the other formats are
 * tried only if the file does not start like safetensors. */
static wcast_status find_header(const char *bytes, size_t size, wc_json_scanner *header) {
    if (size <= WC_SAFETENSORS_PREFIX)
        return explain_other_format(bytes, size);
    uint64_t length = 0;
    memcpy(&length, bytes, sizeof length);
    length = le64toh(length);
    const char *start = bytes + WC_SAFETENSORS_PREFIX;
    wc_json_scanner rest =
        wc_json_scanner_of((wc_json_text){start, size - WC_SAFETENSORS_PREFIX}, "header");
    if (length > UINT32_MAX || !(wc_json_scan_try(&rest, '{') || rest.at == rest.end))
        return explain_other_format(bytes, size);
    if (length > WC_SAFETENSORS_MAX_HEADER)
        return wc_fail(WCAST_ERR_REFUSED,
                       "its header has %" PRIu64 " bytes, and the format's limit is %d", length,
                       WC_SAFETENSORS_MAX_HEADER);
    if (length > size - WC_SAFETENSORS_PREFIX)
        return wc_fail(WCAST_ERR_REFUSED,
                       "truncated: the header alone needs %" PRIu64 " bytes, and the file has %zu",
                       length + WC_SAFETENSORS_PREFIX, size);
    *header = wc_json_scanner_of((wc_json_text){start, length}, "header");
    return WCAST_OK;
}

static wcast_status read_count(wc_json_scanner *scanner, void *context) {
    counts *list = context;
    if (list->length == WCAST_MAX_RANK)
        return wc_fail(WCAST_ERR_LIMIT, "it has more than %d dimensions, which is the limit",
                       WCAST_MAX_RANK);
    return wc_json_scan_count(scanner, &list->values[list->length++]);
}

static wcast_status read_counts(wc_json_scanner *scanner, counts *list) {
    list->length = 0;
    return wc_json_scan_items(scanner, '[', read_count, list);
}

static wcast_status read_offsets(wc_json_scanner *scanner, entry *tensor) {
    WC_TRY(wc_json_scan_expect(scanner, '['));
    WC_TRY(wc_json_scan_count(scanner, &tensor->begin));
    WC_TRY(wc_json_scan_expect(scanner, ','));
    WC_TRY(wc_json_scan_count(scanner, &tensor->end));
    return wc_json_scan_expect(scanner, ']');
}

/* Reads a key or a dtype. One too long for the format, or with a NUL, matches nothing. */
enum { WORD_SIZE = 32 };
static wcast_status read_word(wc_json_scanner *scanner, char word[WORD_SIZE]) {
    size_t length = 0;
    WC_TRY(wc_json_scan_string(scanner, word, WORD_SIZE - 3, &length));
    if (strlen(word) != length)
        memcpy(word + strlen(word), "...", 4);
    return WCAST_OK;
}

static wcast_status read_dtype(wc_json_scanner *scanner, entry *tensor) {
    char name[WORD_SIZE];
    WC_TRY(read_word(scanner, name));
    tensor->dtype = wc_safetensors_dtype(name);
    if (tensor->dtype == WCAST_DTYPE_NONE)
        return wc_fail(WCAST_ERR_REFUSED, "its dtype %s is not supported", name);
    return WCAST_OK;
}

static wcast_status read_field(wc_json_scanner *scanner, void *context) {
    entry *tensor = context;
    char key[WORD_SIZE];
    WC_TRY(read_word(scanner, key));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
    if (strcmp(key, "dtype") == 0)
        return read_dtype(scanner, tensor);
    if (strcmp(key, "shape") == 0)
        return read_counts(scanner, &tensor->shape);
    if (strcmp(key, "data_offsets") == 0)
        return read_offsets(scanner, tensor);
    return wc_json_scan_skip(scanner);
}

static wcast_status count_elements(entry *tensor) {
    int64_t packing = wc_safetensors_packing(tensor->dtype);
    if (packing == 1)
        return WCAST_OK;
    int32_t last = tensor->shape.length - 1;
    if (last < 0 || tensor->shape.values[last] % packing != 0)
        return wc_fail(WCAST_ERR_REFUSED, "its last dimension does not end on a byte");
    tensor->shape.values[last] /= packing;
    return WCAST_OK;
}

static wcast_status finish_entry(entry *tensor) {
    if (tensor->dtype == WCAST_DTYPE_NONE || tensor->shape.length < 0 || tensor->end < 0)
        return wc_fail(WCAST_ERR_REFUSED, "it needs a dtype, a shape and data_offsets");
    WC_TRY(count_elements(tensor));
    int64_t size = (int64_t)wcast_dtype_size(tensor->dtype);
    for (int32_t i = 0; i < tensor->shape.length; i++)
        if (__builtin_mul_overflow(size, tensor->shape.values[i], &size))
            return wc_fail(WCAST_ERR_REFUSED, "its size overflows");
    if (size != tensor->end - tensor->begin)
        return wc_fail(WCAST_ERR_REFUSED,
                       "its dtype and shape need %" PRId64
                       " bytes, and its data_offsets span %" PRId64,
                       size, tensor->end - tensor->begin);
    return WCAST_OK;
}

static wcast_status append(parser *state, const entry *tensor) {
    wc_safetensors *file = state->file;
    if (file->count == WCAST_MAX_TENSORS)
        return wc_fail(WCAST_ERR_LIMIT, "it has more than %d tensors, which is the limit",
                       WCAST_MAX_TENSORS);
    WC_TRY(wc_reserve_items((void *)&file->entries, &state->capacity, file->count + 1,
                            sizeof *tensor));
    file->entries[file->count++] = *tensor;
    return WCAST_OK;
}

static wcast_status read_entry(wc_json_scanner *scanner, void *context) {
    parser *state = context;
    char *name = state->next_name;
    size_t length = 0;
    WC_TRY(wc_json_scan_string(scanner, name, WCAST_MAX_TENSOR_NAME + 1, &length));
    WC_TRY(wc_json_scan_expect(scanner, ':'));
    if (length > WCAST_MAX_TENSOR_NAME)
        return wc_fail(WCAST_ERR_LIMIT,
                       "tensor \"%.60s...\": its name has %zu bytes, and the limit is %d", name,
                       length, WCAST_MAX_TENSOR_NAME);
    if (strlen(name) != length)
        return wc_fail(WCAST_ERR_REFUSED, "tensor \"%.200s...\": its name contains a NUL", name);
    if (strcmp(name, WC_SAFETENSORS_METADATA) == 0)
        return wc_json_scan_text(scanner, &state->file->metadata);
    state->next_name += length + 1;
    entry tensor = {.name = name, .shape.length = -1, .end = -1};
    WC_TRY(wc_about(wc_json_scan_items(scanner, '{', read_field, &tensor), "tensor", name));
    WC_TRY(wc_about(finish_entry(&tensor), "tensor", name));
    return append(state, &tensor);
}

static wcast_status read_header(wc_safetensors *file, wc_json_scanner *header) {
    file->names = malloc((size_t)(header->end - header->start) + 1);
    if (!file->names)
        return wc_fail_memory();
    parser state = {file, 0, file->names};
    WC_TRY(wc_json_scan_items(header, '{', read_entry, &state));
    return wc_json_scan_end(header);
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const entry *)a)->name, ((const entry *)b)->name);
}

static int by_offset(const void *a, const void *b) {
    const entry *left = a, *right = b;
    if (left->begin != right->begin)
        return left->begin < right->begin ? -1 : 1;
    if (left->end != right->end)
        return left->end < right->end ? -1 : 1;
    return by_name(a, b);
}

static wcast_status check_names(entry *entries, size_t count) {
    if (count > 1)
        qsort(entries, count, sizeof *entries, by_name);
    for (size_t i = 1; i < count; i++)
        if (by_name(&entries[i - 1], &entries[i]) == 0)
            return wc_fail(WCAST_ERR_REFUSED, "tensor \"%.200s\" is in the header twice",
                           entries[i].name);
    return WCAST_OK;
}

/* The format has the tensors fill the rest of the file, without gap or overlap. */
static wcast_status check_offsets(entry *entries, size_t count, size_t data_start, size_t size) {
    if (count > 1)
        qsort(entries, count, sizeof *entries, by_offset);
    int64_t end = 0;
    for (size_t i = 0; i < count; i++) {
        if (entries[i].begin != end)
            return wc_fail(WCAST_ERR_REFUSED, "tensor \"%.200s\": its data %s", entries[i].name,
                           entries[i].begin < end ? "overlaps another's" : "follows a gap");
        end = entries[i].end;
    }
    uint64_t needed = data_start + (uint64_t)end;
    if (needed > size)
        return wc_fail(WCAST_ERR_REFUSED, "truncated: the file has %zu of its %" PRIu64 " bytes",
                       size, needed);
    if (needed < size)
        return wc_fail(WCAST_ERR_REFUSED, "%" PRIu64 " stray bytes follow the last tensor",
                       size - needed);
    return WCAST_OK;
}

static wcast_status describe(wc_safetensors *file, const char *data) {
    file->tensors = calloc(file->count + 1, sizeof *file->tensors);
    if (!file->tensors)
        return wc_fail_memory();
    for (size_t i = 0; i < file->count; i++) {
        const entry *from = &file->entries[i];
        file->tensors[i] = (wcast_tensor){
            .name = from->name,
            .data = from->end > from->begin ? (void *)(data + from->begin) : NULL,
            .dtype = from->dtype,
            .rank = from->shape.length,
            .shape = from->shape.values,
        };
        file->size_bytes = (size_t)from->end;
    }
    return WCAST_OK;
}

static wcast_status parse(wc_safetensors *file, const char *bytes, size_t size) {
    wc_json_scanner header = {0};
    WC_TRY(find_header(bytes, size, &header));
    WC_TRY(read_header(file, &header));
    WC_TRY(check_names(file->entries, file->count));
    WC_TRY(check_offsets(file->entries, file->count, (size_t)(header.end - bytes), size));
    return describe(file, header.end);
}

wcast_status wc_safetensors_parse(wc_safetensors *file, const void *bytes, size_t size) {
    *file = (wc_safetensors){0};
    wcast_status status = parse(file, bytes, size);
    if (status != WCAST_OK)
        wc_safetensors_close(file);
    return status;
}
