/* Opens a checkpoint's files, and holds an index and its shards to each other. */
#include "checkpoint/checkpoint.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "checkpoint/hub.h"
#include "cli/support/error.h"

bool cli_checkpoint_add(cli_checkpoint *checkpoint, cli_safetensors *file) {
    cli_safetensors *files =
        reallocarray(checkpoint->files, checkpoint->file_count + 1, sizeof *files);
    if (!files) {
        cli_safetensors_close(file);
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

static bool open_file(cli_checkpoint *checkpoint, const char *path) {
    cli_safetensors file;
    return cli_safetensors_open(&file, path) && cli_checkpoint_add(checkpoint, &file);
}

/* The shard of that row holds just the tensors that the index puts in it. */
static bool check_shard(const cli_safetensors *shard, const cli_index *index, size_t row) {
    const cli_index_row *rows = &index->rows[row];
    size_t count = cli_index_run(index, row);
    bool *is_there = calloc(count, sizeof *is_there);
    bool ok = is_there || cli_fail_memory();
    for (size_t i = 0; ok && i < shard->count; i++) {
        const char *name = shard->tensors[i].name;
        const cli_index_row *found = cli_index_find(index, rows->shard, name);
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

static bool open_shard(cli_checkpoint *checkpoint, const char *folder, const cli_index *index,
                       size_t row) {
    char path[PATH_MAX];
    return cli_hub_join(path, folder, index->rows[row].shard) && open_file(checkpoint, path) &&
           (check_shard(&checkpoint->files[checkpoint->file_count - 1], index, row) ||
            cli_fail("%s: %s", path, cli_error()));
}

static bool open_shards(cli_checkpoint *checkpoint, const char *path) {
    const char *slash = strrchr(path, '/');
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%.*s", slash ? (int)(slash + 1 - path) : 0, path);
    cli_index index;
    bool ok = cli_index_open(&index, path);
    for (size_t row = 0; ok && row < index.count; row += cli_index_run(&index, row))
        ok = open_shard(checkpoint, folder, &index, row) ||
             cli_fail("%s: shard %s", path, cli_error());
    cli_index_close(&index);
    return ok;
}

bool cli_checkpoint_open(cli_checkpoint *checkpoint, const char *path) {
    *checkpoint = (cli_checkpoint){0};
    char found[PATH_MAX];
    if (cli_hub_is_folder(path)) {
        if (!cli_hub_find(found, path))
            return false;
        path = found;
    }
    return (cli_hub_is_index(path) ? open_shards(checkpoint, path) : open_file(checkpoint, path)) &&
           (checkpoint->count > 0 || cli_fail("%s: it holds no tensors", path));
}

void cli_checkpoint_close(cli_checkpoint *checkpoint) {
    for (size_t i = 0; i < checkpoint->file_count; i++)
        cli_safetensors_close(&checkpoint->files[i]);
    free(checkpoint->files);
    free(checkpoint->tensors);
    *checkpoint = (cli_checkpoint){0};
}
