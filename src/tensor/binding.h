/* A binding is a caller's tensors matched by name to a layout, with an op ready for each. Matching
 * is the slow part of a transfer, so a binding is kept and only compared with the caller's tensors
 * on each call. */
#ifndef WC_TENSOR_BINDING_H
#define WC_TENSOR_BINDING_H

#include "base/util.h"
#include "kernels/op.h"
#include "tensor/box.h"
#include "tensor/layout.h"

typedef enum wc_direction { WC_INTO_SLOT, WC_OUT_OF_SLOT } wc_direction;

/* The op between a tensor and its location in a slot, as yet without a walk. */
wc_op wc_op_between(const wcast_tensor *tensor, wcast_dtype stored, uint64_t offset,
                    wc_direction direction);

/* One of the caller's tensors. */
typedef struct wc_bound {
    wc_op op;       /* its count is 0 if the tensor is empty, or a tied one's op serves both */
    uint32_t index; /* in the layout */
    uint32_t root;  /* the layout's index of the tensor whose bytes it uses */
    bool overlaps;  /* a destination that shares memory with another, so neither may be skipped */
    bool follows;   /* ...and it must be written after the others, in the caller's order */
} wc_bound;

/* Two of the caller's destinations that are one tensor, though the slot stores each by itself. */
typedef struct wc_tie {
    uint32_t first, second; /* positions among the caller's */
} wc_tie;

/* Set the first three fields and zero the rest. */
typedef struct wc_binding {
    const wc_layout *layout;
    const char *prefix;
    wc_direction direction;
    const wc_box *boxes; /* may be set before the first bind: the sources are these shards */

    bool valid;
    bool has_shards;
    size_t count;
    WC_ARRAY(wcast_device) gpus; /* those that hold any elements, in the caller's order */
    size_t gpu_count;
    wcast_device gpu; /* the first of them, or else WCAST_HOST */
    bool any_on_host;
    uint32_t first_absent; /* the first tensor under the prefix that the caller lacks, if any */
    uint64_t digest;       /* of the names, addresses and geometry; not 0 */
    uint64_t serial;       /* rises whenever the binding changes */
    size_t walk_count, tie_count;
    WC_ARRAY(wcast_tensor) tensors; /* private copies of the caller's descriptions */
    WC_ARRAY(wcast_shard) shards;   /* and of its shards, if it has any */
    WC_ARRAY(wc_bound) bound;
    WC_ARRAY(wc_walk) walks;
    WC_ARRAY(wc_tie) ties;
    WC_ARRAY(int64_t) extents; /* the copies' shapes and strides */
    WC_ARRAY(uint32_t) given;  /* for each tensor of the layout, the caller's index, if any */
    WC_ARRAY(struct wc_address_range) ranges;
} wc_binding;

/* Matches the tensors by name. Those that are absent are no error here. A destination whose name
 * the layout lacks is accepted if it is tied to one that it has; its private copy has no name. */
wcast_status wc_bind(wc_binding *binding, const wcast_tensor *tensors, size_t count);

/* The same for regions, unless `shards` is NULL. A zeroed shard stands for a whole tensor. Several
 * destinations may have one name. */
wcast_status wc_bind_regions(wc_binding *binding, const wcast_tensor *tensors,
                             const wcast_shard *shards, size_t count);

/* Fails, naming it, if the caller lacks that tensor of the layout. WC_NO_TENSOR passes. */
wcast_status wc_binding_require(const wc_binding *binding, uint32_t index);

void wc_binding_free(wc_binding *binding);

#endif
