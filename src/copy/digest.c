/* Reads a box row by row, and a GPU's memory through a buffer on the host. */
#include "copy/digest.h"

#include "kernels/host/isa.h"

#include <stdlib.h>

enum { BUFFER_BYTES = 1 << 20 };

typedef struct reader {
    const wc_memory *memory;
    const char *tensor;
    uint64_t size_bytes;
    char *buffer;        /* NULL for host memory */
    uint64_t begin, end; /* the bytes of the tensor that the buffer holds */
    const wc_isa *isa;
    uint32_t crc;
} reader;

static wcast_status add_row(reader *from, uint64_t at, uint64_t end) {
    if (!from->buffer) {
        from->crc = from->isa->crc32c(from->crc, from->tensor + at, end - at);
        return WCAST_OK;
    }
    for (uint64_t stop; at < end; at = stop) {
        if (at >= from->end) {
            from->begin = at;
            from->end = at + BUFFER_BYTES < from->size_bytes ? at + BUFFER_BYTES : from->size_bytes;
            WC_TRY(from->memory->gpu->copy(from->memory->device, from->buffer, from->tensor + at,
                                           from->end - at));
        }
        stop = end < from->end ? end : from->end;
        from->crc = from->isa->crc32c(from->crc, from->buffer + (at - from->begin), stop - at);
    }
    return WCAST_OK;
}

static wcast_status add_box(reader *from, const wcast_tensor *stored, const wc_box *box) {
    int64_t strides[WCAST_MAX_RANK];
    uint64_t first = wc_box_view(box, stored, strides), size = wcast_dtype_size(stored->dtype);
    int last = stored->rank - 1;
    uint64_t length = last < 0 ? 1 : (uint64_t)box->shape[last];
    uint64_t count = wc_tensor_elements(&(wcast_tensor){.rank = stored->rank, .shape = box->shape});
    for (uint64_t row = 0; row * length < count; row++) {
        uint64_t at = first, rest = row;
        for (int axis = last - 1; axis >= 0; rest /= (uint64_t)box->shape[axis--])
            at += rest % (uint64_t)box->shape[axis] * (uint64_t)strides[axis];
        WC_TRY(add_row(from, at * size, (at + length) * size));
    }
    return WCAST_OK;
}

wcast_status wc_digest(const wc_memory *memory, uint64_t offset, const wcast_tensor *stored,
                       const wc_box *box, uint64_t *digest) {
    reader from = {memory, memory->base + offset, wcast_tensor_size(stored), .isa = wc_host_isa()};
    if (memory->device != WCAST_HOST && !(from.buffer = malloc(BUFFER_BYTES)))
        return wc_fail_memory();
    wcast_status status = add_box(&from, stored, box);
    free(from.buffer);
    *digest = UINT64_C(1) << 32 | from.crc;
    return status;
}
