/* Replaces the weights and the configuration in a model's folder.
 *
 * The weights are one file, however large, so that one rename replaces them. If the configuration
 * changes too, several renames are needed, and between them a loader would read the weights under
 * the wrong configuration. So the first rename marks the folder's configuration as unfinished,
 * which no loader takes, and the last one replaces it.
 *
 * Saves write their weights side by side, and then take turns under a lock on the folder. Only
 * then does each decide what else to change, since the one before it may have changed anything. */
#ifndef WC_CHECKPOINT_FOLDER_SAVE_H
#define WC_CHECKPOINT_FOLDER_SAVE_H

#include "checkpoint/atomic_file.h"
#include "checkpoint/config.h"

typedef struct wc_folder_save {
    const char *folder;
    wc_atomic_file weights;               /* the caller writes this one */
    wc_config adapter, model, generation; /* those that came with the tensors */
    wc_float_bytes bytes;
} wc_folder_save;

/* Fails if nothing can be saved there. Close it even then. The messages name the path. */
wcast_status wc_folder_save_open(wc_folder_save *save, const char *folder);

/* Refuses tensors that the folder's loader would not read, and notes what the commit needs of them.
 * `meta` is JSON that may have configuration files, or NULL. */
wcast_status wc_folder_save_prepare(wc_folder_save *save, const wcast_tensor *tensors, size_t count,
                                    const char *meta);

/* Nothing in the folder changes before this. It makes the folder if there is none. */
wcast_status wc_folder_save_commit(wc_folder_save *save);

void wc_folder_save_close(wc_folder_save *save);

#endif
