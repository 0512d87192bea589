/* Fuzzes the safetensors reader. An input is tried as a file, and again as a header and data with a
 * newline between them and the right length in front, which an edit would seldom keep. */
#include "target.h"

#include "base/json_scanner.h"
#include "checkpoint/metadata.h"

#include <string.h>

long fuzz_accepted;

/* Any metadata gives a step and a meta that can be published, saved and read again. */
static void check_metadata(const wc_safetensors *file) {
    wc_metadata first, second;
    REQUIRE(wc_metadata_read(&first, file, 1, NULL) == WCAST_OK);
    REQUIRE(!first.meta || wc_json_check(first.meta) == WCAST_OK);
    char *text = NULL;
    size_t size = 0, key_size = strlen("\"" WC_SAFETENSORS_METADATA "\":");
    wc_json_writer header = {.out = open_memstream(&text, &size)};
    REQUIRE(header.out);
    REQUIRE(wc_metadata_put(&header, &(wcast_version){.step = first.step}, first.meta) == WCAST_OK);
    REQUIRE(fclose(header.out) == 0 && wc_json_check(text + key_size) == WCAST_OK);
    wc_safetensors saved = {.metadata = {text + key_size, size - key_size}};
    REQUIRE(wc_metadata_read(&second, &saved, 1, NULL) == WCAST_OK);
    REQUIRE(second.step == first.step && !second.meta == !first.meta);
    free(second.meta);
    free(first.meta);
    free(text);
}

/* What is accepted lies inside the file, in order and without overlap. */
static void check_file(const uint8_t *bytes, size_t size) {
    wc_safetensors file;
    if (wc_safetensors_parse(&file, bytes, size) != WCAST_OK) {
        REQUIRE(*wcast_last_error());
        return;
    }
    const uint8_t *next = bytes + size - file.size_bytes;
    REQUIRE(file.size_bytes <= size - WC_SAFETENSORS_PREFIX);
    for (const wcast_tensor *tensor = file.tensors; tensor < file.tensors + file.count; tensor++) {
        REQUIRE(tensor->rank >= 0 && tensor->rank <= WCAST_MAX_RANK);
        REQUIRE(wcast_dtype_size(tensor->dtype) && strlen(tensor->name) < size);
        REQUIRE(tensor->data == next || wcast_tensor_size(tensor) == 0);
        next += wcast_tensor_size(tensor);
    }
    REQUIRE(next == bytes + size);
    for (size_t i = 0; i < file.count; i++)
        touch_bytes(file.tensors[i].data, wcast_tensor_size(&file.tensors[i]));
    check_metadata(&file);
    wc_safetensors_close(&file);
    fuzz_accepted++;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    check_file(data, size);
    const uint8_t *newline = memchr(data, '\n', size);
    if (!newline)
        return 0;
    uint64_t length = (uint64_t)(newline - data);
    uint8_t *framed = malloc(sizeof length + size - 1);
    REQUIRE(framed);
    memcpy(framed, &length, sizeof length);
    memcpy(framed + sizeof length, data, length);
    memcpy(framed + sizeof length + length, newline + 1, size - length - 1);
    check_file(framed, sizeof length + size - 1);
    free(framed);
    return 0;
}
