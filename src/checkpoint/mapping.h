/* A whole file, mapped to be read. */
#ifndef CLI_MAPPING_H
#define CLI_MAPPING_H

#include <stdbool.h>
#include <stddef.h>

typedef struct cli_mapping {
    const char *bytes;
    size_t size;
} cli_mapping;

/* After a failure there is nothing to unmap. The messages do not name the file. */
bool cli_map(cli_mapping *mapping, int fd);
bool cli_map_path(cli_mapping *mapping, const char *path);

/* A zeroed mapping is allowed. */
void cli_unmap(cli_mapping *mapping);

#endif
