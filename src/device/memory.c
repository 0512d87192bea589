/* Export descriptors, the leases on device memory, and pinning. */
#include "device/memory.h"

#include "device/cleanup.h"
#include "shm/roster.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* A smaller allocation may share its block, and so its handle, with unrelated ones. */
#define IPC_GRANULE_BYTES ((size_t)2 << 20)

typedef struct wc_lease {
    enum { EXPORTED, RETIRED, OPENED, BORROWED /* from an export of this process */ } state;
    uint64_t id;
    const wc_gpu *gpu;
    void *base;
    wcast_device device;                 /* in whose context `base` was allocated or opened */
    uint8_t handle[WC_IPC_HANDLE_BYTES]; /* that it was opened by */
    wc_locks locks;
    struct wc_lease *next;
} wc_lease;

typedef struct wc_access {
    wcast_device device;
    char *base; /* NULL if it cannot. Of a lease that was opened, a mapping of its own. */
    struct wc_access *next;
} wc_access;

static wc_lease *exports; /* under the process lock */
static wc_cleanup exports_cleanup;

/* A close that finds the cleanup thread freeing its memory returns no sooner than that does. */
static pthread_mutex_t freeing = PTHREAD_MUTEX_INITIALIZER;

static wcast_status lease_create(wc_memory *memory, const wc_segment *segment) {
    wc_lease *lease = calloc(1, sizeof *lease);
    if (!lease)
        return wc_fail_memory();
    *lease = (wc_lease){.id = memory->id, .gpu = memory->gpu, .device = memory->device};
    wcast_status status = wc_locks_open(&lease->locks, &segment->path, false);
    if (status == WCAST_OK)
        memory->lease = lease;
    else
        free(lease);
    return status;
}

static void lease_free(wc_lease *lease) {
    wc_locks_close(&lease->locks);
    free(lease);
}

/* Takes off the list a closed export that nobody has mapped. An importer takes its lease and then
 * checks the descriptor, and the exporter clears the descriptor before this checks the leases. So
 * either the importer gives up, or this sees its lease. */
static wc_lease *take_unleased(bool *any_leased) {
    wc_process_lock();
    wc_lease **link = &exports;
    for (; *link; link = &(*link)->next) {
        if ((*link)->state != RETIRED)
            continue;
        if (wc_lock_probe(&(*link)->locks, WC_BYTE_LEASE((*link)->id)) == WC_UNHELD)
            break;
        *any_leased = true;
    }
    wc_lease *lease = *link;
    if (lease)
        *link = lease->next;
    wc_process_unlock();
    return lease;
}

/* Frees the device memory that this process has closed, and says whether importers keep any. */
static bool free_unleased(void *unused) {
    (void)unused;
    bool any_leased = false;
    pthread_mutex_lock(&freeing);
    for (wc_lease *lease; (lease = take_unleased(&any_leased));) {
        if (lease->base)
            lease->gpu->free(lease->device, lease->base);
        lease_free(lease);
    }
    pthread_mutex_unlock(&freeing);
    return any_leased;
}

/* CUDA's own exit handler destroys the memory long before the kernel would drop the locks. This one
 * is registered after CUDA has started, and so runs first. */
static void end_exports(void) {
    wc_cleanup_stop();
    wc_process_lock();
    for (const wc_lease *lease = exports; lease; lease = lease->next)
        if (lease->locks.open)
            wc_lock(&lease->locks, WC_BYTE_EXPORT(lease->id), WC_UNHELD);
    wc_process_unlock();
}

static wcast_status prepare_for_exit(void) {
    static atomic_bool is_prepared; /* a second handler is harmless */
    if (!atomic_load(&is_prepared) && atexit(end_exports) != 0)
        return wc_fail_memory();
    atomic_store(&is_prepared, true);
    return WCAST_OK;
}

