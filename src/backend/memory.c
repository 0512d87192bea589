/* Exports, imports and their leases. */
#include "backend/memory.h"

#include "shm/roster.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A smaller allocation may share its block, and so its handle, with unrelated ones. */
#define IPC_GRANULE_BYTES ((size_t)2 << 20)

typedef struct wc_lease {
    enum { EXPORTED, RETIRED, OPENED, BORROWED /* from an export of this process */ } state;
    uint64_t id;
    void *base;
    wcast_device device; /* in whose context `base` was allocated or opened */
    wc_locks locks;
    struct wc_lease *next;
} wc_lease;

static wc_lease *exports; /* under the process lock */

static wcast_status lease_create(const wc_segment *segment, wc_lease **out) {
    wc_lease *lease = calloc(1, sizeof *lease);
    if (!lease)
        return wc_fail_memory();
    wcast_status status = wc_locks_open(&lease->locks, &segment->path, false);
    if (status == WCAST_OK)
        *out = lease;
    else
        free(lease);
    return status;
}

static void lease_free(wc_lease *lease) {
    wc_locks_close(&lease->locks);
    free(lease);
}

/* Unlists a retired export that nobody has mapped. An importer takes its lease and then sees that
 * the exporter still owns, and the exporter stops owning before this looks, so one sees the other.
 */
static wc_lease *take_unleased(void) {
    wc_process_lock();
    wc_lease **link = &exports;
    while (*link && !((*link)->state == RETIRED && (*link)->locks.open &&
                      wc_lock_probe(&(*link)->locks, WC_BYTE_LEASE((*link)->id)) == WC_UNHELD))
        link = &(*link)->next;
    wc_lease *lease = *link;
    if (lease)
        *link = lease->next;
    wc_process_unlock();
    return lease;
}

static void free_unleased(const wc_gpu *gpu) {
    for (wc_lease *lease; (lease = take_unleased());) {
        if (lease->base)
            gpu->free(lease->device, lease->base);
        lease_free(lease);
    }
}

wcast_status wc_memory_choose(const wcast_tensor *tensors, size_t count, wcast_device *memory) {
    if (*memory == WCAST_DEVICE_AUTO) {
        *memory = WCAST_HOST;
        for (size_t i = 0; i < count && *memory == WCAST_HOST; i++)
            *memory = tensors[i].device;
    }
    const wc_gpu *gpu; /* an absent one must fail before anything is taken over */
    return *memory == WCAST_HOST ? WCAST_OK : wc_gpu_for(*memory, &gpu);
}

static wcast_status allocate(wc_memory *memory, const char *remedy, wc_export *shared) {
    const wc_gpu *gpu = memory->gpu;
    wcast_gpu_info info;
    void *base;
    WC_TRY(gpu->describe(memory->device, &info));
    memcpy(shared->uuid, info.uuid, sizeof shared->uuid);
    WC_TRY(gpu->alloc(memory->device,
                      wc_round_up(memory->size_bytes + sizeof shared->id, IPC_GRANULE_BYTES),
                      remedy, &base));
    memory->base = memory->lease->base = base;
    WC_TRY(gpu->copy(memory->device, memory->base + memory->size_bytes, &shared->id,
                     sizeof shared->id));
    shared->has_handle = gpu->ipc_export(memory->device, base, shared->handle) == WCAST_OK;
    return WCAST_OK;
}

wcast_status wc_memory_export(wc_memory *memory, const wc_segment *segment, wcast_device device,
                              size_t size_bytes, const char *remedy, wc_export *shared) {
    *memory = (wc_memory){.size_bytes = size_bytes, .device = device, .writable = true};
    *shared = (wc_export){.owner = segment->badge, .size_bytes = size_bytes};
    WC_TRY(wc_gpu_for(device, &memory->gpu));
    free_unleased(memory->gpu);
    WC_TRY(wc_random_id(&shared->id));
    WC_TRY(lease_create(segment, &memory->lease));
    wc_lease *lease = memory->lease;
    lease->id = shared->id;
    lease->device = device;
    wc_process_lock();
    lease->next = exports;
    exports = lease;
    wc_process_unlock();
    wcast_status status = allocate(memory, remedy, shared);
    if (status != WCAST_OK)
        wc_memory_close(memory);
    return status;
}

/* A process cannot open its own handle, so it takes the pointer itself. */
static void borrow_if_ours(wc_lease *lease) {
    wc_process_lock();
    for (const wc_lease *ours = exports; ours; ours = ours->next) {
        if (ours->id == lease->id && ours->locks.open) {
            lease->base = ours->base;
            lease->device = ours->device;
        }
    }
    wc_process_unlock();
}

/* An open that succeeds proves nothing: some platforms then read zeros. */
static wcast_status open_checked(const wc_gpu *gpu, wc_lease *lease, const wc_export *shared) {
    if (!shared->has_handle)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "CUDA IPC could not export the owner's memory");
    void *base;
    uint64_t pattern = 0;
    WC_TRY(gpu->ipc_open(lease->device, shared->handle, &base));
    lease->base = base;
    lease->state = OPENED;
    WC_TRY(gpu->copy(lease->device, &pattern, (char *)base + shared->size_bytes, sizeof pattern));
    if (pattern != shared->id)
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "CUDA IPC opened the owner's memory but read other bytes");
    return WCAST_OK;
}

