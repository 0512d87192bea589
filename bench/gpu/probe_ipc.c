/* What CUDA IPC does where its manual is silent. Some errors last until the process ends, so each
 * probe is a process. */
#include "gpu_rig.h"
#include "support/check.h"

#include <sys/mman.h>
#include <unistd.h>

enum { ARENA_BYTES = 4 << 20, OLD = 0x11, NEW = 0x22, OTHER = 0x33 };
enum flag { EXPORTED, REPLACE };

static void *filled(int byte, size_t size_bytes) {
    void *memory = NULL;
    must_cuda(cudaMalloc(&memory, size_bytes));
    must_cuda(cudaMemset(memory, byte, size_bytes));
    must_cuda(cudaDeviceSynchronize());
    return memory;
}

/* Exporters inherit this file, and leave their newest handle in it. */
static int create_mailbox(void) {
    int fd = memfd_create("handle", 0);
    CHECK(fd >= 0);
    return fd;
}

/* The first arena that any exporter makes holds OLD, and later ones NEW. */
CHILD(exporter) {
    for (long made = 1;; made++) {
        cudaIpcMemHandle_t handle;
        void *arena = filled(flag_value(EXPORTED) == 0 ? OLD : NEW, ARENA_BYTES);
        must_cuda(cudaIpcGetMemHandle(&handle, arena));
        CHECK_EQ(pwrite((int)argument, &handle, sizeof handle, 0), sizeof handle);
        flag_raise(EXPORTED);
        flag_await(REPLACE, made);
        must_cuda(cudaFree(arena));
    }
}

static cudaIpcMemHandle_t await_handle(int mailbox, long number) {
    cudaIpcMemHandle_t handle;
    flag_await(EXPORTED, number);
    CHECK_EQ(pread(mailbox, &handle, sizeof handle, 0), sizeof handle);
    return handle;
}

static cudaError_t open_handle(cudaIpcMemHandle_t handle, void **mapping) {
    return cudaIpcOpenMemHandle(mapping, handle, cudaIpcMemLazyEnablePeerAccess);
}

/* A running exporter, and this process's mapping of its first arena. */
typedef struct import {
    int mailbox;
    pid_t exporter;
    cudaIpcMemHandle_t handle;
    void *mapping;
} import;

static import import_arena(void) {
import from = {.mailbox = create_mailbox() };
    from.exporter = SPAWN(exporter, from.mailbox);
    from.handle = await_handle(from.mailbox, 1);
    must_cuda(open_handle(from.handle, &from.mapping));
    return from;
}

/* Tries to open a handle, and if that works, to read and close it. */
static void try_handle(const char *asked, cudaIpcMemHandle_t handle, int byte) {
    void *mapping = NULL;
    if (!put_outcome(asked, open_handle(handle, &mapping)))
        return;
    put_contents("... and read it", mapping, byte, ARENA_BYTES);
    put_outcome("... and close it", cudaIpcCloseMemHandle(mapping));
}

TEST(exporter_killed) {
import from = import_arena();
    put_contents("Read a mapping while its exporter lives", from.mapping, OLD, ARENA_BYTES);
    kill_child(from.exporter);
    usleep(is_simulated() ? 0 : 500000); /* the driver may clean up after the process has gone */
    put_contents("Read it once the exporter is killed", from.mapping, OLD, ARENA_BYTES);

    /* Pages that were released look intact until they are used again. */
    void *other = NULL;
    size_t other_bytes = (size_t)ARENA_BYTES * (is_simulated() ? 1 : 256);
    if (put_outcome("Allocate other memory", cudaMalloc(&other, other_bytes)))
        put_outcome("Fill that", cudaMemset(other, OTHER, other_bytes));
    put_contents("Read the mapping again", from.mapping, OLD, ARENA_BYTES);
    put_outcome("Close it", cudaIpcCloseMemHandle(from.mapping));
    try_handle("Open it anew", from.handle, OLD);
}

TEST(own_handle) {
    cudaIpcMemHandle_t handle;
    must_cuda(cudaIpcGetMemHandle(&handle, filled(OLD, ARENA_BYTES)));
    if (is_simulated())
        skip("the simulator ends a process that opens its own handle");
    try_handle("Open this process's own handle", handle, OLD);
}

TEST(after_fork) {
import from = import_arena();
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        int count = 0;
        char byte = 0;
        void *memory = NULL;
        put_outcome("Count the GPUs in a forked child", cudaGetDeviceCount(&count));
        put_outcome("Allocate in it", cudaMalloc(&memory, ARENA_BYTES));
        put_outcome("Read the parent's mapping in it",
                    cudaMemcpy(&byte, from.mapping, 1, cudaMemcpyDeviceToHost));
        put_outcome("Open the handle in it", open_handle(from.handle, &memory));
        _exit(0);
    }
    join_child(child);
    put_contents("Read the mapping in the parent afterwards", from.mapping, OLD, ARENA_BYTES);
    must_cuda(cudaIpcCloseMemHandle(from.mapping));
    kill_child(from.exporter);
}

TEST(arena_replaced) {
import from = import_arena();
    try_handle("Open a handle that is open already", from.handle, OLD);
    put_outcome("Close the first mapping", cudaIpcCloseMemHandle(from.mapping));
    try_handle("Open it again after that", from.handle, OLD);
    flag_raise(REPLACE);
    cudaIpcMemHandle_t replacement = await_handle(from.mailbox, 2);
    try_handle("Open the arena that its exporter made after freeing it", replacement, NEW);
    if (!is_simulated()) /* the simulator ends a process that tries this */
        try_handle("Open the freed arena's handle", from.handle, OLD);
    kill_child(from.exporter);
}

/* The successor is the same program, so its arena is likely to have the same address. */
TEST(arena_taken_over) {
import from = import_arena();
    kill_child(from.exporter);
    pid_t successor = SPAWN(exporter, from.mailbox);
    cudaIpcMemHandle_t handle = await_handle(from.mailbox, 2);
    try_handle("Open a successor's arena while a dead owner's is mapped", handle, NEW);
    put_outcome("Close the dead owner's", cudaIpcCloseMemHandle(from.mapping));
    try_handle("Open the successor's after that", handle, NEW);
    kill_child(successor);
}
