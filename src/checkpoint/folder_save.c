/* Decides which files of a folder a save replaces, and replaces them in a safe order. */
#include "checkpoint/folder_save.h"

#include "checkpoint/config.h"
#include "checkpoint/hub.h"
#include "checkpoint/mapped_file.h"

#include <stdlib.h>
#include <string.h>

wcast_status wc_folder_save_open(wc_folder_save *save, const char *folder) {
    save->folder = folder;
    save->weights = save->unfinished = save->generation = save->config = WC_ATOMIC_FILE_CLOSED;
    WC_TRY(wc_hub_open_index(&save->old_index, folder));
    return wc_about_path(wc_atomic_file_open_in(&save->weights, folder, WC_HUB_FILE), folder);
}

/* One configuration file: what the folder has, and what it should have. */
typedef struct change {
    const char *name;
    wc_config old, new;
} change;

static void free_change(change *file) {
    free(file->old.json);
    free(file->new.json);
}

static bool is_needed(const change *file) {
    return file->new.json && (!file->old.json || file->old.is_unfinished ||
                              strcmp(file->old.json, file->new.json) != 0);
}

static wcast_status read_old(const wc_folder_save *save, change *file) {
    char path[PATH_MAX];
    WC_TRY(wc_hub_join(path, save->folder, file->name));
    wcast_status status = wc_config_read(&file->old, path);
    if (status != WCAST_OK)
        wc_set_message("%s; mend or remove it", wcast_last_error());
    return status;
}

static wcast_status write_aside(const wc_folder_save *save, wc_atomic_file *aside,
                                const change *file, bool is_unfinished) {
    wcast_status status = wc_atomic_file_open_in(aside, save->folder, file->name);
    if (status == WCAST_OK)
        status = wc_config_write(&(wc_config){file->new.json, is_unfinished}, aside->fd);
    return wc_about_path(status, save->folder);
}

static wcast_status write_config_aside(wc_folder_save *save, const change *config) {
    WC_TRY(write_aside(save, &save->unfinished, config, true));
    return write_aside(save, &save->config, config, false);
}

static wcast_status prepare_adapter(wc_folder_save *save, change *config) {
    WC_TRY(wc_hub_check_replaceable(save->folder, true));
    WC_TRY(read_old(save, config));
    wc_atomic_file_close(&save->weights);
    WC_TRY(wc_about_path(wc_atomic_file_open_in(&save->weights, save->folder, WC_HUB_ADAPTER),
                         save->folder));
    return is_needed(config) ? write_config_aside(save, config) : WCAST_OK;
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

/* The new configuration is the version's own, or else the folder's, fitted to the tensors. */
static wcast_status fit_config(change *config, const wcast_tensor *tensors, size_t count,
                               const char *meta) {
    wc_config own;
    WC_TRY(wc_config_from_meta(&own, meta, config->name));
    const wc_config *chosen = own.json ? &own : &config->old;
    wcast_status status = chosen->json
                              ? wc_config_fit(&config->new, chosen, chosen == &own, tensors, count)
                              : WCAST_OK;
    free(own.json);
    return status;
}

static wcast_status prepare_model(wc_folder_save *save, change *config, change *generation,
                                  const wcast_tensor *tensors, size_t count, const char *meta) {
    WC_TRY(wc_hub_check_replaceable(save->folder, false));
    WC_TRY(read_old(save, config));
    WC_TRY(check_names_no_other_file(save, &config->old));
    WC_TRY(fit_config(config, tensors, count, meta));
    WC_TRY(wc_config_from_meta(&generation->new, meta, generation->name));
    if (generation->new.json)
        WC_TRY(read_old(save, generation));
    if (is_needed(generation))
        WC_TRY(write_aside(save, &save->generation, generation, false));
    bool is_marked = is_needed(config) || (config->new.json &&is_needed(generation));
    return is_marked ? write_config_aside(save, config) : WCAST_OK;
}

wcast_status wc_folder_save_prepare(wc_folder_save *save, const wcast_tensor *tensors, size_t count,
                                    const char *meta) {
    change adapter = {.name = WC_ADAPTER_CONFIG}, model = {.name = WC_MODEL_CONFIG},
           generation = {.name = WC_GENERATION_CONFIG};
    WC_TRY(wc_config_from_meta(&adapter.new, meta, adapter.name));
    wcast_status status = adapter.new.json
                              ? prepare_adapter(save, &adapter)
                              : prepare_model(save, &model, &generation, tensors, count, meta);
    free_change(&adapter);
    free_change(&model);
    free_change(&generation);
    return status;
}

static wcast_status if_open(const wc_folder_save *save, wc_atomic_file *file,
                            wcast_status (*step)(wc_atomic_file *file)) {
    return file->fd < 0 ? WCAST_OK : wc_about_path(step(file), save->folder);
}

wcast_status wc_folder_save_commit(wc_folder_save *save) {
    wc_atomic_file *before_shards[] = {&save->unfinished, &save->weights, &save->generation};
    size_t count = sizeof before_shards / sizeof before_shards[0];
    WC_TRY(if_open(save, &save->config, wc_atomic_file_sync));
    for (size_t i = 0; i < count; i++)
        WC_TRY(if_open(save, before_shards[i], wc_atomic_file_sync));
    for (size_t i = 0; i < count; i++)
        WC_TRY(if_open(save, before_shards[i], wc_atomic_file_place));
    WC_TRY(wc_hub_remove_shards(&save->old_index, save->folder));
    return if_open(save, &save->config, wc_atomic_file_place);
}

void wc_folder_save_close(wc_folder_save *save) {
    wc_atomic_file_close(&save->weights);
    wc_atomic_file_close(&save->unfinished);
    wc_atomic_file_close(&save->generation);
    wc_atomic_file_close(&save->config);
    wc_index_close(&save->old_index);
}
