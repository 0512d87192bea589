/* A safetensors file's dtypes, mapping and lifetime. */
#include "cli/safetensors.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/error.h"

static const char *const dtype_names[] = {
    [WCAST_FLOAT64] = "F64",
    [WCAST_FLOAT32] = "F32",
    [WCAST_FLOAT16] = "F16",
    [WCAST_BFLOAT16] = "BF16",
    [WCAST_FLOAT8_E4M3FN] = "F8_E4M3",
    [WCAST_FLOAT8_E5M2] = "F8_E5M2",
    [WCAST_INT8] = "I8",
    [WCAST_INT16] = "I16",
    [WCAST_INT32] = "I32",
    [WCAST_INT64] = "I64",
    [WCAST_UINT8] = "U8",
    [WCAST_UINT16] = "U16",
    [WCAST_UINT32] = "U32",
    [WCAST_UINT64] = "U64",
    [WCAST_BOOL] = "BOOL",
    [WCAST_COMPLEX64] = "C64",
    [WCAST_FLOAT8_E4M3FNUZ] = "F8_E4M3FNUZ",
    [WCAST_FLOAT8_E5M2FNUZ] = "F8_E5M2FNUZ",
    [WCAST_FLOAT8_E8M0FNU] = "F8_E8M0",
    [WCAST_FLOAT4_E2M1FN_X2] = "F4",
};
enum { DTYPE_COUNT = sizeof dtype_names / sizeof *dtype_names };

const char *cli_safetensors_dtype_name(wcast_dtype dtype) {
    return (size_t)dtype < DTYPE_COUNT ? dtype_names[dtype] : NULL;
}

wcast_dtype cli_safetensors_dtype(const char *name) {
    for (size_t dtype = 0; dtype < DTYPE_COUNT; dtype++)
        if (dtype_names[dtype] && strcmp(dtype_names[dtype], name) == 0)
            return (wcast_dtype)dtype;
    return WCAST_DTYPE_NONE;
}

bool cli_safetensors_map(cli_safetensors *file, int fd) {
    *file = (cli_safetensors){0};
    struct stat status;
    if (fstat(fd, &status) != 0)
        return cli_fail_errno("cannot examine it");
    if (S_ISDIR(status.st_mode))
        return cli_fail("it is a folder; name the .safetensors file in it");
    if (!S_ISREG(status.st_mode))
        return cli_fail("it is a pipe or a device; save it as a file first");
    size_t size = (size_t)status.st_size;
    if (size == 0)
        return cli_safetensors_parse(file, "", 0);
    void *mapping = mmap(NULL, size, PROT_READ, MAP_PRIVATE, fd, 0);
    if (mapping == MAP_FAILED)
        return cli_fail_errno("cannot map it");
    if (!cli_safetensors_parse(file, mapping, size)) {
        munmap(mapping, size);
        return false;
    }
    file->mapping = mapping;
    file->mapping_size = size;
    return true;
}

bool cli_safetensors_open(cli_safetensors *file, const char *path) {
    *file = (cli_safetensors){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* or a FIFO would block the open */
    if (fd < 0)
        return cli_fail_errno("%s", path);
    bool ok = cli_safetensors_map(file, fd) || cli_fail("%s: %s", path, cli_error());
    close(fd);
    return ok;
}

void cli_safetensors_close(cli_safetensors *file) {
    if (file->mapping)
        munmap(file->mapping, file->mapping_size);
    free(file->names);
    free(file->entries);
    free(file->tensors);
    *file = (cli_safetensors){0};
}
