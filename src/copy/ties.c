/* See ties.h. */
#include "copy/ties.h"

#include <stdlib.h>
#include <string.h>

enum { CHUNK_BYTES = 4 << 20 };

static wcast_status compare_on_gpu(const wc_memory *memory, const char *a, const char *b,
                                   size_t size_bytes, bool *equal) {
    char *chunk_of_a = malloc(2 * (size_t)CHUNK_BYTES);
    if (!chunk_of_a)
        return wc_fail_memory();
    char *chunk_of_b = chunk_of_a + CHUNK_BYTES;
    wcast_status status = WCAST_OK;
    for (size_t at = 0; *equal && at < size_bytes; at += CHUNK_BYTES) {
        size_t length = size_bytes - at < CHUNK_BYTES ? size_bytes - at : CHUNK_BYTES;
        status = memory->gpu->copy(memory->device, chunk_of_a, a + at, length);
        if (status == WCAST_OK)
            status = memory->gpu->copy(memory->device, chunk_of_b, b + at, length);
        *equal = status == WCAST_OK && memcmp(chunk_of_a, chunk_of_b, length) == 0;
    }
    free(chunk_of_a);
    return status;
}

static wcast_status check_tie(const wc_binding *binding, const wc_memory *memory, const char *slot,
                              wc_tie tie) {
    const wc_layout *layout = binding->layout;
    uint32_t first = binding->bound.at[tie.first].root, second = binding->bound.at[tie.second].root;
    const char *a = slot + layout->locations[first].offset,
               *b = slot + layout->locations[second].offset;
    size_t size_bytes = layout->locations[first].size_bytes;
    bool equal = layout->tensors[first].dtype == layout->tensors[second].dtype;
    if (equal && memory->device == WCAST_HOST)
        equal = memcmp(a, b, size_bytes) == 0;
    else if (equal)
        WC_TRY(compare_on_gpu(memory, a, b, size_bytes, &equal));
    if (equal)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "tensors \"%.200s\" and \"%.200s\" are tied in the destination, but are stored "
                   "with different values or dtypes; untie them, or tie them at the source",
                   binding->tensors.at[tie.first].name, binding->tensors.at[tie.second].name);
}

wcast_status wc_ties_check(const wc_binding *binding, const wc_memory *memory, uint64_t slot_offset,
                           const uint8_t *selection) {
    for (size_t i = 0; i < binding->tie_count; i++) {
        wc_tie tie = binding->ties.at[i];
        if (!selection || selection[binding->bound.at[tie.first].root] == WC_COPY ||
            selection[binding->bound.at[tie.second].root] == WC_COPY)
            WC_TRY(check_tie(binding, memory, memory->base + slot_offset, tie));
    }
    return WCAST_OK;
}
