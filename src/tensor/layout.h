/* Where each tensor lies in a slot. A layout never changes and is private to its process. Processes
 * share only its table of names, shapes and dtypes, from which each derives the same offsets. */
#ifndef WC_TENSOR_LAYOUT_H
#define WC_TENSOR_LAYOUT_H

#include "tensor/tensor.h"

#include <weightcast/publisher.h>

#define WC_NO_TENSOR UINT32_MAX

typedef struct wc_location {
    uint64_t offset, size_bytes;
    uint32_t root; /* the first of the tensors tied to this one: itself, if none is earlier */
} wc_location;

/* A zeroed layout may be freed. */
typedef struct wc_layout {
    uint32_t count;
    uint64_t size_bytes;   /* of a slot; a multiple of 256, and not 0 */
    wcast_tensor *tensors; /* as stored, without data */
    wc_location *locations;
    void *table; /* flat and free of pointers */
    size_t table_size_bytes;
    uint32_t *buckets; /* by hash of the name: 1 + an index, or 0 */
    uint32_t bucket_mask;
} wc_layout;

/* Lays out the caller's tensors. Castable floats that are not exact are stored as `dtype`, unless
 * that is WCAST_DTYPE_NONE. */
wcast_status wc_layout_create(wc_layout *layout, const wcast_tensor *tensors, size_t count,
                              wcast_dtype dtype);

/* The same with exceptions to `dtype`. */
wcast_status wc_layout_create_by_rules(wc_layout *layout, const wcast_tensor *tensors, size_t count,
                                       wcast_dtype dtype, const wcast_dtype_rule *rules,
                                       size_t rule_count);

/* The same from names, shapes and dtypes alone: tensors that share memory are each stored. */
wcast_status wc_layout_create_untied(wc_layout *layout, const wcast_tensor *tensors, size_t count);

/* Builds a layout from a private copy of a table, which may be damaged. */
wcast_status wc_layout_decode(wc_layout *layout, const void *table, size_t size_bytes);

void wc_layout_free(wc_layout *layout);

/* The index of the tensor called prefix + name, or WC_NO_TENSOR. */
uint32_t wc_layout_find(const wc_layout *layout, const char *prefix, const char *name);

/* The end of a message about a name that is not found: `; the nearest name is "fc.weight"`, among
 * those that begin with `prefix`. It is slow. */
typedef struct wc_layout_hint {
    char text[232];
} wc_layout_hint;
wc_layout_hint wc_layout_nearest(const wc_layout *layout, const char *prefix, const char *name);

/* Whether their slots are alike byte for byte. */
bool wc_layout_identical(const wc_layout *a, const wc_layout *b);

/* WCAST_ERR_MISMATCH unless both have the same names, shapes and dtypes, in any order. */
wcast_status wc_layout_match(const wc_layout *before, const wc_layout *now);

/* Describes one tensor as it lies in a slot at `slot`, or without data if that is NULL. The first
 * `prefix_length` bytes of its name are left out. */
wcast_tensor wc_layout_tensor(const wc_layout *layout, uint32_t index, size_t prefix_length,
                              char *slot, wcast_device device);

/* Describes the tensors whose names begin with `prefix`, in the same way and without it.
 * `tensors` has room for all. Returns their number. */
size_t wc_layout_describe(const wc_layout *layout, const char *prefix, char *slot,
                          wcast_device device, wcast_tensor *tensors);

/* What a transfer does with a tensor. A selection is an array of these, one for each tensor of the
 * layout. Of tied tensors only the root's is read. */
enum { WC_SKIP, WC_COPY, WC_CARRY /* over from the previous slot */ };

/* A stretch of a slot. Start from a zeroed one. */
typedef struct wc_span {
    uint64_t offset, size_bytes;
    uint32_t next;
} wc_span;

/* Advances to the next stretch of neighbouring tensors that the selection marks with `action`. */
bool wc_layout_next_span(const wc_layout *layout, const uint8_t *selection, uint8_t action,
                         wc_span *span);

#endif
