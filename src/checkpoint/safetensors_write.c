/* Writes a safetensors file. The header is padded and the widest dtypes come first, so that every
 * tensor is aligned in the file although the format allows no gaps. */
#include "checkpoint/safetensors.h"

#include <endian.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "checkpoint/metadata.h"
#include "cli/support/progress.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

enum { WIDEST = 8, PIECE_BYTES = 16 << 20 };

/* In pieces, because a signal does not end a write to a disk. */
static bool write_all(int fd, const char *bytes, size_t size) {
    while (size > 0 && cli_may_go_on()) {
        ssize_t written = write(fd, bytes, size < PIECE_BYTES ? size : PIECE_BYTES);
        if (written < 0 && errno != EINTR)
            return cli_fail_errno("cannot write");
        if (written > 0) {
            cli_progress_add((size_t)written);
            bytes += written;
            size -= (size_t)written;
        }
    }
    return size == 0;
}

static bool check_storable(const wcast_tensor *tensor) {
    if (!wc_safetensors_dtype_name(tensor->dtype))
        return cli_fail("tensor \"%s\": safetensors has no dtype for %s", tensor->name,
                        wcast_dtype_name(tensor->dtype));
    if (tensor->rank == 0 && wc_safetensors_packing(tensor->dtype) > 1)
        return cli_fail("tensor \"%s\": safetensors needs a dimension for the values of a %s",
                        tensor->name, wcast_dtype_name(tensor->dtype));
    if (!cli_is_utf8(tensor->name, strlen(tensor->name)))
        return cli_fail("tensor \"%s\": safetensors needs names in UTF-8", tensor->name);
    if (strcmp(tensor->name, WC_SAFETENSORS_METADATA) == 0)
        return cli_fail("tensor \"%s\": safetensors reserves that name", tensor->name);
    return true;
}

static void put_entry(cli_json *json, const wcast_tensor *tensor, uint64_t *offset) {
    cli_json_open(json, tensor->name, '{');
    cli_json_text(json, "dtype", wc_safetensors_dtype_name(tensor->dtype));
    cli_json_open(json, "shape", '[');
    uint64_t packing = (uint64_t)wc_safetensors_packing(tensor->dtype);
    for (int32_t i = 0; i < tensor->rank; i++)
        cli_json_uint(json, NULL,
                      (uint64_t)tensor->shape[i] * (i == tensor->rank - 1 ? packing : 1));
    cli_json_close(json, ']');
    cli_json_open(json, "data_offsets", '[');
    cli_json_uint(json, NULL, *offset);
    *offset += wcast_tensor_size(tensor);
    cli_json_uint(json, NULL, *offset);
    cli_json_close(json, ']');
    cli_json_close(json, '}');
}

static bool put_header(FILE *out, const wcast_tensor *tensors, size_t count,
                       const wcast_version *version, const char *meta) {
    cli_json json = {.out = out};
    uint64_t offset = 0;
    cli_json_open(&json, NULL, '{');
    if (!wc_metadata_put(&json, version, meta))
        return false;
    for (size_t width = WIDEST; width > 0; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (wcast_dtype_size(tensors[i].dtype) == width)
                put_entry(&json, &tensors[i], &offset);
    fputc('}', out); /* without cli_json_close's newline: the format pads with spaces only */
    fprintf(out, "%*s", (int)(-ftell(out) & (WIDEST - 1)), "");
    return !ferror(out);
}

static bool write_header(int fd, const wcast_tensor *tensors, size_t count,
                         const wcast_version *version, const char *meta) {
    char *header = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&header, &size);
    if (!out)
        return cli_fail_memory();
    bool ok = put_header(out, tensors, count, version, meta);
    ok = (fclose(out) == 0 && ok) || cli_fail_memory();
    if (ok && size > WC_SAFETENSORS_MAX_HEADER)
        ok = cli_fail("the header needs %zu bytes, and the format's limit is %d", size,
                      WC_SAFETENSORS_MAX_HEADER);
    uint64_t prefix = htole64(size);
    ok = ok && write_all(fd, (const char *)&prefix, sizeof prefix) && write_all(fd, header, size);
    free(header);
    return ok;
}

bool wc_safetensors_write(int fd, const wcast_tensor *tensors, size_t count,
                          const wcast_version *version, const char *meta) {
    for (size_t i = 0; i < count; i++)
        if (!check_storable(&tensors[i]))
            return false;
    if (!write_header(fd, tensors, count, version, meta))
        return false;
    for (size_t width = WIDEST; width > 0; width /= 2)
        for (size_t i = 0; i < count; i++)
            if (wcast_dtype_size(tensors[i].dtype) == width &&
                !write_all(fd, tensors[i].data, wcast_tensor_size(&tensors[i])))
                return false;
    return true;
}
