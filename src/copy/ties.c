/* Compares the stored tensors behind two tied destinations, on a GPU a chunk at a time. */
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

wcast_status wc_tie_check(const wc_memory *memory, const wcast_tensor *first,
                          const wcast_tensor *second) {
    size_t size_bytes = wcast_tensor_size(first);
    bool equal = first->dtype == second->dtype && size_bytes == wcast_tensor_size(second);
    if (equal && first->data == second->data)
        return WCAST_OK;
    if (equal && memory->device == WCAST_HOST)
        equal = memcmp(first->data, second->data, size_bytes) == 0;
    else if (equal)
        WC_TRY(compare_on_gpu(memory, first->data, second->data, size_bytes, &equal));
    if (equal)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_MISMATCH,
                   "tensors \"%.200s\" and \"%.200s\" are tied in the destination, but are stored "
                   "with different values or dtypes; untie them, or tie them at the source",
                   first->name, second->name);
}

/* The caller's tensor at that position, as it is stored in the slot. */
static wcast_tensor stored(const wc_binding *binding, char *slot, uint32_t position) {
    uint32_t root = binding->bound.at[position].root;
    wcast_tensor tensor = wc_layout_tensor(binding->layout, root, 0, slot, WCAST_HOST);
    tensor.name = binding->tensors.at[position].name;
    return tensor;
}

wcast_status wc_ties_check(const wc_binding *binding, const wc_memory *memory, uint64_t slot_offset,
                           const uint8_t *selection) {
    for (size_t i = 0; i < binding->tie_count; i++) {
        wc_tie tie = binding->ties.at[i];
        if (selection && selection[binding->bound.at[tie.first].root] != WC_COPY &&
            selection[binding->bound.at[tie.second].root] != WC_COPY)
            continue;
        wcast_tensor first = stored(binding, memory->base + slot_offset, tie.first);
        wcast_tensor second = stored(binding, memory->base + slot_offset, tie.second);
        WC_TRY(wc_tie_check(memory, &first, &second));
    }
    return WCAST_OK;
}
