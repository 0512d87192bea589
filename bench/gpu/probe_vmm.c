/* What CUDA's virtual memory management would give slots that cudaIpcMemHandle does not: a lifetime
 * beyond their creator's, read-only readers, and one address for every version. */
#include "gpu_rig.h"
#include "probe_word.h"
#include "support/check.h"

#include <cuda.h>
#include <sys/socket.h>
#include <unistd.h>

enum { OLD = 0x11, NEW = 0x22, OTHER = 0x33, REMAPS = 21 };

#define SMALL_BYTES ((size_t)4 << 20)
#define LARGE_BYTES ((size_t)1 << 30)

/* The driver's calls, with the types that cuda.h gives them. They are looked up through the
 * runtime, so that this program links where there is no driver. */
#define DRIVER_CALLS(X)                                                                            \
    X(cuMemGetAllocationGranularity)                                                               \
    X(cuMemCreate)                                                                                 \
    X(cuMemRelease)                                                                                \
    X(cuMemExportToShareableHandle)                                                                \
    X(cuMemImportFromShareableHandle)                                                              \
    X(cuMemAddressReserve)                                                                         \
    X(cuMemMap)                                                                                    \
    X(cuMemUnmap)                                                                                  \
    X(cuMemSetAccess)                                                                              \
    X(cuGraphInstantiateWithFlags)                                                                 \
    X(cuGraphLaunch)

#define DECLARE(call) __typeof__(call) *(call);
static struct { DRIVER_CALLS(DECLARE) } driver;

/* The driver numbers its errors as the runtime does. */
#define DRIVER(call, ...) ((cudaError_t)driver.call(__VA_ARGS__))

static const CUmemAllocationProp shareable = {
    .type = CU_MEM_ALLOCATION_TYPE_PINNED,
    .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE},
};

/* Makes a context and fills `driver`. Skips the probe if this GPU cannot share such memory. */
static void begin(void) {
    if (is_simulated())
        skip("the simulator has no virtual memory management");
    must_cuda(cudaFree(NULL));
#define FIND(call) CHECK(driver.call = (__typeof__(call) *)find_driver_call(#call));
    DRIVER_CALLS(FIND)
    size_t granule = 0;
    CUmemGenericAllocationHandle trial;
    if (DRIVER(cuMemGetAllocationGranularity, &granule, &shareable,
               CU_MEM_ALLOC_GRANULARITY_MINIMUM) ||
        DRIVER(cuMemCreate, &trial, granule, &shareable, 0))
        skip("this GPU cannot share memory by a file descriptor");
    must_cuda(DRIVER(cuMemRelease, trial));
    CHECK_EQ(SMALL_BYTES % granule, 0);
}

static void *reserve(size_t size_bytes) {
    CUdeviceptr address = 0;
    must_cuda(DRIVER(cuMemAddressReserve, &address, size_bytes, 0, 0, 0));
    return (void *)address; /* NOLINT(performance-no-int-to-ptr): the driver's kind of pointer */
}

static cudaError_t map(void *window, size_t size_bytes, CUmemGenericAllocationHandle memory,
                       CUmemAccess_flags rights) {
    CUmemAccessDesc access = {.location = shareable.location, .flags = rights};
    cudaError_t error = DRIVER(cuMemMap, (uintptr_t)window, size_bytes, 0, memory, 0);
    return error ? error : DRIVER(cuMemSetAccess, (uintptr_t)window, size_bytes, &access, 1);
}

/* A message of one byte that carries a descriptor. It points into itself, so it must not move. */
typedef struct parcel {
    struct msghdr message;
    struct iovec body;
    char byte;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
} parcel;

static void parcel_init(parcel *p) {
    *p = (parcel){.body = {&p->byte, 1},
                  .message = {.msg_iov = &p->body,
                              .msg_iovlen = 1,
                              .msg_control = p->control,
                              .msg_controllen = sizeof p->control}};
}

