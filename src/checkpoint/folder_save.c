/* Decides which files of a folder a save replaces, and replaces them in a safe order. */
#include "checkpoint/folder_save.h"

#include "checkpoint/hub.h"
#include "checkpoint/mapped_file.h"
#include "shm/wait.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

/* A save holds the lock only to read and replace files, not to write the weights. */
#define LOCK_TIMEOUT_NS (300 * WCAST_SECOND)

/* One configuration file: what the folder has, and what it should have. */
typedef struct change {
    const char *name;
    wc_config old;
    char *new;            /* NULL if the save has none */
    wc_atomic_file aside; /* open only if it is needed */
} change;

/* What a save changes besides the weights. */
typedef struct plan {
    wc_index old_index;
    change config, generation;
    wc_atomic_file unfinished;
    wc_config fitted;
} plan;

static void free_plan(plan *todo) {
    wc_atomic_file_close(&todo->unfinished);
    wc_atomic_file_close(&todo->generation.aside);
    wc_atomic_file_close(&todo->config.aside);
    free(todo->generation.old.json);
    free(todo->config.old.json);
    free(todo->fitted.json);
    wc_index_close(&todo->old_index);
    free(todo);
}

static wcast_status read_old(const wc_folder_save *save, change *file, const char *name) {
    char path[PATH_MAX];
    file->name = name;
    WC_TRY(wc_hub_join(path, save->folder, name));
    wcast_status status = wc_config_read(&file->old, path);
    if (status != WCAST_OK)
        wc_set_message("%s; mend or remove it", wcast_last_error());
    return status;
}

static wcast_status check_names_no_other_file(const wc_folder_save *save, const wc_config *config) {
    char name[PATH_MAX];
    WC_TRY(wc_config_weights(config, name));
    if (!*name || strcmp(name, WC_HUB_FILE) == 0 || strcmp(name, WC_HUB_INDEX) == 0)
        return WCAST_OK;
    return wc_about_path(wc_fail(WCAST_ERR_REFUSED,
                                 "\"transformers_weights\" in its " WC_MODEL_CONFIG
                                 " makes loaders read %.200s; save to another folder, or remove "
                                 "that key and that file",
                                 name),
                         save->folder);
}

/* A model's new configuration is the version's own, or else the folder's, fitted to the tensors. */
static wcast_status make_plan(const wc_folder_save *save, plan *todo) {
    WC_TRY(wc_hub_check_replaceable(save->folder, save->adapter.json != NULL));
    if (save->adapter.json) {
        todo->config.new = save->adapter.json;
        return read_old(save, &todo->config, WC_ADAPTER_CONFIG);
    }
    WC_TRY(wc_hub_open_index(&todo->old_index, save->folder));
    WC_TRY(read_old(save, &todo->config, WC_MODEL_CONFIG));
    WC_TRY(check_names_no_other_file(save, &todo->config.old));
    const wc_config *chosen = save->model.json ? &save->model : &todo->config.old;
    if (chosen->json)
        WC_TRY(wc_config_fit(&todo->fitted, chosen, chosen == &save->model, &save->bytes));
    todo->config.new = todo->fitted.json;
    todo->generation.new = save->generation.json;
    return todo->generation.new ? read_old(save, &todo->generation, WC_GENERATION_CONFIG)
                                : WCAST_OK;
}

static bool is_needed(const change *file) {
    return file->new &&
           (!file->old.json || file->old.is_unfinished || strcmp(file->old.json, file->new) != 0);
}

static wcast_status write_aside(const wc_folder_save *save, wc_atomic_file *aside, const char *name,
                                wc_config config) {
    WC_TRY(wc_atomic_file_open_in(aside, save->folder, name));
    WC_TRY(wc_config_write(&config, aside->fd));
    return wc_atomic_file_sync(aside);
}

/* The unfinished file has the folder's own configuration, so that a kill does not lose that. */
static wcast_status write_configs_aside(const wc_folder_save *save, plan *todo) {
    change *config = &todo->config, *generation = &todo->generation;
    if (is_needed(generation))
        WC_TRY(write_aside(save, &generation->aside, generation->name,
                           (wc_config){generation->new, false}));
    if (!config->new || !(is_needed(config) || is_needed(generation)))
        return WCAST_OK;
    char *kept = config->old.json ? config->old.json : config->new;
    WC_TRY(write_aside(save, &todo->unfinished, config->name, (wc_config){kept, true}));
    return write_aside(save, &config->aside, config->name, (wc_config){config->new, false});
}

