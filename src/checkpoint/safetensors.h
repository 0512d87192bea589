/* The safetensors format: a little-endian 64-bit length, that much JSON, and the tensors' bytes. */
#ifndef WC_CHECKPOINT_SAFETENSORS_H
#define WC_CHECKPOINT_SAFETENSORS_H

#include "base/json_scanner.h"
#include "checkpoint/mapped_file.h"

#include <weightcast/subscriber.h>

#define WC_SAFETENSORS_METADATA "__metadata__"

enum { WC_SAFETENSORS_PREFIX = 8, WC_SAFETENSORS_MAX_HEADER = 100000000 };

typedef struct wc_safetensors {
    wcast_tensor *tensors; /* in the order of their bytes, which are read-only */
    size_t count;
    size_t size_bytes;     /* of all the tensors */
    wc_json_text metadata; /* its JSON, or empty */

    struct wc_safetensors_entry *entries;
    char *names;
    wc_mapped_file mapping;
} wc_safetensors;

/* Describes the tensors in a file's bytes, where they lie, which may be at any alignment. After a
 * failure, here and below, there is nothing to close. */
wcast_status wc_safetensors_parse(wc_safetensors *file, const void *bytes, size_t size);

/* Maps a file and parses it. Given a path, the messages name it. */
wcast_status wc_safetensors_map(wc_safetensors *file, int fd);
wcast_status wc_safetensors_open(wc_safetensors *file, const char *path);

void wc_safetensors_close(wc_safetensors *file);

/* Is told of each few megabytes that have been written. A failure that it returns ends the
 * write. */
typedef wcast_status wc_write_progress(size_t size_bytes, void *context);

/* Writes row-major host tensors, with the version and its meta as metadata. `meta` and `progress`
 * may be NULL. */
wcast_status wc_safetensors_write(int fd, const wcast_tensor *tensors, size_t count,
                                  const wcast_version *version, const char *meta,
                                  wc_write_progress *progress, void *context);

/* The format's shapes count values, and the library's count elements, which may pack several values
 * along the last dimension. */
static inline int64_t wc_safetensors_packing(wcast_dtype dtype) {
    return dtype == WCAST_FLOAT4_E2M1FN_X2 ? 2 : 1;
}

/* The format's name for a dtype, or NULL; and the reverse, or WCAST_DTYPE_NONE. */
const char *wc_safetensors_dtype_name(wcast_dtype dtype);
wcast_dtype wc_safetensors_dtype(const char *name);

#endif
