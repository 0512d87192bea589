/* Validation and geometry of tensors as callers describe them. */
#include "tensor/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

static wcast_status check_shape(const wcast_tensor *tensor) {
    if (tensor->rank > WCAST_MAX_RANK)
        return wc_fail(WCAST_ERR_LIMIT, "it has rank %d, and the limit is %d", tensor->rank,
                       WCAST_MAX_RANK);
    if (tensor->rank < 0 || (tensor->rank > 0 && !tensor->shape))
        return wc_fail(WCAST_ERR_INVALID, "it has rank %d and no shape", tensor->rank);
    uint64_t bytes = wcast_dtype_size(tensor->dtype);
    for (int i = 0; i < tensor->rank; i++) {
        int64_t extent = tensor->shape[i];
        if (extent < 0)
            return wc_fail(WCAST_ERR_INVALID, "its shape has the negative size %" PRId64, extent);
        if (extent > 0 && (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > WC_MAX_BYTES))
            return wc_fail(WCAST_ERR_LIMIT, "%s is past the limit of 64 TiB",
                           wc_tensor_format(tensor).text);
    }
    return WCAST_OK;
}

static wcast_status check_named(const wcast_tensor *tensor) {
    if (strnlen(tensor->name, WCAST_MAX_TENSOR_NAME + 1) > WCAST_MAX_TENSOR_NAME)
        return wc_fail(WCAST_ERR_LIMIT, "its name is longer than %d bytes", WCAST_MAX_TENSOR_NAME);
    if (wcast_dtype_size(tensor->dtype) == 0)
        return wc_fail(WCAST_ERR_INVALID, "%d is no dtype", tensor->dtype);
    if (tensor->device < WCAST_HOST)
        return wc_fail(WCAST_ERR_INVALID, "%d is no device", tensor->device);
    return check_shape(tensor);
}

wcast_status wc_tensor_check(const wcast_tensor *tensor) {
    if (!tensor->name)
        return wc_fail(WCAST_ERR_INVALID, "a tensor has no name");
    return wc_about(check_named(tensor), "tensor", tensor->name);
}

wcast_status wc_tensors_check(const wcast_tensor *tensors, size_t count) {
    if (count > WCAST_MAX_TENSORS)
        return wc_fail(WCAST_ERR_LIMIT, "%zu tensors are past the limit of %d", count,
                       WCAST_MAX_TENSORS);
    if (count > 0 && !tensors)
        return wc_fail(WCAST_ERR_INVALID, "the tensors are NULL");
    for (size_t i = 0; i < count; i++)
        WC_TRY(wc_tensor_check(&tensors[i]));
    return WCAST_OK;
}

uint64_t wc_tensor_elements(const wcast_tensor *tensor) {
    uint64_t elements = 1;
    for (int i = 0; i < tensor->rank; i++)
        elements *= (uint64_t)tensor->shape[i];
    return elements;
}

size_t wcast_tensor_size(const wcast_tensor *tensor) {
    return wc_tensor_elements(tensor) * wcast_dtype_size(tensor->dtype);
}

void wc_tensor_strides(const wcast_tensor *tensor, int64_t strides[WCAST_MAX_RANK]) {
    int64_t dense = 1;
    memset(strides, 0, WCAST_MAX_RANK * sizeof *strides);
    for (int i = tensor->rank - 1; i >= 0; i--) {
        if (tensor->shape[i] != 1)
            strides[i] = tensor->strides ? tensor->strides[i] : dense;
        dense *= tensor->shape[i];
    }
}

#define RETURN_IF_UNEQUAL(a, b)                                                                    \
    if ((a) != (b))                                                                                \
    return (a) < (b) ? -1 : 1

int wc_tensor_compare_views(const wcast_tensor *a, const wcast_tensor *b) {
    RETURN_IF_UNEQUAL((uintptr_t)a->data, (uintptr_t)b->data);
    RETURN_IF_UNEQUAL(a->device, b->device);
    RETURN_IF_UNEQUAL(a->dtype, b->dtype);
    RETURN_IF_UNEQUAL(a->rank, b->rank);
    int64_t a_strides[WCAST_MAX_RANK], b_strides[WCAST_MAX_RANK];
    wc_tensor_strides(a, a_strides);
    wc_tensor_strides(b, b_strides);
    for (int i = 0; i < a->rank; i++) {
        RETURN_IF_UNEQUAL(a->shape[i], b->shape[i]);
        RETURN_IF_UNEQUAL(a_strides[i], b_strides[i]);
    }
    return 0;
}

bool wc_tensor_same_shape(const wcast_tensor *a, const wcast_tensor *b) {
    bool same = a->rank == b->rank;
    for (int i = 0; same && i < a->rank; i++)
        same = a->shape[i] == b->shape[i];
    return same;
}

wcast_status wc_tensor_check_fit(const wcast_tensor *tensor, const wcast_tensor *stored,
                                 const char *but) {
    bool converts = tensor->dtype == stored->dtype ||
                    (wc_dtype_casts(tensor->dtype) && wc_dtype_casts(stored->dtype));
    if (converts && wc_tensor_same_shape(tensor, stored))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH, "it is %s here, but %s %s", wc_tensor_format(tensor).text,
                   but, wc_tensor_format(stored).text);
}

wc_tensor_text wc_tensor_format(const wcast_tensor *tensor) {
    wc_tensor_text out;
    size_t used =
        (size_t)snprintf(out.text, sizeof out.text, "%s[", wcast_dtype_name(tensor->dtype));
    for (int i = 0; i < tensor->rank; i++)
        used += (size_t)snprintf(out.text + used, sizeof out.text - used, "%s%" PRId64,
                                 i ? ", " : "", tensor->shape[i]);
    snprintf(out.text + used, sizeof out.text - used, "]");
    return out;
}