static wcast_status fail_orphaned(void) {
    return wc_fail(WCAST_ERR_PEER_LOST, "the owner of its device memory is gone");
}

static wcast_status map_leased(wc_memory *memory, const wc_segment *segment,
                               const wc_export *shared) {
    wc_lease *lease = memory->lease;
    lease->state = BORROWED;
    lease->id = shared->id;
    lease->device = memory->device;
    WC_TRY(wc_lock(&lease->locks, WC_BYTE_LEASE(shared->id), WC_SHARED));
    if (!wc_owned_by(segment, shared->owner))
        return fail_orphaned();
    borrow_if_ours(lease);
    if (!lease->base)
        WC_TRY(open_checked(memory->gpu, lease, shared));
    else if (lease->device != memory->device)
        WC_TRY(memory->gpu->enable_peer(memory->device, lease->device));
    memory->base = lease->base;
    return WCAST_OK;
}

wcast_status wc_memory_import(wc_memory *memory, const wc_segment *segment, const wc_export *shared,
                              wcast_device device) {
    *memory = (wc_memory){.size_bytes = shared->size_bytes, .device = device, .writable = true};
    WC_TRY(wc_gpu_for(device, &memory->gpu));
    WC_TRY(lease_create(segment, &memory->lease));
    wcast_status status = map_leased(memory, segment, shared);
    if (status == WCAST_OK)
        return WCAST_OK;
    wc_memory_close(memory);
    /* Its death in mid-import is the cause, whatever CUDA made of it. */
    return wc_owned_by(segment, shared->owner) ? status : fail_orphaned();
}

/* Keeps the thread's message as the cause of a fallback. */
static void note_fallback(wc_memory *memory, const char *what) {
    snprintf(memory->fallback, sizeof memory->fallback, "%s (%.100s)", what, wcast_last_error());
}

/* Some GPUs register only what the CPU may write. They look just once, so the mapping is read-only
 * again afterwards, and a stray write through a snapshot still faults. */
static wcast_status pin_as_writable(wc_memory *memory, wcast_device device) {
    note_fallback(memory, "the memory is pinned as writable, since read-only was refused");
    if (mprotect(memory->base, memory->size_bytes, PROT_READ | PROT_WRITE) != 0)
        return wc_fail_errno("cannot make the mapping writable");
    wcast_status status = memory->gpu->pin(device, memory->base, memory->size_bytes, true);
    mprotect(memory->base, memory->size_bytes, PROT_READ);
    return status;
}

static wcast_status pin_host(wc_memory *memory, wcast_device device) {
    WC_TRY(wc_gpu_for(device, &memory->gpu));
    memory->fallback[0] = '\0';
    wcast_status status =
        memory->gpu->pin(device, memory->base, memory->size_bytes, memory->writable);
    if (status != WCAST_OK && !memory->writable)
        status = pin_as_writable(memory, device);
    if (status == WCAST_OK)
        memory->pinned_by = device;
    return status;
}

static char *reach_host(wc_memory *memory, wcast_device device) {
    void *address;
    if ((memory->pinned_by != WCAST_HOST || pin_host(memory, device) == WCAST_OK) &&
        memory->gpu->pinned_address(device, memory->base, &address) == WCAST_OK)
        return address;
    note_fallback(memory, "the memory cannot be pinned, so each pull waits for the GPU");
    return NULL;
}

/* A mapping opened through IPC belongs to one context alone. */
static char *reach_peer(const wc_memory *memory, wcast_device device) {
    const wc_lease *lease = memory->lease;
    bool reaches =
        lease->state != OPENED &&
        (device == lease->device || memory->gpu->enable_peer(device, lease->device) == WCAST_OK);
    return reaches ? memory->base : NULL;
}

char *wc_memory_reach(wc_memory *memory, wcast_device device) {
    if (device == memory->device)
        return memory->base;
    if (device == WCAST_HOST)
        return NULL;
    if (device != memory->reached_from) {
        memory->reached_from = device;
        memory->reached_at =
            memory->device == WCAST_HOST ? reach_host(memory, device) : reach_peer(memory, device);
    }
    return memory->reached_at;
}

static void end_lease(const wc_gpu *gpu, wc_lease *lease) {
    if (lease->state == EXPORTED) {
        wc_process_lock();
        lease->state = RETIRED;
        wc_process_unlock();
    } else {
        if (lease->state == OPENED)
            gpu->ipc_close(lease->device, lease->base);
        lease_free(lease);
    }
    free_unleased(gpu);
}

void wc_memory_close(wc_memory *memory) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    if (memory->pinned_by != WCAST_HOST)
        memory->gpu->unpin(memory->pinned_by, memory->base);
    if (memory->lease)
        end_lease(memory->gpu, memory->lease);
    *memory = (wc_memory){0};
    wc_failure_take(&earlier);
}
