/* Compares the extension's dlpack.h with DLPack's own header. Compiling checks most of it. */
#include "tensors/dlpack.h"

#include <ATen/dlpack.h>
#include <assert.h>
#include <stdio.h>
#include <string.h>

#define SAME(ours, theirs) static_assert((size_t)(ours) == (size_t)(theirs), #ours " differs")
#define SAME_FIELD(our_type, our_field, their_type, their_field)                                   \
    SAME(offsetof(our_type, our_field), offsetof(their_type, their_field));                        \
    SAME(sizeof((our_type *)0)->our_field, sizeof((their_type *)0)->their_field)
#define HAS_TYPE(type, field, ...)                                                                 \
    static_assert(__builtin_types_compatible_p(__typeof__(((type *)0)->field), __VA_ARGS__),       \
                  #field " has another type")

SAME(DL_MAJOR, DLPACK_MAJOR_VERSION);
SAME(DL_CPU, kDLCPU);
SAME(DL_CUDA, kDLCUDA);
SAME(DL_CUDA_HOST, kDLCUDAHost);
SAME(DL_CUDA_MANAGED, kDLCUDAManaged);
SAME(DL_READ_ONLY, DLPACK_FLAG_BITMASK_READ_ONLY);
SAME(DL_COPIED, DLPACK_FLAG_BITMASK_IS_COPIED);

SAME(sizeof(dl_tensor), sizeof(DLTensor));
SAME_FIELD(dl_tensor, data, DLTensor, data);
SAME_FIELD(dl_tensor, device_type, DLTensor, device.device_type);
SAME_FIELD(dl_tensor, device_id, DLTensor, device.device_id);
SAME_FIELD(dl_tensor, rank, DLTensor, ndim);
SAME_FIELD(dl_tensor, dtype.code, DLTensor, dtype.code);
SAME_FIELD(dl_tensor, dtype.bits, DLTensor, dtype.bits);
SAME_FIELD(dl_tensor, dtype.lanes, DLTensor, dtype.lanes);
SAME_FIELD(dl_tensor, shape, DLTensor, shape);
SAME_FIELD(dl_tensor, strides, DLTensor, strides);
SAME_FIELD(dl_tensor, byte_offset, DLTensor, byte_offset);

SAME(sizeof(dl_managed), sizeof(DLManagedTensor));
SAME_FIELD(dl_managed, tensor, DLManagedTensor, dl_tensor);
SAME_FIELD(dl_managed, context, DLManagedTensor, manager_ctx);
SAME_FIELD(dl_managed, deleter, DLManagedTensor, deleter);

SAME(sizeof(dl_versioned), sizeof(DLManagedTensorVersioned));
SAME_FIELD(dl_versioned, version.major, DLManagedTensorVersioned, version.major);
SAME_FIELD(dl_versioned, version.minor, DLManagedTensorVersioned, version.minor);
SAME_FIELD(dl_versioned, context, DLManagedTensorVersioned, manager_ctx);
SAME_FIELD(dl_versioned, deleter, DLManagedTensorVersioned, deleter);
SAME_FIELD(dl_versioned, flags, DLManagedTensorVersioned, flags);
SAME_FIELD(dl_versioned, tensor, DLManagedTensorVersioned, dl_tensor);

/* A later minor version may add to the table's end, so its size is not compared. */
SAME_FIELD(dl_exchange, version, DLPackExchangeAPI, header.version);
SAME(offsetof(dl_exchange, older), offsetof(DLPackExchangeAPI, header.prev_api));
SAME_FIELD(dl_exchange, describe, DLPackExchangeAPI, dltensor_from_py_object_no_sync);
SAME_FIELD(dl_exchange, current_stream, DLPackExchangeAPI, current_work_stream);
HAS_TYPE(dl_exchange, describe, int (*)(void *, dl_tensor *));
HAS_TYPE(DLPackExchangeAPI, dltensor_from_py_object_no_sync, int (*)(void *, DLTensor *));
HAS_TYPE(dl_exchange, current_stream, int (*)(int32_t, int32_t, void **));
HAS_TYPE(DLPackExchangeAPI, current_work_stream, int (*)(DLDeviceType, int32_t, void **));

static const DLDataType dtypes[] = {
    [WCAST_FLOAT64] = {kDLFloat, 64, 1},
    [WCAST_FLOAT32] = {kDLFloat, 32, 1},
    [WCAST_FLOAT16] = {kDLFloat, 16, 1},
    [WCAST_BFLOAT16] = {kDLBfloat, 16, 1},
    [WCAST_FLOAT8_E4M3FN] = {kDLFloat8_e4m3fn, 8, 1},
    [WCAST_FLOAT8_E5M2] = {kDLFloat8_e5m2, 8, 1},
    [WCAST_INT8] = {kDLInt, 8, 1},
    [WCAST_INT16] = {kDLInt, 16, 1},
    [WCAST_INT32] = {kDLInt, 32, 1},
    [WCAST_INT64] = {kDLInt, 64, 1},
    [WCAST_UINT8] = {kDLUInt, 8, 1},
    [WCAST_UINT16] = {kDLUInt, 16, 1},
    [WCAST_UINT32] = {kDLUInt, 32, 1},
    [WCAST_UINT64] = {kDLUInt, 64, 1},
    [WCAST_BOOL] = {kDLBool, 8, 1},
    [WCAST_COMPLEX64] = {kDLComplex, 64, 1},
    [WCAST_COMPLEX128] = {kDLComplex, 128, 1},
};

int main(void) {
    for (wcast_dtype dtype = WCAST_FLOAT64; dtype < sizeof dtypes / sizeof *dtypes; dtype++) {
        dl_dtype ours = wcpy_dtype_to_dlpack(dtype);
        if (memcmp(&ours, &dtypes[dtype], sizeof ours) != 0) {
            fprintf(stderr, "the code of dtype %d differs\n", (int)dtype);
            return 1;
        }
    }
    return 0;
}
