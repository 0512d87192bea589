/* Fuzzes the reader, the editor and the writer of a model's configuration. */
#include "target.h"

#include "checkpoint/config.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

long fuzz_accepted;

static void require_same_when_written(const wc_config *config) {
    char path[32];
    wc_config again;
    int fd = memfd_create("config", MFD_CLOEXEC);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    REQUIRE(wc_config_write(config, fd) == WCAST_OK && wc_config_read(&again, path) == WCAST_OK);
    REQUIRE(again.json && strcmp(again.json, config->json) == 0);
    free(again.json);
    close(fd);
}

/* What is accepted can be fitted to tensors, names no file then, and is read back as written. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const wcast_tensor tensors[] = {{.dtype = WCAST_FLOAT32}, {.dtype = WCAST_FLOAT16}};
    wc_config config, fitted;
    if (wc_config_parse(&config, (wc_json_text){(const char *)data, size}) != WCAST_OK) {
        REQUIRE(*wcast_last_error());
        return 0;
    }
    char weights[PATH_MAX];
    wc_float_bytes bytes = wc_float_bytes_of(tensors, 2);
    REQUIRE(wc_config_fit(&fitted, &config, size & 1, &bytes) == WCAST_OK);
    REQUIRE(wc_config_weights(&fitted, weights) == WCAST_OK && !*weights);
    require_same_when_written(&fitted);
    free(fitted.json);
    free(config.json);
    fuzz_accepted++;
    return 0;
}
