/* Runs a rule's programs and judges them, and gives them their few props. */
#include "rule.h"

#include "gpusim/base.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RULE_SEEDS = 2, RACE_SEEDS = 24, OUTPUT_BYTES = 2048 };

/* Returns whether the program passed, and what it wrote to standard error. */
static bool passes(void (*program)(bool), bool wrong, int seed, char output[OUTPUT_BYTES]) {
    int log = memfd_create("stderr", 0), status = 0;
    pid_t child = fork();
    CHECK(log >= 0 && child >= 0);
    if (child == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(log, STDERR_FILENO);
        gpusim_set("SEED", seed);
        program(wrong);
        _exit(0);
    }
    CHECK_EQ(waitpid(child, &status, 0), child);
    memset(output, 0, OUTPUT_BYTES);
    CHECK(pread(log, output, OUTPUT_BYTES - 1, 0) >= 0);
    close(log);
    CHECK(strncmp(output, "gpusim: ", 8) != 0 || WEXITSTATUS(status) == GPUSIM_VIOLATION);
    return status == 0;
}

void check_rule(void (*program)(bool), const char *complaint, bool is_race) {
    char output[OUTPUT_BYTES];
    int seeds = is_race ? RACE_SEEDS : RULE_SEEDS, rejected = 0;
    for (int seed = 1; seed <= seeds; seed++) {
        if (!passes(program, false, seed, output))
            FAIL("the right program fails with seed %d: %s", seed, output);
        if (passes(program, true, seed, output))
            continue;
        if (!strstr(output, complaint))
            FAIL("the wrong program fails without \"%s\": %s", complaint, output);
        rejected++;
    }
    if (rejected < (is_race ? seeds / 4 : seeds))
        FAIL("the wrong program fails under only %d of %d seeds", rejected, seeds);
}

void check_cuda(const char *file, int line, const char *what, cudaError_t error) {
    if (error != cudaSuccess)
        fail_at(file, line, "%s: %s", what, cudaGetErrorName(error));
}

char *device_memory(size_t size_bytes) {
    void *memory = NULL;
    CUDA(cudaMalloc(&memory, size_bytes));
    return memory;
}

char *pinned_memory(size_t size_bytes) {
    void *memory = NULL;
    CUDA(cudaHostAlloc(&memory, size_bytes, cudaHostAllocMapped));
    return memory;
}

char *mapped_pages(size_t size_bytes, int protection) {
    void *pages = mmap(NULL, size_bytes, protection, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

cudaStream_t new_stream(void) {
    cudaStream_t stream = NULL;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    return stream;
}

cudaEvent_t new_event(void) {
    cudaEvent_t event = NULL;
    CUDA(cudaEventCreateWithFlags(&event, cudaEventBlockingSync | cudaEventDisableTiming));
    return event;
}

void expect_bytes(const void *memory, int byte, cudaStream_t stream) {
    unsigned char bytes[SMALL];
    CUDA(cudaMemcpyAsync(bytes, memory, SMALL, cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
    for (int i = 0; i < SMALL; i++)
        if (bytes[i] != byte)
            FAIL(WRONG_DATA ": byte %d is %d, not %d", i, bytes[i], byte);
}

void on_another_thread(void *(*function)(void *), void *argument) {
    pthread_t thread;
    CHECK_EQ(pthread_create(&thread, NULL, function, argument), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
}

/* A fat binary of one PTX entry, behind the wrapper that nvcc would register. */
typedef struct module {
    int magic, version;
    const void *fat_binary;
    uint32_t header[4], entry_header[4];
    char text[1024];
} module;

void __cudaRegisterFunction(module *wrapper, const void *stub, const char *name);

cudaError_t launch_ptx(const char *body, unsigned threads, const void *first, const void *second,
                       cudaStream_t stream) {
    module *made = zeroed(sizeof *made);
    *made = (module){.fat_binary = made->header,
                     .header = {[2] = sizeof made->entry_header + sizeof made->text},
                     .entry_header = {1, sizeof made->entry_header, sizeof made->text}};
    snprintf(made->text, sizeof made->text, "%s %s ret; }",
             ".entry trial(.param .u64 first, .param .u64 second) .maxntid 64, 1, 1 {"
             ".reg .b64 %rd<8>; .reg .b32 %r<8>; .reg .b16 %h<8>; .reg .pred %p<8>;"
             "ld.param.u64 %rd0, [first]; ld.param.u64 %rd1, [second];",
             body);
    __cudaRegisterFunction(made, made, "trial");
    return cudaLaunchKernel(made, (dim3){1, 1, 1}, (dim3){threads, 1, 1},
                            (void *[]){&first, &second}, 0, stream);
}

void run_ptx(const char *body, unsigned threads, const void *first, const void *second) {
    CUDA(launch_ptx(body, threads, first, second, NULL));
    CUDA(cudaStreamSynchronize(NULL));
}
