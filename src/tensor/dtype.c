/* The table of dtypes. */
#include "tensor/dtype.h"

#include <strings.h>

static const struct {
    const char *name;
    size_t size;
} dtypes[] = {
    [WCAST_FLOAT64] = {"float64", 8},
    [WCAST_FLOAT32] = {"float32", 4},
    [WCAST_FLOAT16] = {"float16", 2},
    [WCAST_BFLOAT16] = {"bfloat16", 2},
    [WCAST_FLOAT8_E4M3FN] = {"float8_e4m3fn", 1},
    [WCAST_FLOAT8_E5M2] = {"float8_e5m2", 1},
    [WCAST_INT8] = {"int8", 1},
    [WCAST_INT16] = {"int16", 2},
    [WCAST_INT32] = {"int32", 4},
    [WCAST_INT64] = {"int64", 8},
    [WCAST_UINT8] = {"uint8", 1},
    [WCAST_UINT16] = {"uint16", 2},
    [WCAST_UINT32] = {"uint32", 4},
    [WCAST_UINT64] = {"uint64", 8},
    [WCAST_BOOL] = {"bool", 1},
    [WCAST_COMPLEX64] = {"complex64", 8},
    [WCAST_COMPLEX128] = {"complex128", 16},
    [WCAST_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", 1},
    [WCAST_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", 1},
    [WCAST_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", 1},
    [WCAST_FLOAT4_E2M1FN_X2] = {"float4_e2m1fn_x2", 1},
};

static const struct {
    const char *name;
    wcast_dtype dtype;
} short_names[] = {
    {"double", WCAST_FLOAT64}, {"fp64", WCAST_FLOAT64}, {"f64", WCAST_FLOAT64},
    {"fp32", WCAST_FLOAT32},   {"f32", WCAST_FLOAT32},  {"half", WCAST_FLOAT16},
    {"fp16", WCAST_FLOAT16},   {"f16", WCAST_FLOAT16},  {"bf16", WCAST_BFLOAT16},
};

static size_t row(wcast_dtype dtype) {
    return (size_t)dtype < sizeof dtypes / sizeof *dtypes ? (size_t)dtype : WCAST_DTYPE_NONE;
}

const char *wcast_dtype_name(wcast_dtype dtype) {
    return dtypes[row(dtype)].name;
}

wcast_dtype wcast_dtype_from_name(const char *name) {
    for (wcast_dtype dtype = WCAST_FLOAT64; name && row(dtype); dtype++)
        if (strcasecmp(name, dtypes[dtype].name) == 0)
            return dtype;
    for (size_t i = 0; name && i < sizeof short_names / sizeof *short_names; i++)
        if (strcasecmp(name, short_names[i].name) == 0)
            return short_names[i].dtype;
    return WCAST_DTYPE_NONE;
}

size_t wcast_dtype_size(wcast_dtype dtype) {
    return dtypes[row(dtype)].size;
}
