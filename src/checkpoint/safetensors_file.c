/* A safetensors file's dtypes, mapping and lifetime. */
#include "checkpoint/safetensors.h"

#include <stdlib.h>
#include <string.h>

static const char *const dtype_names[] = {
    [WCAST_FLOAT64] = "F64",
    [WCAST_FLOAT32] = "F32",
    [WCAST_FLOAT16] = "F16",
    [WCAST_BFLOAT16] = "BF16",
    [WCAST_FLOAT8_E4M3FN] = "F8_E4M3",
    [WCAST_FLOAT8_E5M2] = "F8_E5M2",
    [WCAST_INT8] = "I8",
    [WCAST_INT16] = "I16",
    [WCAST_INT32] = "I32",
    [WCAST_INT64] = "I64",
    [WCAST_UINT8] = "U8",
    [WCAST_UINT16] = "U16",
    [WCAST_UINT32] = "U32",
    [WCAST_UINT64] = "U64",
    [WCAST_BOOL] = "BOOL",
    [WCAST_COMPLEX64] = "C64",
    [WCAST_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [WCAST_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [WCAST_FLOAT8_E8M0FNU] = "F8_E8M0",
    [WCAST_FLOAT4_E2M1FN_X2] = "F4",
};
enum { DTYPE_COUNT = sizeof dtype_names / sizeof *dtype_names };

const char *wc_safetensors_dtype_name(wcast_dtype dtype) {
    return (size_t)dtype < DTYPE_COUNT ? dtype_names[dtype] : NULL;
}

wcast_dtype wc_safetensors_dtype(const char *name) {
    for (size_t dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (dtype_names[dtype] && strcmp(dtype_names[dtype], name) == 0)
            return (wcast_dtype)dtype;
    return WCAST_DTYPE_NONE;
}

/* The file owns the mapping from here on. */
static wcast_status parse_mapping(wc_safetensors *file, wc_mapped_file mapping) {
    wcast_status status = wc_safetensors_parse(file, mapping.bytes, mapping.size);
    if (status == WCAST_OK)
        file->mapping = mapping;
    else
        wc_mapped_file_close(&mapping);
    return status;
}

wcast_status wc_safetensors_map(wc_safetensors *file, int fd) {
    *file = (wc_safetensors){0};
    wc_mapped_file mapping;
    WC_TRY(wc_mapped_file_map(&mapping, fd));
    return parse_mapping(file, mapping);
}

wcast_status wc_safetensors_open(wc_safetensors *file, const char *path) {
    *file = (wc_safetensors){0};
    wc_mapped_file mapping;
    WC_TRY(wc_about_path(wc_mapped_file_open(&mapping, path), path));
    return wc_about_path(parse_mapping(file, mapping), path);
}

void wc_safetensors_close(wc_safetensors *file) {
    wc_mapped_file_close(&file->mapping);
    free(file->names);
    free(file->entries);
    free(file->tensors);
    *file = (wc_safetensors){0};
}
