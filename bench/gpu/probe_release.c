/* What it costs a learner when another thread gives a slot back or adds one: whether that thread's
 * call waits for the learner's kernel, and whether it holds up the learner's launches meanwhile. */
#include "gpu_rig.h"
#include "probe_word.h"
#include "support/check.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* The launches end before the kernel does, and are too few to fill the stream's queue. */
enum { MOST_LAUNCHES = 100, PAUSE_MICROSECONDS = 1000, TRIAL_READS = 10000, ROUNDS = 3 };
enum flag { EXPORTED };

#define KERNEL_SECONDS 0.25
#define MIB ((size_t)1 << 20)
#define SLOT_BYTES (32 * MIB)

static void put_cost(const char *call, const char *detail, double seconds) {
    put_row("costs", "\"what\":\"%s%s\",\"us\":%.3f", call, detail, seconds * 1e6);
}

typedef struct learner {
    cudaStream_t stream;
    _Atomic unsigned *has_ended; /* the long kernel sets it, so to look takes no CUDA call */
    void *has_ended_on_gpu, *scratch;
    unsigned reads; /* as many as take the kernel KERNEL_SECONDS */
} learner;

static double time_kernel(const learner *self) {
    double start = now_seconds();
    must_cuda(set_word_slowly(self->has_ended_on_gpu, self->reads, self->stream));
    must_cuda(cudaStreamSynchronize(self->stream));
    return now_seconds() - start;
}

/* Loads both kernels, since a first launch may itself wait for the GPU. */
static learner learner_create(void) {
    learner self = {.reads = is_simulated() ? 1 : TRIAL_READS};
    must_cuda(cudaStreamCreateWithFlags(&self.stream, cudaStreamNonBlocking));
    must_cuda(cudaHostAlloc((void **)&self.has_ended, sizeof *self.has_ended, cudaHostAllocMapped));
    must_cuda(cudaHostGetDevicePointer(&self.has_ended_on_gpu, (void *)self.has_ended, 0));
    atomic_store(self.has_ended, 0);
    must_cuda(cudaMalloc(&self.scratch, sizeof *self.has_ended));
    must_cuda(copy_word(self.scratch, self.scratch, self.stream));
    time_kernel(&self);
    if (!is_simulated())
        self.reads = (unsigned)(TRIAL_READS * KERNEL_SECONDS / time_kernel(&self));
    put_cost("The long kernel", "", time_kernel(&self));
    return self;
}

/* A call on a thread of its own, and what that thread saw. */
typedef struct trial {
    const learner *beside;
    cudaError_t (*call)(void *slot);
    void *slot;
    double seconds;
    bool has_waited;
    _Atomic bool has_returned;
} trial;

static void *make_call(void *argument) {
    trial *self = argument;
    must_cuda(cudaSetDevice(0));
    double start = now_seconds();
    must_cuda(self->call(self->slot));
    self->seconds = now_seconds() - start;
    self->has_waited = atomic_load(self->beside->has_ended);
    atomic_store(&self->has_returned, true);
    return NULL;
}

/* Launches a short kernel now and then until the call returns. Gives the slowest launch's time. */
static double keep_launching(const learner *self, const trial *other) {
    double slowest = 0;
    for (int i = 0; i < MOST_LAUNCHES && (i == 0 || !atomic_load(&other->has_returned)); i++) {
        usleep(PAUSE_MICROSECONDS);
        double start = now_seconds();
        must_cuda(copy_word(self->scratch, self->scratch, self->stream));
        double seconds = now_seconds() - start;
        slowest = seconds > slowest ? seconds : slowest;
    }
    return slowest;
}

static void put_verdict(const char *call, const char *question, bool yes) {
    char asked[128];
    snprintf(asked, sizeof asked, "%s %s", call, question);
    put_answer(asked, yes ? "yes" : "no");
}

