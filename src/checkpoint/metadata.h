/* Between a file's metadata, which maps strings to strings, and a version's step and meta.
 *
 *     in the file                        in the version
 *     "weightcast.step": "7"             the step
 *     "weightcast.meta": "{\"a\":1}"     the meta {"a":1}
 *     "author": "me"                     {"__metadata__":{"author":"me"}}, as a member of the meta
 *     config.json, beside the file       {"config.json":{...}}, as a member of the meta
 *
 * Every saved file also gets "weightcast.version", and the "format" of "pt" unless it has another.
 * Those two are not read back. */
#ifndef WC_CHECKPOINT_METADATA_H
#define WC_CHECKPOINT_METADATA_H

#include "base/json_writer.h"
#include "checkpoint/checkpoint.h"

typedef struct wc_metadata {
    int64_t step;
    char *meta; /* NULL, or to be freed, even after a failure */
} wc_metadata;

/* Is told of a member that a version cannot carry. The key has its quotes, and is not escaped. */
typedef void wc_metadata_warning(const char *key, const char *reason);

/* Of a key that several files have, the first counts. What a version cannot carry is left out, with
 * a call of `warn` unless that is NULL. */
wcast_status wc_metadata_read(wc_metadata *found, const wc_safetensors *files, size_t count,
                              wc_metadata_warning *warn);

/* Adds the configuration files of the checkpoint's folder to the meta, in place of any copies that
 * it has. A file that is damaged or does not fit is left out in the same way. */
wcast_status wc_metadata_add_configs(wc_metadata *found, const wc_checkpoint *checkpoint,
                                     wc_metadata_warning *warn);

/* Writes the metadata as a member of a header. `meta` is JSON, or NULL. */
wcast_status wc_metadata_put(wc_json_writer *header, const wcast_version *version,
                             const char *meta);

#endif
