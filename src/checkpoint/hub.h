/* A model's folder, as Hugging Face's libraries lay it out: a configuration beside either one
 * safetensors file, or an index and its shards. Where there are both, they load the one file. A
 * PEFT adapter's folder has a configuration and a file of other names. */
#ifndef WC_CHECKPOINT_HUB_H
#define WC_CHECKPOINT_HUB_H

#include "checkpoint/index.h"

#include <limits.h>

#define WC_HUB_FILE "model.safetensors"
#define WC_HUB_INDEX WC_HUB_FILE ".index.json"
#define WC_HUB_ADAPTER "adapter_model.safetensors"

/* Whether the path names a folder: one that exists, or any by a slash at its end. */
bool wc_hub_is_folder(const char *path);

/* These look only at the path's last part. */
bool wc_hub_is_index(const char *path);
bool wc_hub_is_adapter(const char *path);

/* Gives the path without its last part, which is "./" if it has only one, and returns that part. */
const char *wc_hub_split(char folder[PATH_MAX], const char *path);

/* The path of `name` in the folder. */
wcast_status wc_hub_join(char path[PATH_MAX], const char *folder, const char *name);

/* The path of the file or the index that has the folder's weights. */
wcast_status wc_hub_find(char path[PATH_MAX], const char *folder);

/* Fails if a loader would read another of the folder's files in place of a new WC_HUB_FILE, or a
 * new WC_HUB_ADAPTER. */
wcast_status wc_hub_check_replaceable(const char *folder, bool is_adapter);

/* Opens the folder's WC_HUB_INDEX. If there is none, the index has no rows. */
wcast_status wc_hub_open_index(wc_index *index, const char *folder);

/* Removes that index and its shards, once WC_HUB_FILE has taken their place. */
wcast_status wc_hub_remove_shards(const wc_index *index, const char *folder);

#endif