wcast_status wc_memory_choose(const wcast_tensor *tensors, size_t count, wcast_device *memory) {
    if (*memory == WCAST_DEVICE_AUTO) {
        *memory = WCAST_HOST;
        for (size_t i = 0; i < count && *memory == WCAST_HOST; i++)
            *memory = tensors[i].device;
    }
    const wc_gpu *gpu; /* an absent one must fail before anything is taken over */
    if (*memory == WCAST_HOST)
        return WCAST_OK;
    WC_TRY(wc_gpu_for(*memory, &gpu));
    free_unleased(NULL);
    return WCAST_OK;
}

static wcast_status export_device(wc_memory *memory, const wc_memory_spec *spec,
                                  const char *remedy) {
    WC_TRY(wc_gpu_for(spec->device, &memory->gpu));
    const wc_gpu *gpu = memory->gpu;
    WC_TRY(prepare_for_exit());
    WC_TRY(lease_create(memory, spec->segment));
    wc_lease *lease = memory->lease;
    wc_process_lock();
    lease->next = exports;
    exports = lease;
    wc_process_unlock();
    WC_TRY(wc_cleanup_add(&exports_cleanup, free_unleased, NULL));
    WC_TRY(wc_lock(&lease->locks, WC_BYTE_EXPORT(memory->id), WC_SHARED));
    void *base;
    WC_TRY(gpu->alloc(spec->device,
                      wc_round_up(spec->size_bytes + sizeof memory->id, IPC_GRANULE_BYTES), remedy,
                      &base));
    memory->base = lease->base = base;
    WC_TRY(
        gpu->copy(spec->device, memory->base + spec->size_bytes, &memory->id, sizeof memory->id));
    memory->descriptor = spec->descriptor;
    spec->descriptor->owner = spec->segment->participant_id;
    spec->descriptor->has_handle =
        gpu->ipc_export(spec->device, base, spec->descriptor->handle) == WCAST_OK;
    return WCAST_OK;
}

/* Host memory is a whole number of the largest pages. */
static wc_memory memory_for(const wc_memory_spec *spec, bool writable) {
    return (wc_memory){.size_bytes = spec->device == WCAST_HOST
                                         ? wc_round_up(spec->size_bytes, WC_LARGEST_PAGE_BYTES)
                                         : spec->size_bytes,
                       .device = spec->device,
                       .writable = writable,
                       .was_pinned = spec->was_pinned};
}

static wcast_status create_file(wc_memory *memory, const wc_memory_spec *spec, const char *remedy) {
    WC_TRY(wc_file_create(&spec->path, memory->size_bytes, remedy, &memory->mapping));
    memory->base = memory->mapping.base;
    return WCAST_OK;
}

wcast_status wc_memory_create(wc_memory *memory, const wc_memory_spec *spec, const char *remedy) {
    *memory = memory_for(spec, true);
    wcast_status status = wc_random_id(&memory->id);
    if (status == WCAST_OK)
        status = (spec->device == WCAST_HOST ? create_file : export_device)(memory, spec, remedy);
    if (status == WCAST_OK)
        atomic_store(&spec->descriptor->id, memory->id);
    else
        wc_memory_close(memory);
    return status;
}

wcast_status wc_memory_create_in_file(wc_memory *memory, const wc_memory_spec *spec, int fd,
                                      const char *remedy) {
    wc_memory made = memory_for(spec, true);
    WC_TRY(wc_random_id(&made.id));
    WC_TRY(wc_file_allocate(fd, &spec->path, made.size_bytes, remedy, &made.mapping));
    made.base = made.mapping.base;
    *memory = made;
    return WCAST_OK;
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

/* Maps the lease's handle on a GPU. On some platforms the open succeeds and reads then give zeros,
 * so this reads back the id that the creator stored after the data. */
static wcast_status open_checked(const wc_memory *memory, wcast_device device, void **out) {
    void *base;
    uint64_t pattern = 0;
    WC_TRY(memory->gpu->ipc_open(device, memory->lease->handle, &base));
    wcast_status status =
        memory->gpu->copy(device, &pattern, (char *)base + memory->size_bytes, sizeof pattern);
    if (status == WCAST_OK && pattern != memory->id)
        status = wc_fail(WCAST_ERR_UNAVAILABLE,
                         "CUDA IPC opened the owner's memory but read other bytes");
    if (status == WCAST_OK) {
        *out = base;
        return WCAST_OK;
    }
    wc_failure failure = {0};
    wc_failure_keep(&failure, status);
    memory->gpu->ipc_close(device, base);
    return wc_failure_take(&failure);
}

static wcast_status open_lease(wc_memory *memory, const wc_export_descriptor *descriptor) {
    wc_lease *lease = memory->lease;
    if (!descriptor->has_handle)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "CUDA IPC could not export the owner's memory");
    memcpy(lease->handle, descriptor->handle, sizeof lease->handle);
    WC_TRY(open_checked(memory, lease->device, &lease->base));
    lease->state = OPENED;
    return WCAST_OK;
}

