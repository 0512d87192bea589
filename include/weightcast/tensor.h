/* How callers describe their tensors. The library owns none of this memory. */
#ifndef WEIGHTCAST_TENSOR_H
#define WEIGHTCAST_TENSOR_H

#include "base.h"

#define WCAST_MAX_RANK 8
#define WCAST_MAX_TENSORS 1048576
#define WCAST_MAX_TENSOR_NAME 4096 /* bytes */

/* Casts exist among the first four, and round to nearest even as PyTorch's do: float64 reaches
 * the 16-bit types by way of float32. */
typedef enum wcast_dtype {
    WCAST_DTYPE_NONE = 0,
    WCAST_FLOAT64,
    WCAST_FLOAT32,
    WCAST_FLOAT16,
    WCAST_BFLOAT16,
    WCAST_FLOAT8_E4M3FN,
    WCAST_FLOAT8_E5M2,
    WCAST_INT8,
    WCAST_INT16,
    WCAST_INT32,
    WCAST_INT64,
    WCAST_UINT8,
    WCAST_UINT16,
    WCAST_UINT32,
    WCAST_UINT64,
    WCAST_BOOL,
    WCAST_COMPLEX64,
    WCAST_COMPLEX128,
    WCAST_FLOAT8_E4M3FNUZ,
    WCAST_FLOAT8_E5M2FNUZ,
    WCAST_FLOAT8_E8M0FNU,
    WCAST_FLOAT4_E2M1FN_X2 /* an element is one byte, which packs two values */
} wcast_dtype;

/* Where memory is. The host is 0, so a zeroed field means the CPU. */
typedef int32_t wcast_device;
#define WCAST_HOST 0
#define WCAST_CUDA(ordinal) ((ordinal) + 1) /* the ordinal in this process's CUDA runtime */
#define WCAST_CUDA_ORDINAL(device) ((device)-1)
#define WCAST_DEVICE_AUTO (-1) /* in options only: let the library choose */

/* A stream for each GPU, for a call whose tensors are on several. The GPU with ordinal i takes
 * by_ordinal[i]. A GPU whose ordinal is past the list takes the call's single `stream`. Only one
 * GPU may do so, unless that `stream` is NULL, which stands for each GPU's own default stream. */
typedef struct wcast_streams {
    void *const *by_ordinal;
    size_t count;
} wcast_streams;

/* A flag: the publisher's storage dtype and moving average leave this tensor as it is. */
#define WCAST_TENSOR_EXACT 1u

/* A flag: a new channel stores this tensor by itself, though it shares another's memory now. */
#define WCAST_TENSOR_UNTIED 2u

typedef struct wcast_tensor {
    const char *name;
    void *data; /* element [0, ..., 0], or NULL if there is none; on a GPU, aligned as its dtype */
    wcast_dtype dtype;
    int32_t rank;
    const int64_t *shape;
    const int64_t *strides; /* in elements, of any sign; NULL means row-major without gaps */
    wcast_device device;
    uint32_t flags;
} wcast_tensor;

/* Where a caller's tensor lies within one of the channel's, which has as many dimensions. A tensor
 * and its shard describe a region: a box of the channel's tensor, and the caller's memory for it.
 */
typedef struct wcast_shard {
    int64_t whole_shape[WCAST_MAX_RANK];
    int64_t offset[WCAST_MAX_RANK]; /* the index, in the whole, of its element [0, ..., 0] */
} wcast_shard;

/* PyTorch's name for the dtype, such as "bfloat16"; NULL if it is none. */
WCAST_API const char *wcast_dtype_name(wcast_dtype dtype);

/* The dtype of that name, or of a usual short one such as "bf16", "fp16" or "half", in either case;
 * WCAST_DTYPE_NONE if there is none. */
WCAST_API wcast_dtype wcast_dtype_from_name(const char *name);

/* Bytes per element; 0 if it is no dtype. */
WCAST_API size_t wcast_dtype_size(wcast_dtype dtype);

/* The bytes that a valid tensor's elements take, gaps not counted. */
WCAST_API size_t wcast_tensor_size(const wcast_tensor *tensor);

#endif
