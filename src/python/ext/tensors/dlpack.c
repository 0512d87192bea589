/* DLPack's codes for the library's dtypes. */
#include "tensors/dlpack.h"

enum { INT = 0, UINT = 1, FLOAT = 2, BFLOAT = 4, COMPLEX = 5, BOOL = 6 };
enum { E4M3FN = 10, E4M3FNUZ = 11, E5M2 = 12, E5M2FNUZ = 13, E8M0FNU = 14, E2M1FN = 17 };

static const dl_dtype codes[] = {
    [WCAST_FLOAT64] = {FLOAT, 64, 1},
    [WCAST_FLOAT32] = {FLOAT, 32, 1},
    [WCAST_FLOAT16] = {FLOAT, 16, 1},
    [WCAST_BFLOAT16] = {BFLOAT, 16, 1},
    [WCAST_FLOAT8_E4M3FN] = {E4M3FN, 8, 1},
    [WCAST_FLOAT8_E5M2] = {E5M2, 8, 1},
    [WCAST_INT8] = {INT, 8, 1},
    [WCAST_INT16] = {INT, 16, 1},
    [WCAST_INT32] = {INT, 32, 1},
    [WCAST_INT64] = {INT, 64, 1},
    [WCAST_UINT8] = {UINT, 8, 1},
    [WCAST_UINT16] = {UINT, 16, 1},
    [WCAST_UINT32] = {UINT, 32, 1},
    [WCAST_UINT64] = {UINT, 64, 1},
    [WCAST_BOOL] = {BOOL, 8, 1},
    [WCAST_COMPLEX64] = {COMPLEX, 64, 1},
    [WCAST_COMPLEX128] = {COMPLEX, 128, 1},
    [WCAST_FLOAT8_E4M3FNUZ] = {E4M3FNUZ, 8, 1},
    [WCAST_FLOAT8_E5M2FNUZ] = {E5M2FNUZ, 8, 1},
    [WCAST_FLOAT8_E8M0FNU] = {E8M0FNU, 8, 1},
    [WCAST_FLOAT4_E2M1FN_X2] = {E2M1FN, 4, 2},
};

dl_dtype wcpy_dtype_to_dlpack(wcast_dtype dtype) {
    return codes[dtype];
}

wcast_dtype wcpy_dtype_from_dlpack(dl_dtype dtype) {
    for (size_t i = WCAST_FLOAT64; i < sizeof codes / sizeof *codes; i++)
        if (codes[i].code == dtype.code && codes[i].bits == dtype.bits &&
            codes[i].lanes == dtype.lanes)
            return (wcast_dtype)i;
    return WCAST_DTYPE_NONE;
}
