/* Memory that processes share, on the host or on a GPU, and how a GPU's kernels reach it.
 *
 * The creator describes the memory in an export descriptor, which lies in shared memory. Host
 * memory is a file, and device memory has a CUDA IPC handle.
 *
 * Freeing device memory that another process has mapped is undefined, so each importer holds a
 * lease, a lock in the object's segment. A creator that closes while any is held leaves the memory
 * to the cleanup thread. Reading the memory after its creator's process has ended is undefined too,
 * so the creator holds a lock of its own until it frees the memory, and importers look at that. */
#ifndef WC_DEVICE_MEMORY_H
#define WC_DEVICE_MEMORY_H

#include "device/gpu.h"
#include "shm/segment.h"

/* Host memory is pinned for a GPU in whole pages, on machines with pages of any size. */
#define WC_LARGEST_PAGE_BYTES ((uint64_t)64 << 10)

typedef struct wc_export_descriptor {
    /* Random, and written last; 0 while there is no memory to be had. In device memory it is also
     * the pattern, stored after the data, that importers check. */
    _Atomic uint64_t id;
    uint64_t owner;      /* the creator's participant id */
    uint64_t has_handle; /* 0 where the platform has no IPC */
    uint8_t handle[WC_IPC_HANDLE_BYTES];
} wc_export_descriptor;
static_assert(sizeof(wc_export_descriptor) == 88, "shared layout");

/* Where one allocation is to be made or found. */
typedef struct wc_memory_spec {
    const wc_segment *segment;
    wc_path path; /* of its file, on the host */
    wc_export_descriptor *descriptor;
    wcast_device device;
    size_t size_bytes;
    _Atomic uint32_t *was_pinned; /* NULL, or a shared flag to raise if host memory gets pinned */
} wc_memory_spec;

/* A zeroed one is closed. It may be moved while no work on it is queued. */
typedef struct wc_memory {
    uint64_t id; /* its export descriptor's; 0 for a view of someone else's mapping */
    char *base;
    size_t size_bytes;
    wcast_device device; /* the host, or the GPU in whose context it is mapped */
    bool writable;

    const wc_gpu *gpu;
    wc_mapping mapping;               /* of host memory */
    struct wc_lease *lease;           /* of device memory */
    wc_export_descriptor *descriptor; /* of its own device memory, until withdrawn */
    wcast_device pinned_by;           /* of host memory: the GPU that registered it, if any */
    _Atomic uint32_t *was_pinned;     /* as in its spec */
    struct wc_access *accesses;       /* for each other GPU that has asked to reach it */
    char fallback[176]; /* empty, or why host memory could not be pinned in the usual way */
} wc_memory;

/* Whole pages of a mapping that the caller keeps until after the close. */
static inline wc_memory wc_memory_on_host(char *base, size_t size_bytes, bool writable) {
    return (wc_memory){.base = base, .size_bytes = size_bytes, .writable = writable};
}

/* For a new object: turns WCAST_DEVICE_AUTO into the tensors' GPU or else the host. It checks that
 * a GPU exists, and first frees any closed device memory that the cleanup thread has not freed
 * yet. */
wcast_status wc_memory_choose(const wcast_tensor *tensors, size_t count, wcast_device *memory);

/* Allocates memory and exports it. Only the segment's owner may create device memory, and the
 * descriptor must stay mapped until the memory is withdrawn or closed. */
wcast_status wc_memory_create(wc_memory *memory, const wc_memory_spec *spec, const char *remedy);

/* Allocates host memory in the empty file that is open at `fd`. To export it, the caller stores its
 * id in the descriptor. */
wcast_status wc_memory_create_in_file(wc_memory *memory, const wc_memory_spec *spec, int fd,
                                      const char *remedy);

/* Maps exported memory, in its creator's own process too. Fails with WCAST_ERR_PEER_LOST if device
 * memory has gone with its owner, and with WCAST_ERR_NOT_FOUND if the export descriptor is
 * withdrawn. */
wcast_status wc_memory_open(wc_memory *memory, const wc_memory_spec *spec, bool writable);

/* Clears the export descriptor of device memory that this process created. Closing does so too. */
void wc_memory_withdraw(wc_memory *memory);

/* Closes memory that nobody will use again. Host pages are freed even where others still map them.
 */
void wc_memory_destroy(wc_memory *memory);

/* Fails with WCAST_ERR_PEER_LOST if this is device memory of a process that has ended. Whatever was
 * read from it before a success is sound, provided that a killed process loses its locks before its
 * driver reuses its memory, which CUDA does not document. One system call for another process's
 * device memory. */
wcast_status wc_memory_check(const wc_memory *memory);

static inline wcast_status wc_memory_fail_lost(void) {
    return wc_fail(WCAST_ERR_PEER_LOST, "the owner of its device memory died or exited before a "
                                        "read was done, so what was read is no version");
}

/* Where kernels on `device` find the base, or NULL if they cannot. The first call for a GPU pins
 * host memory, or maps device memory there too, and its outcome is kept. */
char *wc_memory_reach(wc_memory *memory, wcast_device device);

/* The same, but tries again if it has failed before. */
char *wc_memory_reach_again(wc_memory *memory, wcast_device device);

/* No work on it may be queued. Keeps the thread's message. */
void wc_memory_close(wc_memory *memory);

#endif
