/* A model's folder, as Hugging Face's libraries lay it out: a configuration beside either one
 * safetensors file, or an index and its shards. Where there are both, they load the one file. */
#ifndef WC_CHECKPOINT_HUB_H
#define WC_CHECKPOINT_HUB_H

#include "checkpoint/index.h"

#include <limits.h>

#define WC_HUB_FILE "model.safetensors"
#define WC_HUB_INDEX WC_HUB_FILE ".index.json"

/* Whether the path names a folder: one that exists, or any by a slash at its end. */
bool wc_hub_is_folder(const char *path);

bool wc_hub_is_index(const char *path);

/* The path of `name` in the folder. */
wcast_status wc_hub_join(char path[PATH_MAX], const char *folder, const char *name);

/* The path of the file or the index that has the folder's weights. */
wcast_status wc_hub_find(char path[PATH_MAX], const char *folder);

/* Opens the folder's WC_HUB_INDEX. If there is none, the index has no rows. */
wcast_status wc_hub_open_index(wc_index *index, const char *folder);

/* Removes that index and its shards, once WC_HUB_FILE has taken their place. */
wcast_status wc_hub_remove_shards(const wc_index *index, const char *folder);

#endif
