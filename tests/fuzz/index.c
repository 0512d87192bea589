/* Fuzzes the reader of a sharded checkpoint's index. */
#include "target.h"

#include "checkpoint/index.h"

#include <string.h>

long fuzz_accepted;

static bool stays_in_folder(const char *path) {
    bool stays = *path && *path != '/';
    for (size_t length; *path; path += length + (path[length] == '/')) {
        length = strcspn(path, "/");
        stays = stays && !(length == 2 && memcmp(path, "..", 2) == 0);
    }
    return stays;
}

/* What is accepted names only files below its folder, and each row can be found again. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wc_index index;
    if (wc_index_parse(&index, (const char *)data, size) != WCAST_OK) {
        REQUIRE(*wcast_last_error());
        return 0;
    }
    REQUIRE(index.count > 0);
    for (size_t i = 0; i < index.count; i++) {
        const wc_index_row *row = &index.rows[i];
        REQUIRE(strlen(row->tensor) + strlen(row->shard) < size);
        REQUIRE(stays_in_folder(row->shard));
        REQUIRE(wc_index_find(&index, row->shard, row->tensor) == row);
        REQUIRE(i + wc_index_count_in_shard(&index, i) <= index.count);
    }
    wc_index_close(&index);
    fuzz_accepted++;
    return 0;
}
