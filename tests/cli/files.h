/* Files for the command's tests. They lie in WEIGHTCAST_DIR, where the harness sees any that stay.
 */
#ifndef TESTS_CLI_FILES_H
#define TESTS_CLI_FILES_H

#include "checkpoint/safetensors.h"
#include "cli/support/error.h"
#include "support/check.h"

#define CHECK_CLI(call) ((call) ? (void)0 : FAIL("%s: %s", #call, cli_error()))
#define CHECK_HAS(text, part)                                                                      \
    (strstr(text, part) ? (void)0 : FAIL("\"%s\" is not in:\n%s", part, text))
#define CHECK_CLI_FAILS(call, part) (CHECK(!(call)), CHECK_HAS(cli_error(), part))

/* Makes WEIGHTCAST_DIR the current folder. */
void enter_scratch(void);

void write_file(const char *path, const void *bytes, size_t size);
void check_file_holds(const char *path, const char *text);

/* A file's bytes: the header's length, the header, and `data_size` bytes that count up from 1. They
 * fill their allocation, so that a sanitizer sees any read past them. */
char *make_checkpoint(const char *header, size_t data_size, size_t *size);

/* Writes a small checkpoint of awkward tensors, and after a header that leaves them unaligned. */
enum { SAMPLE_COUNT = 6 };
void write_sample(const char *path);

/* Writes one with that JSON as its metadata, and for each letter a byte of that name and value. */
void write_checkpoint(const char *path, const char *metadata, const char *names);

void remove_tree(const char *path);

/* Both have the same names, dtypes, shapes and bytes, in any order. */
void check_same_tensors(const wc_safetensors *got, const wcast_tensor *want, size_t count);

#endif
