/* The part of the DLPack 1.x ABI that the binding uses. */
#ifndef WCPY_DLPACK_H
#define WCPY_DLPACK_H

#include <weightcast/tensor.h>

enum { DL_MAJOR = 1, DL_MINOR = 1 };
enum { DL_CPU = 1, DL_CUDA = 2, DL_CUDA_HOST = 3, DL_CUDA_MANAGED = 13 };
enum { DL_READ_ONLY = 1, DL_COPIED = 2 };

#define DL_CAPSULE "dltensor"
#define DL_VERSIONED_CAPSULE "dltensor_versioned"
#define DL_EXCHANGE_CAPSULE "dlpack_exchange_api"

typedef struct dl_version {
    uint32_t major, minor;
} dl_version;

typedef struct dl_dtype {
    uint8_t code, bits;
    uint16_t lanes;
} dl_dtype;

typedef struct dl_tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t rank;
    dl_dtype dtype;
    int64_t *shape, *strides;
    uint64_t byte_offset;
} dl_tensor;

typedef struct dl_managed {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_managed *self);
} dl_managed;

typedef struct dl_versioned {
    dl_version version;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* The table behind a type's __dlpack_c_exchange_api__. Its calls return 0, or raise. */
typedef struct dl_exchange {
    dl_version version;
    const struct dl_exchange *older;
    void (*unused[3])(void);
    int (*describe)(void *object, dl_tensor *tensor); /* may be NULL */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
} dl_exchange;

dl_dtype wcpy_dtype_to_dlpack(wcast_dtype dtype);

/* WCAST_DTYPE_NONE if the library has no such dtype. */
wcast_dtype wcpy_dtype_from_dlpack(dl_dtype dtype);

#endif