static wcast_status place_if_open(const wc_folder_save *save, wc_atomic_file *file) {
    return file->fd < 0 ? WCAST_OK : wc_about_path(wc_atomic_file_place(file), save->folder);
}

static wcast_status carry_out(wc_folder_save *save, plan *todo) {
    WC_TRY(wc_about_path(write_configs_aside(save, todo), save->folder));
    WC_TRY(place_if_open(save, &todo->unfinished));
    WC_TRY(place_if_open(save, &save->weights));
    WC_TRY(wc_hub_remove_shards(&todo->old_index, save->folder));
    WC_TRY(place_if_open(save, &todo->generation.aside));
    return place_if_open(save, &todo->config.aside);
}

/* A rehearsal only finds out whether the folder is refused. */
static wcast_status replace_files(wc_folder_save *save, bool is_rehearsal) {
    plan *todo = calloc(1, sizeof *todo);
    if (!todo)
        return wc_fail_memory();
    todo->unfinished = todo->config.aside = todo->generation.aside = WC_ATOMIC_FILE_CLOSED;
    wcast_status status = make_plan(save, todo);
    if (status == WCAST_OK && !is_rehearsal)
        status = carry_out(save, todo);
    free_plan(todo);
    return status;
}

static wcast_status lock(int folder) {
    wc_wait wait = wc_wait_for(LOCK_TIMEOUT_NS);
    while (flock(folder, LOCK_EX | LOCK_NB) != 0) {
        if (errno != EWOULDBLOCK)
            return wc_fail_errno("cannot lock it");
        WC_TRY(wc_wait_poll(&wait, "another process to unlock the folder"));
    }
    return WCAST_OK;
}

static wcast_status replace_files_in_turn(wc_folder_save *save, bool is_rehearsal) {
    int folder = open(save->folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return wc_about_path(wc_fail_errno("cannot open it"), save->folder);
    wcast_status status = wc_about_path(lock(folder), save->folder);
    if (status == WCAST_OK)
        status = replace_files(save, is_rehearsal);
    flock(folder, LOCK_UN); /* or a child that was forked meanwhile would keep it */
    close(folder);
    return status;
}

static wcast_status open_weights(wc_folder_save *save, const char *name) {
    return wc_about_path(wc_atomic_file_open_in(&save->weights, save->folder, name), save->folder);
}

wcast_status wc_folder_save_open(wc_folder_save *save, const char *folder) {
    *save = (wc_folder_save){.folder = folder};
    return open_weights(save, WC_HUB_FILE);
}

wcast_status wc_folder_save_prepare(wc_folder_save *save, const wcast_tensor *tensors, size_t count,
                                    const char *meta) {
    save->bytes = wc_float_bytes_of(tensors, count);
    WC_TRY(wc_config_from_meta(&save->adapter, meta, WC_ADAPTER_CONFIG));
    WC_TRY(wc_config_from_meta(&save->model, meta, WC_MODEL_CONFIG));
    WC_TRY(wc_config_from_meta(&save->generation, meta, WC_GENERATION_CONFIG));
    if (!save->weights.new_folder)
        WC_TRY(replace_files_in_turn(save, true));
    if (!save->adapter.json)
        return WCAST_OK;
    wc_atomic_file_close(&save->weights);
    return open_weights(save, WC_HUB_ADAPTER);
}

wcast_status wc_folder_save_commit(wc_folder_save *save) {
    WC_TRY(wc_about_path(wc_atomic_file_sync(&save->weights), save->folder));
    bool is_made = save->weights.new_folder && mkdir(save->folder, 0777) == 0;
    if (save->weights.new_folder && !is_made && errno != EEXIST)
        return wc_about_path(wc_fail_errno("cannot make the folder"), save->folder);
    wcast_status status = replace_files_in_turn(save, false);
    if (status != WCAST_OK && is_made)
        rmdir(save->folder); /* only if it is empty */
    return status;
}

void wc_folder_save_close(wc_folder_save *save) {
    wc_atomic_file_close(&save->weights);
    free(save->adapter.json);
    free(save->model.json);
    free(save->generation.json);
}
