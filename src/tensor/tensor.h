/* Questions about one caller's tensor. */
#ifndef WC_TENSOR_TENSOR_H
#define WC_TENSOR_TENSOR_H

#include "base/status.h"
#include "tensor/dtype.h"

/* No tensor or layout is larger, so sums and small multiples of sizes cannot overflow. */
#define WC_MAX_BYTES (UINT64_C(1) << 46)

/* Checks the name, dtype, shape and device. The other functions need that done. */
wcast_status wc_tensor_check(const wcast_tensor *tensor);

/* Checks the list's length and pointer, and each tensor as above. */
wcast_status wc_tensors_check(const wcast_tensor *tensors, size_t count);

/* Whether a publisher's storage dtype and moving average apply to it. */
static inline bool wc_tensor_is_adjustable(const wcast_tensor *tensor) {
    return wc_dtype_casts(tensor->dtype) && !(tensor->flags & WCAST_TENSOR_EXACT);
}

uint64_t wc_tensor_elements(const wcast_tensor *tensor);

/* The strides, made up if the caller gave none, and 0 in dimensions of size 1. */
void wc_tensor_strides(const wcast_tensor *tensor, int64_t strides[WCAST_MAX_RANK]);

/* An order in which two tensors are equal only if they are the same view of the same memory. */
int wc_tensor_compare_views(const wcast_tensor *a, const wcast_tensor *b);

bool wc_tensor_same_shape(const wcast_tensor *a, const wcast_tensor *b);

/* WCAST_ERR_MISMATCH unless a copy, or a cast, can go between the two. In the message, `but`
 * leads to the stored one. */
wcast_status wc_tensor_check_fit(const wcast_tensor *tensor, const wcast_tensor *stored,
                                 const char *but);

/* "float32[3, 4]", for messages. */
typedef struct wc_tensor_text {
    char text[200];
} wc_tensor_text;
wc_tensor_text wc_tensor_format(const wcast_tensor *tensor);

#endif
