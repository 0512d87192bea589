/* Opens a checkpoint's files, and holds an index and its shards to each other. */
#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/hub.h"
#include "cli/support/error.h"

bool wc_checkpoint_add(wc_checkpoint *checkpoint, wc_safetensors *file) {
    wc_safetensors *files =
        reallocarray(checkpoint->files, checkpoint->file_count + 1, sizeof *files);
    if (!files) {
        wc_safetensors_close(file);
        return cli_fail_memory();
    }
    checkpoint->files = files;
    files[checkpoint->file_count++] = *file;
    wcast_tensor *tensors =
        reallocarray(checkpoint->tensors, checkpoint->count + file->count + 1, sizeof *tensors);
    if (!tensors)
        return cli_fail_memory();
    checkpoint->tensors = tensors;
    memcpy(tensors + checkpoint->count, file->tensors, file->count * sizeof *tensors);
    checkpoint->count += file->count;
    checkpoint->size_bytes += file->size_bytes;
    return true;
}

static bool open_file(wc_checkpoint *checkpoint, const char *path) {
    wc_safetensors file;
    return wc_safetensors_open(&file, path) && wc_checkpoint_add(checkpoint, &file);
}

/* The shard of that row holds just the tensors that the index puts in it. */
static bool check_shard(const wc_safetensors *shard, const wc_index *index, size_t row) {
    const wc_index_row *rows = &index->rows[row];
    size_t count = wc_index_count_in_shard(index, row);
    bool *is_there = calloc(count, sizeof *is_there);
    bool ok = is_there || cli_fail_memory();
    for (size_t i = 0; ok && i < shard->count; i++) {
        const char *name = shard->tensors[i].name;
        const wc_index_row *found = wc_index_find(index, rows->shard, name);
        if (found)
            is_there[found - rows] = true;
        else
            ok = cli_fail("it has tensor \"%s\", which the index does not put there", name);
    }
    for (size_t i = 0; ok && i < count; i++)
        ok = is_there[i] ||
             cli_fail("it lacks tensor \"%s\", which the index puts there", rows[i].tensor);
    free(is_there);
    return ok;
}

static bool open_shard(wc_checkpoint *checkpoint, const char *folder, const wc_index *index,
                       size_t row) {
    char path[PATH_MAX];
    return wc_hub_join(path, folder, index->rows[row].shard) && open_file(checkpoint, path) &&
           (check_shard(&checkpoint->files[checkpoint->file_count - 1], index, row) ||
            cli_fail("%s: %s", path, cli_error()));
}

static bool open_shards(wc_checkpoint *checkpoint, const char *path) {
    const char *slash = strrchr(path, '/');
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s", slash ? (int)(slash + 1 - path) : 0, path);
    wc_index index;
    bool ok = wc_index_open(&index, path);
    for (size_t row = 0; ok && row < index.count; row += wc_index_count_in_shard(&index, row))
        ok = open_shard(checkpoint, folder, &index, row) ||
             cli_fail("%s: shard %s", path, cli_error());
    wc_index_close(&index);
    return ok;
}

bool wc_checkpoint_open(wc_checkpoint *checkpoint, const char *path) {
    *checkpoint = (wc_checkpoint){0};
    char found[PATH_MAX];
    if (wc_hub_is_folder(path)) {
        if (!wc_hub_find(found, path))
            return false;
        path = found;
    }
    return (wc_hub_is_index(path) ? open_shards(checkpoint, path) : open_file(checkpoint, path)) &&
           (checkpoint->count > 0 || cli_fail("%s: it holds no tensors", path));
}

void wc_checkpoint_close(wc_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->file_count; i++)
        wc_safetensors_close(&checkpoint->files[i]);
    free(checkpoint->files);
    free(checkpoint->tensors);
    *checkpoint = (wc_checkpoint){0};
}
