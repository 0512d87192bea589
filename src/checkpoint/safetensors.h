/* The safetensors format: a little-endian 64-bit length, that much JSON, and the tensors' bytes. */
#ifndef CLI_SAFETENSORS_H
#define CLI_SAFETENSORS_H

#include <weightcast/subscriber.h>

#include "checkpoint/mapping.h"
#include "checkpoint/scanner.h"

#define CLI_SAFETENSORS_METADATA "__metadata__"

enum { CLI_SAFETENSORS_PREFIX = 8, CLI_SAFETENSORS_MAX_HEADER = 100000000 };

typedef struct cli_safetensors {
    wcast_tensor *tensors; /* in the order of their bytes, which are read-only */
    size_t count;
    size_t size_bytes; /* of all the tensors */
    cli_span metadata; /* its JSON, or empty */

    struct cli_safetensors_entry *entries;
    char *names;
    cli_mapping mapping;
} cli_safetensors;

/* Describes the tensors in a file's bytes, where they lie, which may be at any alignment. After a
 * failure, here and below, there is nothing to close. */
bool cli_safetensors_parse(cli_safetensors *file, const void *bytes, size_t size);

/* Maps a file and parses it. Given a path, the messages name it. */
bool cli_safetensors_map(cli_safetensors *file, int fd);
bool cli_safetensors_open(cli_safetensors *file, const char *path);

void cli_safetensors_close(cli_safetensors *file);

/* Writes row-major host tensors, with the version and its meta, or NULL, as metadata. */
bool cli_safetensors_write(int fd, const wcast_tensor *tensors, size_t count,
                           const wcast_version *version, const char *meta);

/* The format's shapes count values, and the library's count elements, which may pack several values
 * along the last dimension. */
static inline int64_t cli_safetensors_packing(wcast_dtype dtype) {
    return dtype == WCAST_FLOAT4_E2M1FN_X2 ? 2 : 1;
}

/* The format's name for a dtype, or NULL; and the reverse, or WCAST_DTYPE_NONE. */
const char *cli_safetensors_dtype_name(wcast_dtype dtype);
wcast_dtype cli_safetensors_dtype(const char *name);

#endif
