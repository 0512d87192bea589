/* A tensor with random strides inside a buffer, and a record of what every byte there should be. */
#ifndef TESTS_FUZZ_STRIDED_H
#define TESTS_FUZZ_STRIDED_H

#include "support/memory.h"

/* Must not move. */
typedef struct strided {
    wcast_tensor tensor;
    int64_t strides[WCAST_MAX_RANK];
    size_t origin, size_bytes; /* the offset of the first element, and the buffer's size */
    char *buffer;              /* on the tensor's device */
    uint8_t *record;
} strided;

/* `like` gives the name, shape, dtype and device. Only a source repeats elements. */
void strided_create(strided *view, wcast_tensor like, bool is_source, uint64_t *random);
void strided_free(strided *view);

/* Fills the buffer and the record with new values, none a NaN that could be cast. */
void strided_randomise(strided *view, uint64_t *random);

/* Between the record and row-major elements of another dtype, casting as the library must. */
void strided_gather(const strided *view, uint8_t *dense, wcast_dtype dtype);
void strided_scatter(strided *view, const uint8_t *dense, wcast_dtype dtype);

/* Whether that memory holds those bytes. */
bool holds(wcast_device device, const void *memory, const uint8_t *bytes, size_t size_bytes);

static inline bool can_be_cast(wcast_dtype dtype) {
    return dtype >= WCAST_FLOAT64 && dtype <= WCAST_BFLOAT16;
}

#endif