/* Fails unless the memory with that id is still exported. */
static wcast_status check_descriptor(const wc_memory_spec *spec, uint64_t id) {
    bool stands = id != 0 && atomic_load(&spec->descriptor->id) == id;
    if (spec->device != WCAST_HOST && !wc_owned_by(spec->segment, spec->descriptor->owner))
        return wc_fail(WCAST_ERR_PEER_LOST, "the owner of its device memory is gone");
    return stands ? WCAST_OK
                  : wc_fail(WCAST_ERR_NOT_FOUND, "%s has been given back", spec->path.text);
}

/* The export descriptor is copied before the check, since the next allocation may write over it
 * afterwards. */
static wcast_status import_device(wc_memory *memory, const wc_memory_spec *spec) {
    wc_export_descriptor descriptor = {.has_handle = spec->descriptor->has_handle};
    memcpy(descriptor.handle, spec->descriptor->handle, sizeof descriptor.handle);
    WC_TRY(wc_gpu_for(spec->device, &memory->gpu));
    WC_TRY(prepare_for_exit());
    WC_TRY(lease_create(memory, spec->segment));
    wc_lease *lease = memory->lease;
    lease->state = BORROWED;
    WC_TRY(wc_lock(&lease->locks, WC_BYTE_LEASE(memory->id), WC_SHARED));
    WC_TRY(check_descriptor(spec, memory->id));
    borrow_if_ours(lease);
    if (!lease->base)
        WC_TRY(open_lease(memory, &descriptor));
    else if (lease->device != memory->device)
        WC_TRY(memory->gpu->enable_peer(memory->device, lease->device));
    memory->base = lease->base;
    return WCAST_OK;
}

static wcast_status open_file(wc_memory *memory, const wc_memory_spec *spec) {
    WC_TRY(wc_file_map(&spec->path, memory->writable, &memory->mapping));
    if (memory->mapping.size_bytes < memory->size_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "%s is truncated", spec->path.text);
    memory->base = memory->mapping.base;
    return check_descriptor(spec, memory->id);
}

wcast_status wc_memory_open(wc_memory *memory, const wc_memory_spec *spec, bool writable) {
    *memory = memory_for(spec, writable || spec->device != WCAST_HOST);
    uint64_t id = memory->id = atomic_load(&spec->descriptor->id);
    wcast_status status = (spec->device == WCAST_HOST ? open_file : import_device)(memory, spec);
    if (status == WCAST_OK)
        return WCAST_OK;
    wc_memory_close(memory);
    WC_TRY(check_descriptor(spec, id)); /* if it was withdrawn, report that instead */
    return status;
}

wcast_status wc_memory_check(const wc_memory *memory) {
    const wc_lease *lease = memory->lease;
    if (!lease || lease->state != OPENED ||
        wc_lock_probe(&lease->locks, WC_BYTE_EXPORT(lease->id)) != WC_UNHELD)
        return WCAST_OK;
    return wc_memory_fail_lost();
}

void wc_memory_withdraw(wc_memory *memory) {
    if (memory->descriptor)
        atomic_store(&memory->descriptor->id, 0);
    memory->descriptor = NULL;
}

