/* Memory that processes share, on the host or on a GPU, and how a GPU's kernels reach it.
 *
 * Freeing device memory that another process has mapped is undefined. So each importer holds a
 * lease, a lock in the object's segment, and an exporter that closes while any is held leaves the
 * memory to this process's next export or close of device memory. */
#ifndef WC_BACKEND_MEMORY_H
#define WC_BACKEND_MEMORY_H

#include "backend/gpu.h"
#include "shm/segment.h"

/* Host memory is pinned for a GPU in whole pages, on machines with pages of any size. */
#define WC_LARGEST_PAGE_BYTES ((uint64_t)64 << 10)

/* What an importer needs. It lies in shared memory. */
typedef struct wc_export {
    uint64_t id;    /* random; also the pattern, stored after the data, that importers check */
    uint64_t owner; /* the exporter's badge */
    uint64_t size_bytes;
    uint64_t has_handle; /* 0 where the platform has no IPC */
    uint8_t handle[WC_IPC_HANDLE_BYTES];
    char uuid[48];
} wc_export;
static_assert(sizeof(wc_export) == 144, "shared layout");

/* A zeroed one is closed. */
typedef struct wc_memory {
    char *base;
    size_t size_bytes;
    wcast_device device; /* the host, or the GPU in whose context it is mapped */
    bool writable;

    const wc_gpu *gpu;
    struct wc_lease *lease; /* of device memory */
    wcast_device pinned_by; /* of host memory: the GPU that registered it, if any */
    wcast_device reached_from;
    char *reached_at;
    char fallback[176]; /* of host memory that was not pinned in the plain way: how not, and why */
} wc_memory;

/* Whole pages of a mapping that the caller keeps until after the close. */
static inline wc_memory wc_memory_on_host(char *base, size_t size_bytes, bool writable) {
    return (wc_memory){.base = base, .size_bytes = size_bytes, .writable = writable};
}

/* Turns WCAST_DEVICE_AUTO into the tensors' GPU or else the host, and checks that a GPU exists. */
wcast_status wc_memory_choose(const wcast_tensor *tensors, size_t count, wcast_device *memory);

/* Allocates device memory for the segment's owner, who must give up owning before it closes this.
 */
wcast_status wc_memory_export(wc_memory *memory, const wc_segment *segment, wcast_device device,
                              size_t size_bytes, const char *remedy, wc_export *shared);

/* Maps exported memory for `device`, in the exporter's own process too. Fails with
 * WCAST_ERR_PEER_LOST if the exporter is gone. */
wcast_status wc_memory_import(wc_memory *memory, const wc_segment *segment, const wc_export *shared,
                              wcast_device device);

/* Where kernels on `device` find the base, or NULL if they cannot. Pins host memory at first use.
 */
char *wc_memory_reach(wc_memory *memory, wcast_device device);

/* No work on it may be queued. Keeps the thread's message. */
void wc_memory_close(wc_memory *memory);

#endif
