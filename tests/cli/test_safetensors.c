/* The reader takes what writers really produce and names what is wrong with the rest, and the
 * writer's files read back. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "files.h"

/* The headers here are written with ' for ". */
#define ENTRY(dtype, shape, offsets)                                                               \
    "{'dtype':'" dtype "','shape':[" shape "],'data_offsets':[" offsets "]}"
#define BYTE ENTRY("U8", "1", "0,1")

#define CHECK_REFUSED(call, text) (CHECK((call) != WCAST_OK), CHECK_HAS(wcast_last_error(), text))

static char *bytes;
static size_t size;
static wc_safetensors file;

static wcast_status parse(const char *header, size_t data_size) {
    wc_safetensors_close(&file);
    free(bytes);
    bytes = make_checkpoint(header, data_size, &size);
    for (size_t i = 0; header[i]; i++)
        if (header[i] == '\'')
            bytes[WC_SAFETENSORS_PREFIX + i] = '"';
    return wc_safetensors_parse(&file, bytes, size);
}

static const char *const awkward =
    " {\r\n\t'b' : { 'data_offsets' : [ 8 , 20 ] , 'extra' : [ { 'x' : -1.5e3 } , null , true ] ,"
    " 'shape' : [ 2 , 3 ] , 'dtype' : 'BF16' } ,"
    "'__metadata__':{'format':'pt','note':'}\\\"{'},"
    "'empty':" ENTRY("F32", "0,7", "8,8") ","
                                          "'\\u00e9\\uD83D\\ude42\\/\\n層':" ENTRY("I64", "",
                                                                                   "0,8") "}     ";

TEST(reads_any_order_spacing_metadata_and_escapes) {
    CHECK_OK(parse(awkward, 20));
    char *data = bytes + size - 20;
    const wcast_tensor want[] = {
        {.name = "é🙂/\n層", .data = data, .dtype = WCAST_INT64},
        {.name = "empty", .dtype = WCAST_FLOAT32, .rank = 2, .shape = (int64_t[]){0, 7}},
        {.name = "b",
         .data = data + 8,
         .dtype = WCAST_BFLOAT16,
         .rank = 2,
         .shape = (int64_t[]){2, 3}},
    };
    check_same_tensors(&file, want, 3);
    CHECK_EQ(file.size_bytes, 20);
    CHECK(file.tensors[0].data == data && file.tensors[2].data == data + 8);
    CHECK_OK(parse("{'__metadata__':null}", 0));
    CHECK_EQ(file.count, 0);
}

TEST(reads_every_padding) {
    /* The lengths include some whose bytes begin as JSON's and a pickle's do. */
    for (int length = 100; length < 700; length++) {
        char header[700];
        snprintf(header, sizeof header, "%-*s", length, "{'w':" ENTRY("F64", "2", "0,16") "}");
        CHECK_OK(parse(header, 16));
        CHECK(file.tensors[0].data == bytes + size - 16);
    }
}