static void send_descriptor(int socket, int fd) {
    parcel p;
    parcel_init(&p);
    struct cmsghdr header = {
        .cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    memcpy(p.control, &header, sizeof header);
    memcpy(p.control + CMSG_LEN(0), &fd, sizeof fd);
    CHECK_EQ(sendmsg(socket, &p.message, 0), 1);
}

static int receive_descriptor(int socket) {
    parcel p;
    parcel_init(&p);
    int fd = -1;
    CHECK_EQ(recvmsg(socket, &p.message, 0), 1);
    CHECK(p.message.msg_controllen >= CMSG_LEN(sizeof fd));
    memcpy(&fd, p.control + CMSG_LEN(0), sizeof fd);
    return fd;
}

/* Reads a size from its socket, and sends back two allocations, full of OLD and of NEW. */
CHILD(creator) {
    size_t size_bytes = 0;
    begin();
    CHECK_EQ(read((int)argument, &size_bytes, sizeof size_bytes), sizeof size_bytes);
    for (int i = 0; i < 2; i++) {
        CUmemGenericAllocationHandle memory;
        void *window = reserve(size_bytes);
        int fd = -1;
        must_cuda(DRIVER(cuMemCreate, &memory, size_bytes, &shareable, 0));
        must_cuda(map(window, size_bytes, memory, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
        must_cuda(cudaMemset(window, i == 0 ? OLD : NEW, size_bytes));
        must_cuda(cudaDeviceSynchronize());
        must_cuda(
            DRIVER(cuMemExportToShareableHandle, &fd, memory, shareable.requestedHandleTypes, 0));
        send_descriptor((int)argument, fd);
    }
    pause();
}

/* A running creator, and descriptors of its two allocations. */
typedef struct gift {
    pid_t creator;
    int old_fd, new_fd;
} gift;

static gift receive_gift(size_t size_bytes) {
    int sockets[2];
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets), 0);
    gift from = {.creator = SPAWN(creator, sockets[1])};
    close(sockets[1]);
    CHECK_EQ(write(sockets[0], &size_bytes, sizeof size_bytes), sizeof size_bytes);
    from.old_fd = receive_descriptor(sockets[0]);
    from.new_fd = receive_descriptor(sockets[0]);
    close(sockets[0]);
    return from;
}

static cudaError_t import_memory(int fd, CUmemGenericAllocationHandle *memory) {
    void *as_pointer = (void *)(intptr_t)fd; /* NOLINT(performance-no-int-to-ptr): as cuda.h asks */
    return DRIVER(cuMemImportFromShareableHandle, memory, as_pointer,
                  shareable.requestedHandleTypes);
}

static cudaError_t import_and_map(int fd, void *window, CUmemAccess_flags rights) {
    CUmemGenericAllocationHandle memory;
    cudaError_t error = import_memory(fd, &memory);
    return error ? error : map(window, SMALL_BYTES, memory, rights);
}

TEST(vmm_creator_killed) {
    begin();
    gift from = receive_gift(SMALL_BYTES);
    void *early = reserve(SMALL_BYTES), *late = reserve(SMALL_BYTES), *other = NULL;
    bool mapped =
        put_outcome("Import and map another process's allocation",
                    import_and_map(from.old_fd, early, CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    close(from.old_fd);
    kill_child(from.creator);
    usleep(500000); /* the driver may clean up after the process has gone */

    /* Pages that were released look intact until they are used again. */
    if (put_outcome("Allocate other memory", cudaMalloc(&other, LARGE_BYTES)))
        put_outcome("Fill that", cudaMemset(other, OTHER, LARGE_BYTES));
    if (mapped)
        put_contents("Read the mapping, now that its creator is killed", early, OLD, SMALL_BYTES);
    if (put_outcome("Import and map one that only a descriptor has kept",
                    import_and_map(from.new_fd, late, CU_MEM_ACCESS_FLAGS_PROT_READWRITE)))
        put_contents("... and read it", late, NEW, SMALL_BYTES);
}

TEST(vmm_read_only) {
    begin();
    gift from = receive_gift(SMALL_BYTES);
    void *window = reserve(SMALL_BYTES);
    if (put_outcome("Map an imported allocation read-only",
                    import_and_map(from.old_fd, window, CU_MEM_ACCESS_FLAGS_PROT_READ))) {
        void *word = NULL;
        put_contents("... and read it", window, OLD, SMALL_BYTES);
        must_cuda(cudaMalloc(&word, 4));
        must_cuda(cudaMemset(word, OTHER, 4));
        must_cuda(copy_word(window, word, NULL));
        if (put_outcome("... and write to it from a kernel", cudaDeviceSynchronize()))
            put_contents("... and read it again", window, OLD, SMALL_BYTES);
    }
    kill_child(from.creator);
}

static CUgraphExec capture_copy(void *to, const void *from, cudaStream_t stream) {
    cudaGraph_t graph = NULL;
    CUgraphExec runnable = NULL;
    must_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    must_cuda(copy_word(to, from, stream));
    must_cuda(cudaStreamEndCapture(stream, &graph));
    must_cuda(DRIVER(cuGraphInstantiateWithFlags, &runnable, graph, 0));
    return runnable;
}

static void replay(const char *asked, CUgraphExec graph, cudaStream_t stream, const void *word) {
    unsigned char byte = 0;
    cudaError_t error = DRIVER(cuGraphLaunch, graph, stream);
    if (error == cudaSuccess)
        error = cudaStreamSynchronize(stream);
    if (error == cudaSuccess)
        error = cudaMemcpy(&byte, word, 1, cudaMemcpyDeviceToHost);
    if (error != cudaSuccess)
        put_outcome(asked, error);
    else
        put_answer(asked, byte == OLD   ? "it read the first allocation"
                          : byte == NEW ? "it read the second allocation"
                                        : "it read neither allocation");
}

TEST(vmm_remapped) {
    begin();
    gift from = receive_gift(LARGE_BYTES);
    CUmemGenericAllocationHandle memory[2];
    void *window = reserve(LARGE_BYTES), *word = NULL;
    cudaStream_t stream = NULL;
    must_cuda(import_memory(from.old_fd, &memory[0]));
    must_cuda(import_memory(from.new_fd, &memory[1]));
    must_cuda(map(window, LARGE_BYTES, memory[0], CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
    must_cuda(cudaMalloc(&word, 4));
    must_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUgraphExec graph = capture_copy(word, (char *)window + LARGE_BYTES - 4, stream);
    replay("Replay a graph that reads through a mapping", graph, stream, word);

    series seconds = {.count = 0};
    for (int i = 1; i <= REMAPS; i++) { /* an odd number, which ends on the second allocation */
        double start = now_seconds();
        must_cuda(DRIVER(cuMemUnmap, (uintptr_t)window, LARGE_BYTES));
        must_cuda(map(window, LARGE_BYTES, memory[i % 2], CU_MEM_ACCESS_FLAGS_PROT_READWRITE));
        series_add(&seconds, now_seconds() - start);
    }
    put_row("costs", "\"what\":\"Put another 1 GiB allocation behind one address\",\"us\":%.3f",
            series_median(&seconds) * 1e6);
    replay("Replay it with a second allocation at that address", graph, stream, word);
    kill_child(from.creator);
}
