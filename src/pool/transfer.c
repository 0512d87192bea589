/* Pinning the sets of a pool or batcher, and copying between them and a caller's tensors. */
#include "base/trace.h"
#include "pool/storage.h"

static wcast_status pin(wc_memory *memory, wcast_device device) {
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(device, &gpu));
    if (wc_memory_reach_again(memory, device))
        return WCAST_OK;
    return wc_fail(WCAST_ERR_DEVICE, "cannot pin its %zu bytes: %s", memory->size_bytes,
                   wcast_last_error());
}

wcast_status wc_storage_pin(wc_storage *storage, wcast_device device) {
    pthread_mutex_lock(&storage->mutex);
    wcast_status status = pin(&storage->memory, device);
    pthread_mutex_unlock(&storage->mutex);
    return status;
}

/* Shortens every tensor of the copiers' layout to its first rows, each staying where it is. */
static void set_rows(wc_buffer_group *group, uint32_t rows) {
    wc_layout *layout = &group->copy_layout;
    if (group->shape.rows == 0 || layout->count == 0 || layout->tensors[0].shape[0] == rows)
        return;
    for (uint32_t i = 0; i < layout->count; i++) {
        *(int64_t *)layout->tensors[i].shape = rows; /* this layout is a private copy */
        layout->locations[i].size_bytes = wcast_tensor_size(&layout->tensors[i]);
    }
    group->copiers[WC_INTO_SLOT].binding.valid = false;
    group->copiers[WC_OUT_OF_SLOT].binding.valid = false;
}

static wcast_status start_copy(wc_storage *storage, const wc_set_copy *copy) {
    wc_buffer_group *group = copy->group;
    wc_copier *copier = &group->copiers[copy->direction];
    if (!group->copy_layout.table)
        WC_TRY(wc_layout_decode(&group->copy_layout, group->layout.table,
                                group->layout.table_size_bytes));
    if (!copier->binding.layout)
        *copier = wc_copier_for(&group->copy_layout, "", copy->direction);
    set_rows(group, copy->rows);
    WC_TRY(wc_copier_check(copier));
    WC_TRY(wc_bind(&copier->binding, copy->tensors, copy->count));
    wc_transfer transfer = {.memory = &storage->memory,
                            .offset = group->offset + copy->set * group->layout.size_bytes,
                            .stream = copy->stream,
                            .completion = copy->completion};
    return wc_copier_run(copier, &transfer);
}

wcast_status wc_storage_copy(wc_storage *storage, const wc_set_copy *copy) {
    WC_RANGE(copy->direction == WC_OUT_OF_SLOT ? "upload" : "reply",
             wc_path_name(&storage->segment.path), copy->set);
    pthread_mutex_lock(&storage->mutex);
    wcast_status status = start_copy(storage, copy);
    pthread_mutex_unlock(&storage->mutex);
    return status;
}

wcast_status wc_storage_drain(wc_storage *storage, int64_t timeout_ns) {
    wc_failure failure = {0};
    wc_wait wait = wc_wait_for(timeout_ns);
    wait.firm = true; /* an interrupt check could call back in, and the mutex is held */
    pthread_mutex_lock(&storage->mutex);
    for (wc_buffer_group *group = storage->groups; group < storage->groups + storage->group_count;
         group++) {
        wc_failure_keep(&failure, wc_copier_drain(&group->copiers[WC_OUT_OF_SLOT], &wait));
        wc_failure_keep(&failure, wc_copier_drain(&group->copiers[WC_INTO_SLOT], &wait));
    }
    pthread_mutex_unlock(&storage->mutex);
    return wc_failure_take(&failure);
}