/* Keeps the thread's message as the cause of a fallback. */
static void note_fallback(wc_memory *memory, const char *what) {
    snprintf(memory->fallback, sizeof memory->fallback, "%s (%.100s)", what, wcast_last_error());
}

/* Some GPUs register only what the CPU may write. They check that only when registering, so the
 * mapping is made read-only again afterwards, and a stray write through a snapshot still faults. */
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
    WC_TRY(status);
    memory->pinned_by = device;
    if (memory->was_pinned)
        atomic_store(memory->was_pinned, 1);
    return WCAST_OK;
}

static char *reach_host(wc_memory *memory, wcast_device device) {
    void *address;
    if ((memory->pinned_by != WCAST_HOST || pin_host(memory, device) == WCAST_OK) &&
        memory->gpu->pinned_address(device, memory->base, &address) == WCAST_OK)
        return address;
    note_fallback(memory, "the memory cannot be pinned, so each pull waits for the GPU");
    return NULL;
}

/* A mapping opened through IPC belongs to one GPU's context alone, so another opens its own. */
static char *reach_peer(const wc_memory *memory, wcast_device device) {
    const wc_lease *lease = memory->lease;
    void *base = NULL;
    if (lease->state == OPENED)
        open_checked(memory, device, &base);
    else if (device == lease->device || memory->gpu->enable_peer(device, lease->device) == WCAST_OK)
        base = memory->base;
    return base;
}

static char *reach(wc_memory *memory, wcast_device device, bool again) {
    if (device == memory->device)
        return memory->base;
    if (device == WCAST_HOST)
        return NULL;
    wc_access *access = memory->accesses;
    while (access && access->device != device)
        access = access->next;
    if (access && (access->base || !again))
        return access->base;
    if (!access) {
        if (!(access = malloc(sizeof *access))) {
            wc_set_message("out of memory");
            return NULL;
        }
        *access = (wc_access){.device = device, .next = memory->accesses};
        memory->accesses = access;
    }
    access->base =
        memory->device == WCAST_HOST ? reach_host(memory, device) : reach_peer(memory, device);
    return access->base;
}

char *wc_memory_reach(wc_memory *memory, wcast_device device) {
    return reach(memory, device, false);
}

char *wc_memory_reach_again(wc_memory *memory, wcast_device device) {
    return reach(memory, device, true);
}

static void end_accesses(wc_memory *memory) {
    for (wc_access *access; (access = memory->accesses); free(access)) {
        memory->accesses = access->next;
        if (access->base && memory->lease && memory->lease->state == OPENED)
            memory->gpu->ipc_close(access->device, access->base);
    }
}

static void end_lease(wc_lease *lease) {
    if (lease->state == OPENED) {
        lease->gpu->ipc_close(lease->device, lease->base);
        lease_free(lease);
        return;
    }
    if (lease->state == BORROWED) {
        lease_free(lease);
    } else {
        wc_process_lock();
        lease->state = RETIRED;
        wc_process_unlock();
    }
    if (free_unleased(NULL))
        wc_cleanup_wake();
}

void wc_memory_destroy(wc_memory *memory) {
    if (memory->pinned_by != WCAST_HOST)
        memory->gpu->unpin(memory->pinned_by, memory->base);
    memory->pinned_by = WCAST_HOST;
    if (memory->mapping.base) /* where it fails, the pages go with the last mapping */
        madvise(memory->mapping.base, memory->mapping.size_bytes, MADV_REMOVE);
    wc_memory_close(memory);
}

void wc_memory_close(wc_memory *memory) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    if (memory->pinned_by != WCAST_HOST)
        memory->gpu->unpin(memory->pinned_by, memory->base);
    wc_memory_withdraw(memory);
    end_accesses(memory);
    if (memory->lease)
        end_lease(memory->lease);
    wc_file_unmap(&memory->mapping);
    *memory = (wc_memory){0};
    wc_failure_take(&earlier);
}
