/* Labels as buffer groups. A group's tensors are the label's fields, with the batch size as a first
 * dimension and a flag for each use: input, reply or both. */
#ifndef WC_BATCHER_LABELS_H
#define WC_BATCHER_LABELS_H

#include "pool/storage.h"

#include <weightcast/batcher.h>

enum { WC_FIELD_INPUT = 1U << 8, WC_FIELD_REPLY = 1U << 9 };

/* Fills in the shape and layout of zeroed groups. The caller frees the layouts in any case. */
wcast_status wc_labels_lay_out(const wcast_label *labels, size_t count, wc_buffer_group *groups);

/* Whether a group, which may be damaged, is one that a label could have made. */
bool wc_label_fits(const wc_buffer_group *group);

/* Describes the label that made a group, except for its deadline. The inputs and the replies are
 * one array, which the caller frees through label->inputs. */
wcast_status wc_label_describe(const wc_buffer_group *group, wcast_label *label);

/* Finds the field that each tensor names, which must have that use. With `all`, every such field
 * must be named. */
wcast_status wc_label_match(const wc_buffer_group *group, uint32_t use, bool all,
                            const wcast_tensor *tensors, size_t count,
                            uint8_t fields[WCAST_MAX_FIELDS]);

#endif
