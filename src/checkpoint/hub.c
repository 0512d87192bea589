/* Which files of a folder are its weights. */
#include "checkpoint/hub.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/support/error.h"

/* The first of these that a folder has decides. */
static const struct {
    const char *pattern;
    const char *refusal; /* NULL for what can be read */
} kinds[] = {
    {WC_HUB_FILE, NULL},
    {WC_HUB_INDEX, NULL},
    {"*.safetensors.index.json", NULL},
    {"*[0-9]-of-[0-9]*.safetensors", "it is a shard, and the folder has no " WC_HUB_INDEX},
    {"*.safetensors", NULL},
    {"*model*.bin", "only safetensors can be read, and it is a PyTorch .bin checkpoint; load the "
                    "model and call save_pretrained"},
    {"*.bin", "only safetensors can be read; convert it with safetensors.torch.save_file"},
    {"*.pt", "only safetensors can be read; convert it with safetensors.torch.save_file"},
    {"*.pth", "only safetensors can be read; convert it with safetensors.torch.save_file"},
    {"snapshots", "this is a model in the hub's cache; name one of the folders in it"},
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

bool wc_hub_is_index(const char *path) {
    return fnmatch("*.index.json", path, 0) == 0;
}

bool wc_hub_join(char path[PATH_MAX], const char *folder, const char *name) {
    const char *slash = !*folder || ends_in_slash(folder) ? "" : "/";
    return snprintf(path, PATH_MAX, "%s%s%s", folder, slash, name) < PATH_MAX ||
           cli_fail("%.200s%s%.200s: the path is too long", folder, slash, name);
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

static bool choose(char path[PATH_MAX], const char *folder, DIR *listing) {
    for (size_t i = 0; i < sizeof kinds / sizeof *kinds; i++) {
        found names = look_for(listing, kinds[i].pattern);
        if (names.count == 0)
            continue;
        if (!wc_hub_join(path, folder, names.first))
            return false;
        if (kinds[i].refusal)
            return cli_fail("%s: %s", path, kinds[i].refusal);
        return names.count == 1 ||
               cli_fail("%s: it has both %s and %s; name one", folder, names.first, names.last);
    }
    return cli_fail("%s: it has no " WC_HUB_FILE ", and no " WC_HUB_INDEX, folder);
}

bool wc_hub_find(char path[PATH_MAX], const char *folder) {
    DIR *listing = opendir(folder);
    if (!listing)
        return cli_fail_errno("%s", folder);
    bool ok = choose(path, folder, listing);
    closedir(listing);
    return ok;
}

bool wc_hub_open_index(wc_index *index, const char *folder) {
    *index = (wc_index){0};
    char path[PATH_MAX];
    return wc_hub_join(path, folder, WC_HUB_INDEX) &&
           (access(path, F_OK) != 0 || wc_index_open(index, path) ||
            cli_fail("%s; mend or remove it, or loaders may take the old shards", cli_error()));
}

static bool remove_file(const char *folder, const char *name) {
    char path[PATH_MAX];
    return wc_hub_join(path, folder, name) &&
           (unlink(path) == 0 || errno == ENOENT ||
            cli_fail_errno("saved, but the old %s cannot be removed", path));
}

/* Some loaders prefer an index to the one file, and without an index take every safetensors file.
 * So the index goes last: until then they load the old model or fail, and never mix the two. */
bool wc_hub_remove_shards(const wc_index *index, const char *folder) {
    for (size_t row = 0; row < index->count; row += wc_index_count_in_shard(index, row)) {
        const char *shard = index->rows[row].shard;
        while (strncmp(shard, "./", 2) == 0)
            shard += 2;
        bool is_old_shard = matches("*.safetensors", shard) && !strchr(shard, '/') &&
                            strcmp(shard, WC_HUB_FILE) != 0;
        if (is_old_shard && !remove_file(folder, shard))
            return false;
    }
    return index->count == 0 || remove_file(folder, WC_HUB_INDEX);
}
