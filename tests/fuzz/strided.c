/* Strided tensors, addressed one element at a time. */
#include "strided.h"

#include "kernels/reference.h"

#include <stdlib.h>

/* Lays the axes out in a random order, each with a step of 1 or 2 and either direction. Returns
 * how many elements that spans. */
static int64_t choose_strides(strided *view, bool is_source, uint64_t *random) {
    const wcast_tensor *tensor = &view->tensor;
    bool placed[WCAST_MAX_RANK] = {0};
    int64_t span = 1;
    for (int count = 0; count < tensor->rank; count++) {
        int axis = (int)(next_random(random) % tensor->rank);
        while (placed[axis])
            axis = (axis + 1) % tensor->rank;
        placed[axis] = true;
        uint64_t dice = next_random(random) % 8;
        int64_t stride = dice == 0 && is_source ? 0 : dice == 1 ? 2 * span : span;
        int64_t reach = tensor->shape[axis] ? stride * (tensor->shape[axis] - 1) : 0;
        view->strides[axis] = dice == 2 ? -stride : stride;
        view->origin += dice == 2 ? reach * wcast_dtype_size(tensor->dtype) : 0;
        span += reach;
    }
    return span;
}

void strided_create(strided *view, wcast_tensor like, bool is_source, uint64_t *random) {
    size_t item = wcast_dtype_size(like.dtype), margin = item * (1 + next_random(random) % 5);
    *view = (strided){.tensor = like, .origin = margin};
    view->size_bytes = 2 * margin + wcast_tensor_size(&like);
    if (next_random(random) % 3) {
        view->size_bytes = 2 * margin + item * choose_strides(view, is_source, random);
        view->tensor.strides = view->strides;
    }
    view->buffer = test_alloc(like.device, view->size_bytes);
    view->record = test_alloc(WCAST_HOST, view->size_bytes);
    view->tensor.data = view->buffer + view->origin;
    strided_randomise(view, random);
}

void strided_free(strided *view) {
    test_free(view->tensor.device, view->buffer);
    test_free(WCAST_HOST, view->record);
}

void strided_randomise(strided *view, uint64_t *random) {
    size_t item = wcast_dtype_size(view->tensor.dtype);
    for (size_t i = 0; i < view->size_bytes; i++) {
        bool has_exponent = can_be_cast(view->tensor.dtype) && i % item == item - 1;
        view->record[i] = (uint8_t)next_random(random) & (has_exponent ? 0xdf : 0xff);
    }
    test_write(view->tensor.device, view->buffer, view->record, view->size_bytes);
}

static uint8_t *element(const strided *view, size_t index) {
    const wcast_tensor *tensor = &view->tensor;
    int64_t offset = tensor->strides ? 0 : (int64_t)index;
    for (int axis = tensor->rank - 1; tensor->strides && axis >= 0; index /= tensor->shape[axis--])
        offset += (int64_t)(index % tensor->shape[axis]) * tensor->strides[axis];
    return view->record + view->origin + offset * (int64_t)wcast_dtype_size(tensor->dtype);
}

static void convert(uint8_t *to, wcast_dtype to_dtype, const uint8_t *from, wcast_dtype dtype) {
    uint64_t bits[2] = {0};
    memcpy(bits, from, wcast_dtype_size(dtype));
    if (to_dtype != dtype)
        bits[0] = reference_cast(bits[0], dtype, to_dtype);
    memcpy(to, bits, wcast_dtype_size(to_dtype));
}

static size_t count_of(const strided *view) {
    return wcast_tensor_size(&view->tensor) / wcast_dtype_size(view->tensor.dtype);
}

void strided_gather(const strided *view, uint8_t *dense, wcast_dtype dtype) {
    for (size_t i = 0, count = count_of(view); i < count; i++)
        convert(dense + i * wcast_dtype_size(dtype), dtype, element(view, i), view->tensor.dtype);
}

void strided_scatter(strided *view, const uint8_t *dense, wcast_dtype dtype) {
    for (size_t i = 0, count = count_of(view); i < count; i++)
        convert(element(view, i), view->tensor.dtype, dense + i * wcast_dtype_size(dtype), dtype);
}

bool holds(wcast_device device, const void *memory, const uint8_t *bytes, size_t size_bytes) {
    uint8_t *found = test_alloc(WCAST_HOST, size_bytes + 1);
    if (size_bytes)
        test_read(device, found, memory, size_bytes);
    bool same = memcmp(found, bytes, size_bytes) == 0;
    test_free(WCAST_HOST, found);
    return same;
}
