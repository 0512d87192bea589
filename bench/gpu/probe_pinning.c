/* Whether a GPU can pin a file of /dev/shm, mapped as publishers and as subscribers map it. */
#include "gpu_rig.h"
#include "support/check.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { FILE_BYTES = 4 << 20, BYTE = 0x44 };

/* A mapping of a new file, full of BYTE, through a descriptor with no more rights than it needs. */
static void *map_file(bool writable) {
    char path[256];
    snprintf(path, sizeof path, "%s/pinned", getenv("WEIGHTCAST_DIR"));
    int writer = open(path, O_RDWR | O_CREAT | O_EXCL, 0600), reader = open(path, O_RDONLY);
    CHECK(writer >= 0 && reader >= 0 && unlink(path) == 0);
    CHECK_EQ(posix_fallocate(writer, 0, FILE_BYTES), 0);
    void *mapping = mmap(NULL, FILE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, writer, 0);
    CHECK(mapping != MAP_FAILED);
    memset(mapping, BYTE, FILE_BYTES);
    if (!writable) {
        munmap(mapping, FILE_BYTES);
        mapping = mmap(NULL, FILE_BYTES, PROT_READ, MAP_SHARED, reader, 0);
        CHECK(mapping != MAP_FAILED);
    }
    close(writer);
    close(reader);
    return mapping;
}

static void try_pinning(const char *asked, bool writable, unsigned flags) {
    void *mapping = map_file(writable), *on_gpu = NULL;
    flags |= cudaHostRegisterPortable | cudaHostRegisterMapped;
    if (put_outcome(asked, cudaHostRegister(mapping, FILE_BYTES, flags))) {
        if (put_outcome("... and get its device pointer",
                        cudaHostGetDevicePointer(&on_gpu, mapping, 0)))
            put_contents("... and read through that", on_gpu, BYTE, FILE_BYTES);
        put_outcome("... and unregister it", cudaHostUnregister(mapping));
    }
    munmap(mapping, FILE_BYTES);
}

TEST(pinning) {
    int supported = 0;
    must_cuda(cudaDeviceGetAttribute(&supported, cudaDevAttrHostRegisterReadOnlySupported, 0));
    put_answer("The GPU claims to have cudaHostRegisterReadOnly", supported ? "yes" : "no");
    try_pinning("Register a writable mapping", true, 0);
    try_pinning("Register a read-only mapping with that flag", false, cudaHostRegisterReadOnly);
    try_pinning("Register a read-only mapping without it", false, 0);
}
