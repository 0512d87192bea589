/* Writes a safetensors file. The header is padded and the widest dtypes come first, so that every
 * tensor is aligned in the file although the format allows no gaps. */
#include "checkpoint/safetensors.h"

#include "base/text.h"
#include "checkpoint/metadata.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { WIDEST = 8, CHUNK_BYTES = 16 << 20 };

typedef struct output {
    int fd;
    wc_write_progress *progress;
    void *context;
} output;

/* A signal does not end a write to a disk, so chunks give the caller a chance to stop. */
static wcast_status write_all(output file, const char *bytes, size_t size) {
    while (size > 0) {
        ssize_t result = write(file.fd, bytes, size < CHUNK_BYTES ? size : CHUNK_BYTES);
        if (result < 0 && errno != EINTR)
            return wc_fail_errno("cannot write");
        size_t written = result > 0 ? (size_t)result : 0;
        if (file.progress)
            WC_TRY(file.progress(written, file.context));
        bytes += written;
        size -= written;
    }
    return WCAST_OK;
}

static wcast_status check_storable(const wcast_tensor *tensor) {
    if (!wc_safetensors_dtype_name(tensor->dtype))
        return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\": safetensors has no dtype for %s",
                       tensor->name, wcast_dtype_name(tensor->dtype));
    if (tensor->rank == 0 && wc_safetensors_packing(tensor->dtype) > 1)
        return wc_fail(WCAST_ERR_INVALID,
                       "tensor \"%.200s\": safetensors needs a dimension for the values of a %s",
                       tensor->name, wcast_dtype_name(tensor->dtype));
    if (!wc_is_utf8(tensor->name, strlen(tensor->name)))
        return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\": safetensors needs names in UTF-8",
                       tensor->name);
    if (strcmp(tensor->name, WC_SAFETENSORS_METADATA) == 0)
        return wc_fail(WCAST_ERR_INVALID, "tensor \"%.200s\": safetensors reserves that name",
                       tensor->name);
    return WCAST_OK;
}

static void put_entry(wc_json_writer *json, const wcast_tensor *tensor, uint64_t *offset) {
    wc_json_open(json, tensor->name, '{');
    wc_json_put_text(json, "dtype", wc_safetensors_dtype_name(tensor->dtype));
    wc_json_open(json, "shape", '[');
    uint64_t packing = (uint64_t)wc_safetensors_packing(tensor->dtype);
    for (int32_t i = 0; i < tensor->rank; i++)
        wc_json_put_uint(json, NULL,
                         (uint64_t)tensor->shape[i] * (i == tensor->rank - 1 ? packing : 1));
    wc_json_close(json, ']');
    wc_json_open(json, "data_offsets", '[');
    wc_json_put_uint(json, NULL, *offset);
    *offset += wcast_tensor_size(tensor);
    wc_json_put_uint(json, NULL, *offset);
    wc_json_close(json, ']');
    wc_json_close(json, '}');
}

static wcast_status put_header(FILE *out, const wcast_tensor *tensors, size_t count,
                               const wcast_version *version, const char *meta) {
    wc_json_writer json = {.out = out};
    uint64_t offset = 0;
    wc_json_open(&json, NULL, '{');
    WC_TRY(wc_metadata_put(&json, version, meta));
    for (size_t width = WIDEST; width > 0; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (wcast_dtype_size(tensors[i].dtype) == width)
                put_entry(&json, &tensors[i], &offset);
    fputc('}', out); /* without wc_json_close's newline: the format pads with spaces only */
    fprintf(out, "%*s", (int)(-ftell(out) & (WIDEST - 1)), "");
    return ferror(out) ? wc_fail_memory() : WCAST_OK;
}

static wcast_status write_with_length(output file, const char *header, size_t size) {
    if (size > WC_SAFETENSORS_MAX_HEADER)
        return wc_fail(WCAST_ERR_LIMIT, "the header needs %zu bytes, and the format's limit is %d",
                       size, WC_SAFETENSORS_MAX_HEADER);
    uint64_t prefix = htole64(size);
    WC_TRY(write_all(file, (const char *)&prefix, sizeof prefix));
    return write_all(file, header, size);
}

static wcast_status write_header(output file, const wcast_tensor *tensors, size_t count,
                                 const wcast_version *version, const char *meta) {
    char *header = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&header, &size);
    if (!out)
        return wc_fail_memory();
    wcast_status status = put_header(out, tensors, count, version, meta);
    if (fclose(out) != 0)
        status = wc_fail_memory();
    if (status == WCAST_OK)
        status = write_with_length(file, header, size);
    free(header);
    return status;
}

wcast_status wc_safetensors_write(int fd, const wcast_tensor *tensors, size_t count,
                                  const wcast_version *version, const char *meta,
                                  wc_write_progress *progress, void *context) {
    output file = {fd, progress, context};
    for (size_t i = 0; i < count; i++)
        WC_TRY(check_storable(&tensors[i]));
    WC_TRY(write_header(file, tensors, count, version, meta));
    for (size_t width = WIDEST; width > 0; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (wcast_dtype_size(tensors[i].dtype) == width)
                WC_TRY(write_all(file, tensors[i].data, wcast_tensor_size(&tensors[i])));
    return WCAST_OK;
}