/* The kernel ends by itself, so neither answer is a hang. */
static void try_beside(const learner *self, const char *name, cudaError_t (*call)(void *),
                       void *slot) {
    trial other = {.beside = self, .call = call, .slot = slot};
    pthread_t thread;
    atomic_store(self->has_ended, 0);
    must_cuda(set_word_slowly(self->has_ended_on_gpu, self->reads, self->stream));
    CHECK_EQ(pthread_create(&thread, NULL, make_call, &other), 0);
    double slowest = keep_launching(self, &other);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    must_cuda(cudaStreamSynchronize(self->stream));
    put_verdict(name, "waits for another thread's kernel", other.has_waited);
    put_verdict("... and", "that thread's launches wait too", slowest > KERNEL_SECONDS / 2);
    put_cost(name, ", beside that kernel", other.seconds);
    put_cost("... and the slowest launch meanwhile", "", slowest);
}

static cudaError_t do_nothing(void *unused) {
    (void)unused;
    return cudaSuccess;
}

static cudaError_t synchronize(void *unused) {
    (void)unused;
    return cudaDeviceSynchronize();
}

/* With the library's flags. */
static cudaError_t register_bytes(void *slot, size_t size_bytes) {
    return cudaHostRegister(slot, size_bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
}

static cudaError_t register_slot(void *slot) {
    return register_bytes(slot, SLOT_BYTES);
}

static void *export_slot(cudaIpcMemHandle_t *handle) {
    void *slot = NULL;
    must_cuda(cudaMalloc(&slot, SLOT_BYTES));
    must_cuda(cudaIpcGetMemHandle(handle, slot));
    return slot;
}

CHILD(slot_owner) {
    cudaIpcMemHandle_t handle;
    export_slot(&handle);
    CHECK_EQ(pwrite((int)argument, &handle, sizeof handle, 0), sizeof handle);
    flag_raise(EXPORTED);
    pause();
}

static void try_closing_a_mapping(const learner *self) {
    cudaIpcMemHandle_t handle;
    void *mapping = NULL;
    int mailbox = memfd_create("handle", 0);
    CHECK(mailbox >= 0);
    pid_t owner = SPAWN(slot_owner, mailbox);
    flag_await(EXPORTED, 1);
    CHECK_EQ(pread(mailbox, &handle, sizeof handle, 0), sizeof handle);
    must_cuda(cudaIpcOpenMemHandle(&mapping, handle, cudaIpcMemLazyEnablePeerAccess));
    try_beside(self, "cudaIpcCloseMemHandle", cudaIpcCloseMemHandle, mapping);
    kill_child(owner);
    close(mailbox);
}

/* The first two calls show that the probe can give either answer. */
TEST(slot_released) {
    learner self = learner_create();
    cudaIpcMemHandle_t handle;
    try_beside(&self, "For contrast, an empty function", do_nothing, NULL);
    try_beside(&self, "For contrast, cudaDeviceSynchronize", synchronize, NULL);
    try_beside(&self, "cudaFree", cudaFree, export_slot(&handle));
    try_closing_a_mapping(&self);
    char *host_slot = map_shared(SLOT_BYTES);
    try_beside(&self, "cudaHostRegister", register_slot, host_slot);
    try_beside(&self, "cudaHostUnregister", cudaHostUnregister, host_slot);
    munmap(host_slot, SLOT_BYTES);
}

static void time_registration(size_t mebibytes) {
    series registering = {.count = 0}, unregistering = {.count = 0};
    char detail[64];
    for (int i = 0; i < ROUNDS; i++) {
        char *slot = map_shared(mebibytes * MIB);
        double start = now_seconds();
        must_cuda(register_bytes(slot, mebibytes * MIB));
        double registered = now_seconds();
        must_cuda(cudaHostUnregister(slot));
        series_add(&unregistering, now_seconds() - registered);
        series_add(&registering, registered - start);
        munmap(slot, mebibytes * MIB);
    }
    snprintf(detail, sizeof detail, " of %zu MiB, with the GPU idle", mebibytes);
    put_cost("cudaHostRegister", detail, series_median(&registering));
    put_cost("cudaHostUnregister", detail, series_median(&unregistering));
}

/* Slots of about the sizes of the policy, ResNet-50 and GPT-2. */
TEST(slot_registered) {
    must_cuda(cudaDeviceSynchronize()); /* creates the context */
    time_registration(1);
    if (!is_simulated()) {
        time_registration(100);
        time_registration(500);
    }
}
