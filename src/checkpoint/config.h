/* A configuration file of a model's folder. It is a JSON object, which a version carries in its
 * meta under the file's name. */
#ifndef WC_CHECKPOINT_CONFIG_H
#define WC_CHECKPOINT_CONFIG_H

#include "checkpoint/members.h"

#include <limits.h>
#include <weightcast/tensor.h>

#define WC_MODEL_CONFIG "config.json"
#define WC_GENERATION_CONFIG "generation_config.json"
#define WC_ADAPTER_CONFIG "adapter_config.json"

typedef struct wc_config {
    char *json; /* without white space; NULL if there is none, and else to be freed */

    /* The file begins with a notice that a save was cut short. That is not JSON, so no loader takes
     * the folder, but the configuration after the notice is not lost. */
    bool is_unfinished;
} wc_config;

/* After a failure, here and in the next two, there is none. */
wcast_status wc_config_parse(wc_config *config, wc_json_text text);

/* Reads the file, if there is one. The messages name it. */
wcast_status wc_config_read(wc_config *config, const char *path);

/* Copies the object that `meta` has under `name`, if it has one. `meta` is JSON, or NULL. */
wcast_status wc_config_from_meta(wc_config *config, const char *meta, const char *name);

/* Writes it with one value on each line, as Hugging Face's libraries do. */
wcast_status wc_config_write(const wc_config *config, int fd);

/* The file that a model's configuration tells transformers to load, or "" for the usual one. */
wcast_status wc_config_weights(const wc_config *config, char name[PATH_MAX]);

/* How many bytes of some tensors have each of the four dtypes that a loader casts a model to. */
typedef struct wc_float_bytes {
    size_t of[4], total;
} wc_float_bytes;

wc_float_bytes wc_float_bytes_of(const wcast_tensor *tensors, size_t count);

/* Makes *fitted a copy of a model's configuration under which loaders take such tensors from the
 * usual file, and do not round them. `is_own` says that it came with the tensors. */
wcast_status wc_config_fit(wc_config *fitted, const wc_config *config, bool is_own,
                           const wc_float_bytes *bytes);

#endif
