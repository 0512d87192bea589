/* See kit.h. */
#include "kit.h"

#include "kernels/reference.h"

#include <stdlib.h>

bool elements_are_slow(void) {
#ifdef __SANITIZE_THREAD__
    return true;
#else
    return test_device() != WCAST_HOST;
#endif
}

void vector_create(vector *v, const char *name, wcast_dtype dtype, int64_t count,
                   wcast_device device) {
    *v = (vector){{name, NULL, dtype, 1, &v->count, NULL, device, 0}, count};
    v->tensor.data = test_alloc(device, wcast_tensor_size(&v->tensor));
}

void vector_free(vector *v) {
    test_free(v->tensor.device, v->tensor.data);
}

void vector_set_bits(const vector *v, const uint64_t *bits) {
    size_t size = wcast_dtype_size(v->tensor.dtype);
    char *bytes = calloc(v->count, size);
    CHECK(bytes);
    for (int64_t i = 0; i < v->count; i++)
        memcpy(bytes + i * size, &bits[i], size);
    test_write(v->tensor.device, v->tensor.data, bytes, v->count * size);
    free(bytes);
}

uint64_t *vector_bits(const vector *v) {
    size_t size = wcast_dtype_size(v->tensor.dtype);
    char *bytes = calloc(v->count, size);
    uint64_t *bits = calloc(v->count, sizeof *bits);
    CHECK(bytes && bits);
    test_read(v->tensor.device, bytes, v->tensor.data, v->count * size);
    for (int64_t i = 0; i < v->count; i++)
        memcpy(&bits[i], bytes + i * size, size);
    free(bytes);
    return bits;
}

uint64_t bits_of(double value, wcast_dtype dtype) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return dtype == WCAST_FLOAT64 ? bits : reference_cast(bits, WCAST_FLOAT64, dtype);
}

void vector_fill(const vector *v, double value) {
    uint64_t *bits = calloc(v->count, sizeof *bits), each = bits_of(value, v->tensor.dtype);
    CHECK(bits);
    for (int64_t i = 0; i < v->count; i++)
        bits[i] = each;
    vector_set_bits(v, bits);
    free(bits);
}

double vector_value(const vector *v) {
    uint64_t *bits = vector_bits(v), first = bits[0];
    for (int64_t i = 1; i < v->count; i++)
        if (bits[i] != first)
            FAIL("element %lld of \"%s\" differs from the first", (long long)i, v->tensor.name);
    free(bits);
    return reference_value(first, v->tensor.dtype);
}

wcast_reducer_options options_for(wcast_reduction reduction) {
    wcast_reducer_options options = WCAST_REDUCER_OPTIONS_INIT;
    options.reduction = reduction;
    options.workers = 5;
    options.slots = 3;
    return options;
}

wcast_reducer *create(const wcast_tensor *tensors, size_t count, wcast_reducer_options options) {
    wcast_reducer *reducer;
    CHECK_OK(wcast_reducer_create(NAME, tensors, count, &options, &reducer));
    return reducer;
}

wcast_reducer *attach(int64_t rank) {
    wcast_reducer *reducer;
    CHECK_OK(wcast_reducer_attach(NAME, rank, WCAST_FOREVER, &reducer));
    return reducer;
}

void give(wcast_reducer *reducer, const vector *v, double value) {
    vector_fill(v, value);
    CHECK_OK(wcast_reducer_contribute(reducer, &v->tensor, 1, NULL));
    CHECK_OK(wcast_reducer_flush(reducer, WCAST_FOREVER));
}

static const wcast_fold *fold_into(wcast_reducer *reducer, const vector *v, bool is_peek) {
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    const wcast_fold *fold;
    options.into = &v->tensor;
    options.into_count = 1;
    options.peek = is_peek;
    CHECK_OK(wcast_reducer_fold(reducer, &options, &fold));
    return fold;
}

const wcast_fold *take(wcast_reducer *reducer, const vector *v) {
    return fold_into(reducer, v, false);
}

const wcast_fold *peek(wcast_reducer *reducer, const vector *v) {
    return fold_into(reducer, v, true);
}

double read_value(wcast_reducer *reducer, const vector *v) {
    CHECK_OK(wcast_reducer_read(reducer, &v->tensor, 1, NULL, NULL));
    CHECK_OK(wcast_reducer_flush(reducer, WCAST_FOREVER));
    return vector_value(v);
}

void check_value(const char *file, int line, double got, double want) {
    if (got != want)
        fail_at(file, line, "got %.17g, not %.17g", got, want);
}
