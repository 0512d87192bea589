/* The rules of sharing device memory between processes, and what happens when one dies. */
#include "rule.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATTERN = 7 };

static struct {
    cudaIpcMemHandle_t handle;
    char *exporters_pointer;
} * shared;

/* Forks a process that waits for `resume`, runs `role` and stops again. Call it before CUDA. */
static pid_t prepare(void (*role)(void)) {
    if (!shared)
        shared = (void *)mapped_pages(PAGE, PROT_READ | PROT_WRITE);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        raise(SIGSTOP);
        role();
        raise(SIGSTOP);
        _exit(0);
    }
    CHECK_EQ(waitpid(child, NULL, WUNTRACED), child);
    return child;
}

static pid_t resume(pid_t child) {
    int status = 0;
    CHECK_EQ(kill(child, SIGCONT), 0);
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    return child;
}

static void export_arena(void) {
    shared->exporters_pointer = device_memory(ARENA);
    CUDA(cudaMemset(shared->exporters_pointer, PATTERN, SMALL));
    CUDA(cudaDeviceSynchronize());
    CUDA(cudaIpcGetMemHandle(&shared->handle, shared->exporters_pointer));
}

static cudaError_t try_open(void **mapping) {
    return cudaIpcOpenMemHandle(mapping, shared->handle, cudaIpcMemLazyEnablePeerAccess);
}

static void *open_arena(void) {
    void *mapping = NULL;
    CUDA(try_open(&mapping));
    return mapping;
}

static void write_and_keep_open(void) {
    CUDA(cudaMemset(open_arena(), PATTERN + 1, SMALL));
    CUDA(cudaDeviceSynchronize());
}

static void open_and_close(void) {
    CUDA(cudaIpcCloseMemHandle(open_arena()));
}

RULE(only_the_start_of_a_block_is_exported, "not the start") {
    cudaIpcMemHandle_t handle;
    CUDA(cudaIpcGetMemHandle(&handle, device_memory(ARENA) + (wrong ? SMALL : 0)));
}

RULE(an_exported_block_is_a_multiple_of_2_mib, "2 MiB") {
    cudaIpcMemHandle_t handle;
    CUDA(cudaIpcGetMemHandle(&handle, device_memory(wrong ? ARENA / 2 : ARENA)));
}

RULE(only_device_memory_is_exported, "right kind") {
    cudaIpcMemHandle_t handle;
    CUDA(cudaIpcGetMemHandle(&handle, wrong ? pinned_memory(ARENA) : device_memory(ARENA)));
}

RULE(an_exporter_cannot_open_its_own_handle, "own handle") {
    resume(prepare(export_arena));
    if (wrong)
        export_arena();
    expect_bytes(open_arena(), PATTERN, NULL);
}

RULE(a_device_pointer_means_nothing_in_another_process, "another process") {
    resume(prepare(export_arena));
    void *mapping = open_arena();
    expect_bytes(wrong ? shared->exporters_pointer : mapping, PATTERN, NULL);
}

RULE(a_second_open_is_counted, "released") {
    resume(prepare(export_arena));
    void *mapping = open_arena();
    if (!wrong)
        CHECK(open_arena() == mapping);
    CUDA(cudaIpcCloseMemHandle(mapping));
    expect_bytes(mapping, PATTERN, NULL);
}

RULE(a_mapping_belongs_to_the_device_that_opened_it, "opened on device 0") {
    resume(prepare(export_arena));
    CUDA(cudaSetDevice(!wrong));
    void *mapping = open_arena();
    CUDA(cudaSetDevice(1));
    run_ptx(LOAD_WORD, 1, mapping, NULL);
}

RULE(a_mapping_is_closed_on_its_device, "opened on device 0") {
    resume(prepare(export_arena));
    void *mapping = open_arena();
    CUDA(cudaSetDevice(wrong));
    CUDA(cudaIpcCloseMemHandle(mapping));
}

RULE(opening_on_another_gpu_needs_peer_access, "cudaErrorPeerAccessUnsupported") {
    resume(prepare(export_arena));
    gpusim_set("PEER_ACCESS", 0);
    setenv("CUDA_VISIBLE_DEVICES", wrong ? "1" : "0", 1);
    open_arena();
}

RULE(every_importer_closes_before_the_free, "has not closed") {
    pid_t importer = prepare(wrong ? write_and_keep_open : open_and_close);
    export_arena();
    resume(importer);
    CUDA(cudaFree(shared->exporters_pointer));
}

static void export_and_free(void) {
    export_arena();
    CUDA(cudaFree(shared->exporters_pointer));
}

RULE(a_freed_blocks_handle_is_not_opened, "freed block") {
    resume(prepare(wrong ? export_and_free : export_arena));
    open_arena();
}

RULE(an_open_proves_nothing_until_a_pattern_is_read, WRONG_DATA) {
    resume(prepare(export_arena));
    gpusim_set("IPC_ZEROS", 1);
    expect_bytes(open_arena(), wrong ? PATTERN : 0, NULL);
}

RULE(a_dead_exporters_memory_may_fault, "cudaErrorIllegalAddress") {
    pid_t exporter = resume(prepare(export_arena));
    gpusim_set("ORPHAN_FAULTS", 1);
    void *mapping = open_arena();
    if (wrong)
        kill_child(exporter);
    run_ptx(LOAD_WORD, 1, mapping, NULL);
}

TEST(a_dead_exporters_memory_survives_by_default_but_cannot_be_opened_anew) {
    pid_t exporter = resume(prepare(export_arena));
    void *mapping = open_arena();
    expect_bytes(mapping, PATTERN, NULL);
    CHECK_EQ(gpusim_counter("orphan_accesses", 0), 0);
    kill_child(exporter);
    expect_bytes(mapping, PATTERN, NULL);
    CHECK(gpusim_counter("orphan_accesses", 0) > 0);
    CUDA(cudaIpcCloseMemHandle(mapping));
    CHECK_EQ(try_open(&mapping), cudaErrorInvalidResourceHandle);
}

TEST(a_killed_importers_writes_stay_and_it_counts_as_closed) {
    pid_t importer = prepare(write_and_keep_open);
    export_arena();
    kill_child(resume(importer));
    expect_bytes(shared->exporters_pointer, PATTERN + 1, NULL);
    CUDA(cudaFree(shared->exporters_pointer));
}

TEST(ipc_can_be_refused) {
    pid_t exporter = resume(prepare(export_arena));
    void *mapping = NULL, *own = device_memory(ARENA);
    gpusim_set("IPC_REFUSED", 1);
    CHECK_EQ(try_open(&mapping), cudaErrorNotSupported);
    CUDA(cudaIpcGetMemHandle(&shared->handle, own));
    gpusim_set("IPC_REFUSED", 2);
    CHECK_EQ(cudaIpcGetMemHandle(&shared->handle, own), cudaErrorNotSupported);
    kill_child(exporter);
}

RULE(a_child_forked_after_cuda_cannot_use_it, "cudaErrorInitializationError") {
    if (wrong)
        device_memory(SMALL);
    resume(prepare(export_arena));
}

static void count_and_allocate(void) {
    int count = 0;
    void *memory = NULL;
    CUDA(cudaGetDeviceCount(&count));
    CHECK_EQ(cudaMalloc(&memory, SMALL), cudaErrorInitializationError);
}

TEST(a_forked_child_can_count_the_gpus_that_it_cannot_use) {
    device_memory(SMALL);
    kill_child(resume(prepare(count_and_allocate)));
}
