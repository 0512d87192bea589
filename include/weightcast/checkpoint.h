/* Saves one version of a channel, or of a remote's log, as a checkpoint in safetensors format.
 *
 * Caveats:
 * - The file appears whole or not at all. A save that fails or is killed leaves the old one.
 * - If a save into a folder must change its configuration too, and is cut short among the renames,
 *   no loader takes that folder until the next save.
 * - Saves into one folder take turns for their renames, if they run on one host.
 * - A save from a channel holds one slot until the bytes are written, and has the role "save".
 * - A save from a remote needs no job and no shared memory, but room for the version in private
 *   memory. */
#ifndef WEIGHTCAST_CHECKPOINT_H
#define WEIGHTCAST_CHECKPOINT_H

#include "remote.h"

/* What a save is doing. It does these in order. */
typedef enum wcast_save_stage {
    WCAST_SAVE_FETCHING = 0, /* only from a remote */
    WCAST_SAVE_WRITING,
    WCAST_SAVE_SYNCING /* its progress has no bytes */
} wcast_save_stage;

typedef struct wcast_save_options {
    size_t size;
    const char *prefix; /* save only the names that begin with this, and save them without it */
    /* For the channel, and again for its first version. With a remote it is instead for each
     * request that fails or stalls. */
    int64_t timeout_ns;
    const char *remote; /* NULL, or read that remote's log and not the channel */
    uint64_t version;   /* 0 for the newest; else a channel's kept one, or any that a log has */
    uint64_t run;       /* unless 0, the `channel_id` that the version must have */

    /* NULL, or is called on this thread now and then. */
    void (*on_progress)(wcast_save_stage stage, const wcast_progress *progress, void *context);
    void *context;
} wcast_save_options;
#define WCAST_SAVE_OPTIONS_INIT                                                                    \
    { sizeof(wcast_save_options), NULL, 10 * WCAST_SECOND, NULL, 0, 0, NULL, NULL }

/* What a save has written. */
typedef struct wcast_saved {
    wcast_version version;
    size_t count, size_bytes; /* of the tensors */
} wcast_saved;

/* Writes or replaces the file at `path`, with the version's number, step and meta as its metadata.
 * It then fills *saved, unless that is NULL.
 *
 * If the path is a folder or ends in a slash, the file is that folder's model.safetensors, and an
 * index and its shards are removed from there. The objects that the meta has under "config.json"
 * and "generation_config.json" are written as those files, and config.json is given the tensors'
 * dtype. With "adapter_config.json" in the meta, the files are that one and
 * adapter_model.safetensors. A folder whose loader would read other weights is WCAST_ERR_REFUSED.
 *
 * Fails with WCAST_ERR_NOT_FOUND if there is no such version. The thread's interrupt check can end
 * it at any time before the file is in place. */
WCAST_API wcast_status wcast_save(const char *name, const char *path,
                                  const wcast_save_options *options, wcast_saved *saved);

#endif
