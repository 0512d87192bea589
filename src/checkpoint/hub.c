/* Which files of a folder are its weights. */
#include "checkpoint/hub.h"

#include "checkpoint/config.h"
#include "checkpoint/mapped_file.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* The first of these that a folder has decides. */
static const struct {
    const char *pattern;
    const char *refusal; /* NULL for what can be read */
} kinds[] = {
    {WC_HUB_FILE, NULL},
    {WC_HUB_INDEX, NULL},
    {"*.safetensors.index.json", NULL},
    {"*.safetensors*.index*.json", NULL}, /* a variant's */
    {"*[0-9]-of-[0-9]*.safetensors", "it is a shard, and the folder has no " WC_HUB_INDEX},
    {"*.safetensors", NULL},
    {"*model*.bin", "only safetensors can be read, and it is a PyTorch .bin checkpoint; load the "
                    "model and call save_pretrained"},
    {"*.bin", "only safetensors can be read; convert it with safetensors.torch.save_file"},
    {"*.pt", "only safetensors can be read; convert it with safetensors.torch.save_file"},
    {"*.pth", "only safetensors can be read; convert it with safetensors.torch.save_file"},
    {"snapshots", "this is a model in the hub's cache; name one of the folders in it"},
};

#define ELSEWHERE "; save to another folder"

/* The files that some loader takes in place of a model's weights, or of an adapter's. */
static const struct {
    bool is_adapter;
    const char *pattern, *refusal;
} rivals[] = {
    {false, WC_ADAPTER_CONFIG,
     "it makes loaders read the folder's adapter, and the version has no \"" WC_ADAPTER_CONFIG
     "\" in its meta" ELSEWHERE ", or, if the version is that adapter, to its " WC_HUB_ADAPTER},
    {false, "consolidated*.safetensors", "vLLM would load it, and not the new weights" ELSEWHERE},
    {false, "diffusion_pytorch_model*",
     "Diffusers would load it, and not the new weights" ELSEWHERE},
    {false, "open_clip_*model.*", "OpenCLIP would load it, and not the new weights" ELSEWHERE},
    {true, WC_HUB_FILE, "the folder holds a whole model, and the version is an adapter" ELSEWHERE},
    {true, WC_HUB_INDEX, "the folder holds a whole model, and the version is an adapter" ELSEWHERE},
};

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, FNM_PERIOD) == 0;
}

static bool ends_in_slash(const char *path) {
    return *path && path[strlen(path) - 1] == '/';
}

bool wc_hub_is_folder(const char *path) {
    struct stat status;
    return ends_in_slash(path) || (stat(path, &status) == 0 && S_ISDIR(status.st_mode));
}

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* The index of the variant "ema" is model.safetensors.index.ema.json. */
bool wc_hub_is_index(const char *path) {
    return fnmatch("*.index*.json", last_part(path), 0) == 0;
}

bool wc_hub_is_adapter(const char *path) {
    return strcmp(last_part(path), WC_HUB_ADAPTER) == 0;
}

const char *wc_hub_split(char folder[PATH_MAX], const char *path) {
    const char *name = last_part(path);
    if (name == path)
        snprintf(folder, PATH_MAX, "./");
    else
        snprintf(folder, PATH_MAX, "%.*s", (int)(name - path), path);
    return name;
}

wcast_status wc_hub_join(char path[PATH_MAX], const char *folder, const char *name) {
    const char *slash = !*folder || ends_in_slash(folder) ? "" : "/";
    if (snprintf(path, PATH_MAX, "%s%s%s", folder, slash, name) < PATH_MAX)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_LIMIT, "%.200s%s%.200s: the path is too long", folder, slash, name);
}

/* Counts the names that match, and keeps the first and the last in alphabetical order. */
typedef struct found {
    size_t count;
    char first[NAME_MAX + 1], last[NAME_MAX + 1];
} found;

static found look_for(DIR *listing, const char *pattern) {
    found names = {0};
    rewinddir(listing);
    for (const struct dirent *entry; (entry = readdir(listing));) {
        if (!matches(pattern, entry->d_name))
            continue;
        if (names.count++ == 0 || strcmp(entry->d_name, names.first) < 0)
            snprintf(names.first, sizeof names.first, "%s", entry->d_name);
        if (strcmp(entry->d_name, names.last) > 0)
            snprintf(names.last, sizeof names.last, "%s", entry->d_name);
    }
    return names;
}

