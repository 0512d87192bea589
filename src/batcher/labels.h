/* Labels as shelves. A shelf's tensors are the label's fields with the batch as a first dimension,
 * flagged by use. */
#ifndef WC_BATCHER_LABELS_H
#define WC_BATCHER_LABELS_H

#include "pool/store.h"

#include <weightcast/batcher.h>

enum { WC_FIELD_INPUT = 1U << 8, WC_FIELD_REPLY = 1U << 9 };

/* Fills in the shape and layout of zeroed shelves. The caller frees the layouts in any case. */
wcast_status wc_labels_lay_out(const wcast_label *labels, size_t count, wc_shelf *shelves);

/* Whether a shelf, which may be damaged, is one that a label could have made. */
bool wc_label_fits(const wc_shelf *shelf);

/* The inverse, but for the deadline. The caller frees label->inputs, which the replies follow. */
wcast_status wc_label_describe(const wc_shelf *shelf, wcast_label *label);

/* Finds the field that each tensor names, which must have that use. With `all`, none may lack. */
wcast_status wc_label_match(const wc_shelf *shelf, uint32_t use, bool all,
                            const wcast_tensor *tensors, size_t count,
                            uint8_t fields[WCAST_MAX_FIELDS]);

#endif
