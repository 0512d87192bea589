/* Fuzzes the reader of the XML in which S3 lists keys. */
#include "target.h"

#include "remote/store/xml.h"

#include <string.h>

long fuzz_accepted;

/* A copy of just the input's size lets a sanitizer see a read past its end. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    char *page = malloc(size ? size : 1), key[24];
    REQUIRE(page);
    memcpy(page, data, size);
    bool has_key = false;
    const char *before = page;
    for (wc_xml rest = {page, page + size}; wc_xml_next(&rest, "Key", key, sizeof key);) {
        REQUIRE(rest.at > before && rest.at < rest.end);
        REQUIRE(strnlen(key, sizeof key) < sizeof key && strlen(key) < (size_t)(rest.at - before));
        has_key |= *key != '\0';
        before = rest.at;
    }
    fuzz_accepted += has_key;
    free(page);
    return 0;
}