static wcast_status choose(char path[PATH_MAX], const char *folder, DIR *listing) {
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        found names = look_for(listing, kinds[i].pattern);
        if (names.count == 0)
            continue;
        WC_TRY(wc_hub_join(path, folder, names.first));
        if (kinds[i].refusal)
            return wc_about_path(wc_fail(WCAST_ERR_REFUSED, "%s", kinds[i].refusal), path);
        if (names.count == 1)
            return WCAST_OK;
        return wc_about_path(
            wc_fail(WCAST_ERR_REFUSED, "it has both %s and %s; name one", names.first, names.last),
            folder);
    }
    return wc_about_path(
        wc_fail(WCAST_ERR_NOT_FOUND, "it has no " WC_HUB_FILE ", and no " WC_HUB_INDEX), folder);
}

/* A configuration that cannot be read names no file: the weights may be of use without it. */
static wcast_status find_named(char name[PATH_MAX], const char *folder) {
    char path[PATH_MAX];
    wc_config config;
    *name = '\0';
    WC_TRY(wc_hub_join(path, folder, WC_MODEL_CONFIG));
    if (wc_config_read(&config, path) != WCAST_OK)
        return WCAST_OK;
    wcast_status status = wc_config_weights(&config, name);
    free(config.json);
    if (status == WCAST_OK && wc_leaves_folder(name))
        status = wc_fail(WCAST_ERR_REFUSED, "its weights \"%.200s\" are outside the folder", name);
    return wc_about_path(status, path);
}

wcast_status wc_hub_find(char path[PATH_MAX], const char *folder) {
    char name[PATH_MAX];
    WC_TRY(find_named(name, folder));
    if (*name)
        return wc_hub_join(path, folder, name);
    DIR *listing = opendir(folder);
    if (!listing)
        return wc_fail_errno("%.600s", folder);
    wcast_status status = choose(path, folder, listing);
    closedir(listing);
    return status;
}

static wcast_status refuse_rivals(const char *folder, bool is_adapter, DIR *listing) {
    for (size_t i = 0; i < sizeof rivals / sizeof *rivals; i++) {
        found names = look_for(listing, rivals[i].pattern);
        if (rivals[i].is_adapter != is_adapter || names.count == 0)
            continue;
        char path[PATH_MAX];
        WC_TRY(wc_hub_join(path, folder, names.first));
        return wc_about_path(wc_fail(WCAST_ERR_REFUSED, "%s", rivals[i].refusal), path);
    }
    return WCAST_OK;
}

wcast_status wc_hub_check_replaceable(const char *folder, bool is_adapter) {
    DIR *listing = opendir(folder);
    if (!listing)
        return errno == ENOENT ? WCAST_OK : wc_fail_errno("%.600s", folder);
    wcast_status status = refuse_rivals(folder, is_adapter, listing);
    closedir(listing);
    return status;
}

wcast_status wc_hub_open_index(wc_index *index, const char *folder) {
    *index = (wc_index){0};
    char path[PATH_MAX];
    WC_TRY(wc_hub_join(path, folder, WC_HUB_INDEX));
    wcast_status status = access(path, F_OK) == 0 ? wc_index_open(index, path) : WCAST_OK;
    if (status != WCAST_OK)
        wc_set_message("%s; mend or remove it, or loaders may take the old shards",
                       wcast_last_error());
    return status;
}

static wcast_status remove_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    WC_TRY(wc_hub_join(path, folder, name));
    if (unlink(path) != 0 && errno != ENOENT)
        return wc_fail_errno("saved, but the old %.600s cannot be removed", path);
    return WCAST_OK;
}

/* Some loaders prefer an index to the one file, and without an index take every safetensors file.
 * So the index goes last: until then they load the old model or fail, and never mix the two. */
wcast_status wc_hub_remove_shards(const wc_index *index, const char *folder) {
    for (size_t row = 0; row < index->count; row += wc_index_count_in_shard(index, row)) {
        const char *shard = index->rows[row].shard;
        while (strncmp(shard, "./", 2) == 0)
            shard += 2;
        bool is_old_shard = matches("*.safetensors", shard) && !strchr(shard, '/') &&
                            strcmp(shard, WC_HUB_FILE) != 0;
        if (is_old_shard)
            WC_TRY(remove_file(folder, shard));
    }
    return index->count > 0 ? remove_file(folder, WC_HUB_INDEX) : WCAST_OK;
}