TEST(names_what_is_wrong_with_a_header) {
    static const struct {
        const char *header;
        size_t data_size;
        const char *message;
    } cases[] = {
        {"{'w':" BYTE "}", 3, "2 stray bytes"},
        {"{'w':" BYTE ",'w':" ENTRY("U8", "1", "1,2") "}", 2, "\"w\" is in the header twice"},
        {"{'a':" BYTE ",'b':" BYTE "}", 1, "\"b\": its data overlaps"},
        {"{'w':" ENTRY("U8", "1", "1,2") "}", 2, "\"w\": its data follows a gap"},
        {"{'w':" ENTRY("F32", "3", "0,8") "}", 8, "need 12 bytes, and its data_offsets span 8"},
        {"{'w':" ENTRY("U8", "1", "1,0") "}", 1, "span -1"},
        {"{'w':" ENTRY("F6_E2M3", "2", "0,1") "}", 1, "\"w\": its dtype F6_E2M3 is not supported"},
        {"{'w':" ENTRY("U8\\u0000", "1", "0,1") "}", 1, "is not supported"},
        {"{'w':" ENTRY("U8", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "more than 8 dimensions"},
        {"{'w':" ENTRY("U8", "4294967296,4294967296", "0,0") "}", 0, "size overflows"},
        {"{'w':" ENTRY("U8", "9223372036854775808", "0,0") "}", 0, "below 2^63"},
        {"{'w':" ENTRY("U8", "9223372036854775807", "0,9223372036854775807") "}", 0, "truncated"},
        {"{'w':" ENTRY("U8", "-1", "0,1") "}", 1, "not negative"},
        {"{'w':" ENTRY("U8", "1.0", "0,1") "}", 1, "expected ']'"},
        {"{'w':{'dtype':'U8','data_offsets':[0,1]}}", 1, "needs a dtype, a shape and"},
        {"{'a\\u0000b':" BYTE "}", 1, "contains a NUL"},
        {"{'\\ud83d':" BYTE "}", 1, "surrogate pair"},
        {"{'\xff':" BYTE "}", 1, "expected UTF-8 at byte 2"},
        {"{'w':" BYTE ",}", 1, "expected a string"},
        {"{}{}", 0, "nothing more"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        CHECK_REFUSED(parse(cases[i].header, cases[i].data_size), cases[i].message);
}

TEST(holds_to_the_limits_on_names_and_nesting) {
    char header[WCAST_MAX_TENSOR_NAME + 100];
    snprintf(header, sizeof header, "{'%*s':" BYTE "}", WCAST_MAX_TENSOR_NAME, "");
    CHECK_OK(parse(header, 1));
    snprintf(header, sizeof header, "{'%*s':" BYTE "}", WCAST_MAX_TENSOR_NAME + 1, "");
    CHECK_REFUSED(parse(header, 1), "its name has 4097 bytes, and the limit is 4096");
    memset(stpcpy(header, "{'__metadata__':"), '[', 4000);
    CHECK_REFUSED(parse(header, 0), "less nesting");
}

TEST(names_what_a_file_is_instead) {
    static const struct {
        char start[48];
        const char *message;
    } cases[] = {
        {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
        {"PK\3\4\0\0\b\b", "zip archive, such as a PyTorch .bin"},
        {"PK\3\4", "zip archive"},
        {"\x80\2\x8a\nl\xfc\x9c", "pickle, such as an old PyTorch .bin"},
        {"GGUF\3", "GGUF"},
        {"<!DOCTYPE html>", "web page"},
        {"{\n  \"metadata\": {", "such as a config"},
        {"hello, world", "not a safetensors file"},
        {"\0\0\0\x10\0\0\0\0{", "the format's limit is 100000000"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++)
        CHECK_REFUSED(wc_safetensors_parse(&file, cases[i].start, sizeof cases[i].start),
                      cases[i].message);
    CHECK_REFUSED(wc_safetensors_open(&file, "/"), "/: it is a folder");
    CHECK_REFUSED(wc_safetensors_open(&file, "/dev/null"), "a pipe or a device");
}

TEST(every_truncation_is_called_one) {
    CHECK_OK(parse(awkward, 20));
    wc_safetensors cut;
    CHECK_REFUSED(wc_safetensors_parse(&cut, bytes, 0), "empty");
    for (size_t length = 1; length < size; length++) {
        char *copy = malloc(length);
        CHECK(copy);
        CHECK_REFUSED(wc_safetensors_parse(&cut, memcpy(copy, bytes, length), length), "truncated");
        free(copy);
    }
}

TEST(a_damaged_header_never_points_outside_the_file) {
    static const char damage[] = "\"\\{}[],:09u\xf0";
    CHECK_OK(parse(awkward, 20));
    for (size_t at = 0; at < size; at++) {
        char original = bytes[at];
        for (size_t i = 0; i < sizeof damage; i++) {
            wc_safetensors damaged;
            bytes[at] = damage[i];
            wc_safetensors_parse(&damaged, bytes, size);
            for (size_t t = 0; t < damaged.count; t++) {
                const char *data = damaged.tensors[t].data;
                size_t length = wcast_tensor_size(&damaged.tensors[t]);
                CHECK(length == 0 || (data > bytes && data + length <= bytes + size));
            }
            wc_safetensors_close(&damaged);
        }
        bytes[at] = original;
    }
}

static wcast_status write_and_map(const wcast_tensor *tensors, size_t count) {
    int fd = memfd_create("file", 0);
    wcast_status status = wc_safetensors_write(
        fd, tensors, count, &(wcast_version){.number = 7, .step = -3}, NULL, NULL, NULL);
    if (status == WCAST_OK)
        status = wc_safetensors_map(&file, fd);
    close(fd);
    return status;
}

TEST(every_dtype_is_written_aligned_and_reads_back) {
    static char data[] = "twenty-four bytes at most, from a start of its own";
    static const int64_t shape[] = {3};
    wcast_tensor tensors[WCAST_COMPLEX64];
    for (wcast_dtype dtype = WCAST_FLOAT64; dtype <= WCAST_COMPLEX64; dtype++)
        tensors[dtype - 1] = (wcast_tensor){.name = wcast_dtype_name(dtype),
                                            .data = data + dtype,
                                            .dtype = dtype,
                                            .rank = 1,
                                            .shape = shape};
    tensors[0].name = "\"quoted\\\"\t é";
    CHECK_OK(write_and_map(tensors, WCAST_COMPLEX64));
    check_same_tensors(&file, tensors, WCAST_COMPLEX64);
    for (size_t i = 0; i < file.count; i++)
        CHECK_EQ((uintptr_t)file.tensors[i].data % wcast_dtype_size(file.tensors[i].dtype), 0);
    const char *metadata = "\"weightcast.version\":\"7\",\"weightcast.step\":\"-3\"";
    CHECK(memmem(file.mapping.bytes, file.mapping.size, metadata, strlen(metadata)));
}

TEST(microscaled_dtypes_are_read_and_written_as_pytorch_shapes_them) {
    CHECK_OK(
        parse("{'a':" ENTRY("F4", "2,6", "0,6") ",'b':" ENTRY("F8_E8M0", "2", "6,8") ",'c':" ENTRY(
                  "F8_E4M3FNUZ", "", "8,9") ",'d':" ENTRY("F8_E5M2FNUZ", "", "9,10") "}",
              10));
    char *data = bytes + size - 10;
    const wcast_tensor want[] = {
        {"a", data, WCAST_FLOAT4_E2M1FN_X2, .rank = 2, .shape = (int64_t[]){2, 3}},
        {"b", data + 6, WCAST_FLOAT8_E8M0FNU, .rank = 1, .shape = (int64_t[]){2}},
        {"c", data + 8, WCAST_FLOAT8_E4M3FNUZ, .rank = 0},
        {"d", data + 9, WCAST_FLOAT8_E5M2FNUZ, .rank = 0},
    };
    check_same_tensors(&file, want, 4);
    wc_safetensors_close(&file);
    CHECK_OK(write_and_map(want, 4));
    check_same_tensors(&file, want, 4);
    CHECK_REFUSED(parse("{'a':" ENTRY("F4", "2,3", "0,3") "}", 3), "does not end on a byte");
    CHECK_REFUSED(parse("{'a':" ENTRY("F4", "", "0,1") "}", 1), "does not end on a byte");
    wcast_tensor scalar = {"a", "", WCAST_FLOAT4_E2M1FN_X2, .rank = 0};
    CHECK_REFUSED(write_and_map(&scalar, 1), "needs a dimension");
}

TEST(the_writer_refuses_what_the_format_cannot_hold) {
    wcast_tensor tensor = {.name = "z", .data = (double[2]){0}, .dtype = WCAST_COMPLEX128};
    CHECK_REFUSED(write_and_map(&tensor, 1), "\"z\": safetensors has no dtype for complex128");
    tensor.dtype = WCAST_UINT8;
    tensor.name = "caf\xe9";
    CHECK_REFUSED(write_and_map(&tensor, 1), "needs names in UTF-8");
    tensor.name = "__metadata__";
    CHECK_REFUSED(write_and_map(&tensor, 1), "reserves that name");
}

TEST(a_value_that_is_skipped_must_still_be_json) {
    CHECK_OK(parse("{'__metadata__':[-0.5E+2,'\\ud83d\\ude00']}", 0));
    CHECK_REFUSED(parse("{'__metadata__':1.2.3}", 0), "expected '}' at byte 19");
    CHECK_REFUSED(parse("{'__metadata__':-}", 0), "expected a digit");
    CHECK_REFUSED(parse("{'__metadata__':'\\ud800'}", 0), "a whole surrogate pair");
}

TEST(a_long_path_leaves_room_for_the_reason) {
    char path[2048] = "";
    memset(path, '/', 2000);
    memcpy(path + 2000, "dev/null", sizeof "dev/null");
    CHECK_REFUSED(wc_safetensors_open(&file, path), "/dev/null: it is a pipe or a device");
}
