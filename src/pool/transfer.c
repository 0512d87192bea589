/* Pinning a store, and copies between its sets and a caller's tensors on the host or a GPU. */
#include "base/trace.h"
#include "pool/store.h"

static wcast_status pin(wc_memory *memory, wcast_device device) {
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(device, &gpu));
    if (wc_memory_reach_again(memory, device))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_DEVICE, "cannot pin its %zu bytes: %s", memory->size_bytes,
                   wcast_last_error());
}

wcast_status wc_store_pin(wc_store *store, wcast_device device) {
    pthread_mutex_lock(&store->mutex);
    wcast_status status = pin(&store->memory, device);
    pthread_mutex_unlock(&store->mutex);
    return status;
}

/* Shortens every tensor of the copiers' layout to its first rows, each staying where it is. */
static void cut_to(wc_shelf *shelf, uint32_t rows) {
    wc_layout *cut = &shelf->cut;
    if (shelf->shape.rows == 0 || cut->count == 0 || cut->tensors[0].shape[0] == rows)
        return;
    for (uint32_t i = 0; i < cut->count; i++) {
        *(int64_t *)cut->tensors[i].shape = rows; /* in its private table */
        cut->places[i].size_bytes = wcast_tensor_size(&cut->tensors[i]);
    }
    shelf->copiers[WC_INTO_SLOT].binding.valid = false;
    shelf->copiers[WC_OUT_OF_SLOT].binding.valid = false;
}

static wcast_status run(wc_store *store, const wc_set_copy *copy) {
    wc_shelf *shelf = copy->shelf;
    wc_copier *copier = &shelf->copiers[copy->direction];
    if (!shelf->cut.table)
        WC_TRY(wc_layout_decode(&shelf->cut, shelf->layout.table, shelf->layout.table_size_bytes));
    if (!copier->binding.layout)
        *copier = wc_copier_for(&shelf->cut, "", copy->direction);
    cut_to(shelf, copy->rows);
    WC_TRY(wc_copier_check(copier));
    WC_TRY(wc_bind(&copier->binding, copy->tensors, copy->count));
    wc_transfer transfer = {.memory = &store->memory,
                            .offset = shelf->offset + copy->set * shelf->layout.size_bytes,
                            .stream = copy->stream,
                            .completion = copy->completion};
    return wc_copier_run(copier, &transfer);
}

wcast_status wc_store_copy(wc_store *store, const wc_set_copy *copy) {
    WC_RANGE(copy->direction == WC_OUT_OF_SLOT ? "upload" : "reply",
             wc_path_name(&store->segment.path), copy->set);
    pthread_mutex_lock(&store->mutex);
    wcast_status status = run(store, copy);
    pthread_mutex_unlock(&store->mutex);
    return status;
}

wcast_status wc_store_drain(wc_store *store, int64_t timeout_ns) {
    wc_failure failure = {0};
    wc_wait wait = wc_wait_for(timeout_ns);
    wait.firm = true; /* an interrupt check could call back in, and the mutex is held */
    pthread_mutex_lock(&store->mutex);
    for (wc_shelf *shelf = store->shelves; shelf < store->shelves + store->shelf_count; shelf++) {
        wc_failure_keep(&failure, wc_copier_drain(&shelf->copiers[WC_OUT_OF_SLOT], &wait));
        wc_failure_keep(&failure, wc_copier_drain(&shelf->copiers[WC_INTO_SLOT], &wait));
    }
    pthread_mutex_unlock(&store->mutex);
    return wc_failure_take(&failure);
}
