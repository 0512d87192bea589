/* A fuzz target. libFuzzer drives it in `make fuzz`, and mutate.c does in the tests. */
#ifndef TESTS_FUZZ_TARGET_H
#define TESTS_FUZZ_TARGET_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* How many inputs got past every check, which shows whether a run reached the code behind them. */
extern long fuzz_accepted;

#define REQUIRE(condition)                                                                         \
    ((condition) ? (void)0                                                                         \
                 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), abort()))

/* A message says something, and cannot steer a terminal. */
static inline void require_printable(const char *message) {
    REQUIRE(*message);
    for (; *message; message++)
        REQUIRE((unsigned char)*message >= 0x20 && *message != 0x7f);
}

/* For a sanitizer, or the kernel, to object to. */
static inline void touch_bytes(const void *bytes, size_t size_bytes) {
    for (size_t i = 0; i < size_bytes; i += 61)
        (void)((const volatile char *)bytes)[i];
    if (size_bytes)
        (void)((const volatile char *)bytes)[size_bytes - 1];
}

#endif
