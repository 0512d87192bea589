/* Makes and compares the tests' files. */
#include "files.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void enter_scratch(void) {
    const char *folder = getenv("WEIGHTCAST_DIR");
    CHECK(folder && chdir(folder) == 0);
}

void write_file(const char *path, const void *bytes, size_t size) {
    FILE *file = fopen(path, "wb");
    CHECK(file && fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

void check_file_holds(const char *path, const char *text) {
    char bytes[256] = "";
    FILE *file = fopen(path, "rb");
    CHECK(file);
    CHECK_EQ(fread(bytes, 1, sizeof bytes - 1, file), strlen(text));
    CHECK_HAS(bytes, text);
    fclose(file);
}

char *make_checkpoint(const char *header, size_t data_size, size_t *size) {
    uint64_t length = strlen(header);
    *size = sizeof length + length + data_size;
    char *bytes = malloc(*size);
    CHECK(bytes);
    char *data = mempcpy(mempcpy(bytes, &length, sizeof length), header, length);
    for (size_t i = 0; i < data_size; i++)
        data[i] = (char)(i % 251 + 1);
    return bytes;
}

void write_sample(const char *path) {
    char header[1024];
    snprintf(header, sizeof header, "%-1001s",
             "{\"odd\":{\"dtype\":\"BF16\",\"shape\":[3],\"data_offsets\":[0,6]},"
             "\"w\":{\"dtype\":\"F32\",\"shape\":[50,20],\"data_offsets\":[6,4006]},"
             "\"empty\":{\"dtype\":\"F16\",\"shape\":[0,4],\"data_offsets\":[4006,4006]},"
             "\"count\":{\"dtype\":\"I64\",\"shape\":[],\"data_offsets\":[4006,4014]},"
             "\"\\\"\\n\\u00e9\\\\\":{\"dtype\":\"U8\",\"shape\":[5],\"data_offsets\":[4014,4019]},"
             "\"z\":{\"dtype\":\"C64\",\"shape\":[2],\"data_offsets\":[4019,4035]}}");
    size_t size = 0;
    char *bytes = make_checkpoint(header, 4035, &size);
    write_file(path, bytes, size);
    free(bytes);
}

static const wcast_tensor *find(const wc_safetensors *file, const char *name) {
    for (size_t i = 0; i < file->count; i++)
        if (strcmp(file->tensors[i].name, name) == 0)
            return &file->tensors[i];
    FAIL("no tensor is called %s", name);
}

void check_same_tensors(const wc_safetensors *got, const wcast_tensor *want, size_t count) {
    CHECK_EQ(got->count, count);
    for (const wcast_tensor *end = want + count; want < end; want++) {
        const wcast_tensor *tensor = find(got, want->name);
        size_t size = wcast_tensor_size(want);
        CHECK_EQ(tensor->dtype, want->dtype);
        CHECK_EQ(tensor->rank, want->rank);
        for (int i = 0; i < want->rank; i++)
            CHECK_EQ(tensor->shape[i], want->shape[i]);
        CHECK(size == 0 || memcmp(tensor->data, want->data, size) == 0);
    }
}

void write_checkpoint(const char *path, const char *metadata, const char *names) {
    char *header = NULL;
    size_t size = 0, count = strlen(names);
    FILE *out = open_memstream(&header, &size);
    CHECK(out);
    fprintf(out, "{\"__metadata__\":%s", metadata);
    for (size_t i = 0; i < count; i++)
        fprintf(out, ",\"%c\":{\"dtype\":\"U8\",\"shape\":[],\"data_offsets\":[%zu,%zu]}", names[i],
                i, i + 1);
    CHECK(fputc('}', out) == '}' && fclose(out) == 0);
    char *bytes = make_checkpoint(header, count, &size);
    for (size_t i = 0; i < count; i++)
        bytes[size - count + i] = names[i];
    write_file(path, bytes, size);
    free(bytes);
    free(header);
}

static int remove_entry(const char *path, const struct stat *status __attribute__((unused)),
                        int kind __attribute__((unused)),
                        struct FTW *place __attribute__((unused))) {
    return remove(path);
}

void remove_tree(const char *path) {
    CHECK_EQ(nftw(path, remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
}
