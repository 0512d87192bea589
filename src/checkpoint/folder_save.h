/* Replaces the weights and the configuration in a model's folder.
 *
 * The weights are one file, however large, so that one rename replaces them. If the configuration
 * changes too, several renames are needed, and between them a loader would read the weights under
 * the wrong configuration. So the first rename puts a configuration there that is marked as
 * unfinished, which no loader takes, and the last one replaces it. */
#ifndef WC_CHECKPOINT_FOLDER_SAVE_H
#define WC_CHECKPOINT_FOLDER_SAVE_H

#include "checkpoint/atomic_file.h"
#include "checkpoint/index.h"

#include <weightcast/tensor.h>

typedef struct wc_folder_save {
    const char *folder;
    wc_index old_index;
    wc_atomic_file weights;                        /* the caller writes this one */
    wc_atomic_file unfinished, generation, config; /* each is open only if it is needed */
} wc_folder_save;

/* Fails if nothing can be saved there. Close it even then. The messages name the path. */
wcast_status wc_folder_save_open(wc_folder_save *save, const char *folder);

/* Refuses tensors that the folder's loader would not read, and writes their configuration aside.
 * `meta` is JSON that may have configuration files, or NULL. */
wcast_status wc_folder_save_prepare(wc_folder_save *save, const wcast_tensor *tensors, size_t count,
                                    const char *meta);

/* Nothing in the folder changes before this. */
wcast_status wc_folder_save_commit(wc_folder_save *save);

void wc_folder_save_close(wc_folder_save *save);

#endif
