/* Opens a checkpoint's files, and checks that an index and its shards agree. */
#include "checkpoint/checkpoint.h"

#include "checkpoint/hub.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wcast_status wc_checkpoint_add(wc_checkpoint *checkpoint, wc_safetensors *file) {
    wc_safetensors *files =
        reallocarray(checkpoint->files, checkpoint->file_count + 1, sizeof *files);
    if (!files) {
        wc_safetensors_close(file);
        return wc_fail_memory();
    }
    checkpoint->files = files;
    files[checkpoint->file_count++] = *file;
    wcast_tensor *tensors =
        reallocarray(checkpoint->tensors, checkpoint->count + file->count + 1, sizeof *tensors);
    if (!tensors)
        return wc_fail_memory();
    checkpoint->tensors = tensors;
    memcpy(tensors + checkpoint->count, file->tensors, file->count * sizeof *tensors);
    checkpoint->count += file->count;
    checkpoint->size_bytes += file->size_bytes;
    return WCAST_OK;
}

static wcast_status open_file(wc_checkpoint *checkpoint, const char *path) {
    wc_safetensors file;
    WC_TRY(wc_safetensors_open(&file, path));
    return wc_checkpoint_add(checkpoint, &file);
}

/* `is_there` has a flag for each of the `count` rows that the index has for the shard. */
static wcast_status match_rows(const wc_safetensors *shard, const wc_index *index,
                               const wc_index_row *rows, size_t count, bool *is_there) {
    for (size_t i = 0; i < shard->count; i++) {
        const char *name = shard->tensors[i].name;
        const wc_index_row *found = wc_index_find(index, rows->shard, name);
        if (!found)
            return wc_fail(WCAST_ERR_REFUSED,
                           "it has tensor \"%.200s\", which the index does not put there", name);
        is_there[found - rows] = true;
    }
    for (size_t i = 0; i < count; i++)
        if (!is_there[i])
            return wc_fail(WCAST_ERR_REFUSED,
                           "it lacks tensor \"%.200s\", which the index puts there",
                           rows[i].tensor);
    return WCAST_OK;
}

/* Fails unless the shard of that row holds just the tensors that the index puts in it. */
static wcast_status check_shard(const wc_safetensors *shard, const wc_index *index, size_t row) {
    size_t count = wc_index_count_in_shard(index, row);
    bool *is_there = calloc(count, sizeof *is_there);
    if (!is_there)
        return wc_fail_memory();
    wcast_status status = match_rows(shard, index, &index->rows[row], count, is_there);
    free(is_there);
    return status;
}

static wcast_status open_shard(wc_checkpoint *checkpoint, const char *folder, const wc_index *index,
                               size_t row) {
    char path[PATH_MAX];
    WC_TRY(wc_hub_join(path, folder, index->rows[row].shard));
    WC_TRY(open_file(checkpoint, path));
    return wc_about_path(check_shard(&checkpoint->files[checkpoint->file_count - 1], index, row),
                         path);
}

static wcast_status open_shards(wc_checkpoint *checkpoint, const char *path) {
    char folder[PATH_MAX];
    wc_hub_split(folder, path);
    wc_index index;
    WC_TRY(wc_index_open(&index, path));
    wcast_status status = WCAST_OK;
    for (size_t row = 0; status == WCAST_OK && row < index.count;
         row += wc_index_count_in_shard(&index, row))
        status = open_shard(checkpoint, folder, &index, row);
    wc_index_close(&index);
    if (status != WCAST_OK)
        wc_set_message("shard %s", wcast_last_error());
    return wc_about_path(status, path);
}

wcast_status wc_checkpoint_open(wc_checkpoint *checkpoint, const char *path) {
    *checkpoint = (wc_checkpoint){0};
    char found[PATH_MAX];
    if (wc_hub_is_folder(path)) {
        WC_TRY(wc_hub_find(found, path));
        snprintf(checkpoint->folder, sizeof checkpoint->folder, "%s", path);
        path = found;
    } else if (wc_hub_is_index(path)) {
        wc_hub_split(checkpoint->folder, path);
    }
    checkpoint->is_adapter = wc_hub_is_adapter(path);
    WC_TRY(wc_hub_is_index(path) ? open_shards(checkpoint, path) : open_file(checkpoint, path));
    if (checkpoint->count == 0)
        return wc_about_path(wc_fail(WCAST_ERR_REFUSED, "it holds no tensors"), path);
    return WCAST_OK;
}

void wc_checkpoint_close(wc_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->file_count; i++)
        wc_safetensors_close(&checkpoint->files[i]);
    free(checkpoint->files);
    free(checkpoint->tensors);
    *checkpoint = (wc_checkpoint){0};
}
