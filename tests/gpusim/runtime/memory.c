/* Allocates device memory, and allocates or registers pinned memory. A release counts as a
 * synchronisation, because it may be one, yet takes effect at once, because it need not be. Only
 * cudaFree then also waits for its GPU's work, as it does on most drivers. */
#include "block.h"
#include "queue.h"

#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

static uint64_t used_bytes[GPUSIM_MAX_GPUS];

static uint64_t free_bytes(void) {
    uint64_t total = (uint64_t)settings.memory_mib << 20, used = used_bytes[current_device];
    return total > used ? total - used : 0;
}

static char *poisoned(size_t size_bytes) {
    void *bytes = NULL;
    if (settings.out_of_memory || posix_memalign(&bytes, 256, size_bytes) != 0)
        return NULL;
    return memset(bytes, POISON, size_bytes);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    CALL(ORDINARY);
    *free = free_bytes();
    *total = (size_t)settings.memory_mib << 20;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **devPtr, size_t size) {
    CALL(ORDINARY | UNSAFE | ALLOCATES);
    *devPtr = NULL;
    if (size == 0)
        return cudaSuccess;
    char *bytes = size <= free_bytes() ? poisoned(size) : NULL;
    REQUIRE(bytes, cudaErrorMemoryAllocation);
    *devPtr = as_pointer(new_device_address(size));
    add_block((block){.address = (uintptr_t)*devPtr,
                      .size_bytes = size,
                      .bytes = bytes,
                      .kind = BLOCK_DEVICE,
                      .device = current_device});
    used_bytes[current_device] += size;
    counters.device_allocations++;
    counters.live_device_allocations++;
    return cudaSuccess;
}

cudaError_t cudaFree(void *devPtr) {
    CALL(RELEASES | UNSAFE);
    if (!devPtr)
        return call_status();
    block *old = block_starting_at(devPtr, BLOCK_DEVICE, __func__);
    if (old->inode)
        end_export(old);
    else
        free(old->bytes);
    int device = old->device;
    used_bytes[device] -= old->size_bytes;
    remove_block(old);
    counters.live_device_allocations--;
    wait_to_release(device);
    return call_status();
}

cudaError_t cudaHostAlloc(void **pHost, size_t size, unsigned flags) {
    CALL(ORDINARY | UNSAFE | ALLOCATES);
    REQUIRE(!(flags & ~(cudaHostAllocPortable | cudaHostAllocMapped)), cudaErrorInvalidValue);
    *pHost = NULL;
    if (size == 0)
        return cudaSuccess;
    *pHost = poisoned(size);
    REQUIRE(*pHost, cudaErrorMemoryAllocation);
    add_block((block){.address = (uintptr_t)*pHost,
                      .size_bytes = size,
                      .bytes = *pHost,
                      .kind = BLOCK_PINNED,
                      .device = current_device});
    counters.pinned_allocations++;
    counters.pinned_bytes += size;
    counters.live_pinned_allocations++;
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **ptr, size_t size) {
    return cudaHostAlloc(ptr, size, cudaHostAllocDefault);
}

cudaError_t cudaFreeHost(void *ptr) {
    CALL(RELEASES | UNSAFE);
    if (!ptr)
        return call_status();
    remove_block(block_starting_at(ptr, BLOCK_PINNED, __func__));
    free(ptr);
    counters.live_pinned_allocations--;
    count_sync();
    return call_status();
}

/* Whether the host may read, and if asked also write, every byte of the range. */
static bool is_mapped(uint64_t address, uint64_t size_bytes, bool write) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps)
        return false;
    uint64_t end = address + size_bytes;
    char *line = NULL, *rest = NULL;
    for (size_t capacity = 0; address < end && getline(&line, &capacity, maps) > 0;) {
        uint64_t from = strtoull(line, &rest, 16), to = strtoull(rest + 1, &rest, 16);
        if (from <= address && address < to && rest[1] == 'r' && (!write || rest[2] == 'w'))
            address = to;
    }
    free(line);
    fclose(maps);
    return address >= end;
}

cudaError_t cudaHostRegister(void *ptr, size_t size, unsigned flags) {
    CALL(ORDINARY | UNSAFE | ALLOCATES);
    const unsigned known =
        cudaHostRegisterPortable | cudaHostRegisterMapped | cudaHostRegisterReadOnly;
    block fresh = {.address = (uintptr_t)ptr,
                   .size_bytes = size,
                   .bytes = ptr,
                   .kind = BLOCK_REGISTERED,
                   .device = current_device,
                   .read_only = flags & cudaHostRegisterReadOnly,
                   .private_to_device = flags && !(flags & cudaHostRegisterPortable)};
    REQUIRE(ptr && size && !(flags & ~known), cudaErrorInvalidValue);
    if ((fresh.address | size) % getpagesize() != 0)
        gpusim_violation("cudaHostRegister: %zu bytes at %p are not whole pages", size, ptr);
    REQUIRE(!find_block(fresh.address, size), cudaErrorHostMemoryAlreadyRegistered);
    REQUIRE(!fresh.read_only || !settings.no_read_only, cudaErrorNotSupported);
    REQUIRE(!settings.register_fails && is_mapped(fresh.address, size, !fresh.read_only),
            cudaErrorInvalidValue);
    if (flags & cudaHostRegisterMapped) {
        block alias = fresh;
        alias.kind = BLOCK_ALIAS;
        alias.address = fresh.alias = new_device_address(size);
        add_block(alias);
    }
    add_block(fresh);
    counters.registrations++;
    counters.live_registrations++;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *ptr) {
    CALL(RELEASES | UNSAFE);
    REQUIRE(find_block((uintptr_t)ptr, 1), cudaErrorHostMemoryNotRegistered);
    block *old = block_starting_at(ptr, BLOCK_REGISTERED, __func__);
    uint64_t alias = old->alias;
    if (msync(ptr, old->size_bytes, MS_ASYNC) != 0)
        gpusim_violation("cudaHostUnregister: %p was unmapped while it was registered", ptr);
    remove_block(old);
    if (alias)
        remove_block(find_block(alias, 1));
    counters.live_registrations--;
    wait_to_release(current_device);
    return call_status();
}

/* Where a GPU finds the byte at `address`, or NULL. */
static void *device_pointer(const block *holder, uint64_t address) {
    if (holder->kind != BLOCK_REGISTERED)
        return as_pointer(address);
    return holder->alias ? as_pointer(holder->alias + (address - holder->address)) : NULL;
}

cudaError_t cudaHostGetDevicePointer(void **pDevice, void *pHost, unsigned flags) {
    CALL(ORDINARY);
    uint64_t address = (uintptr_t)pHost;
    block *holder = find_block(address, 1);
    REQUIRE(holder && !is_device_address(address) && flags == 0, cudaErrorInvalidValue);
    *pDevice = device_pointer(holder, address);
    REQUIRE(*pDevice, cudaErrorInvalidValue);
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *ptr) {
    CALL(FALLIBLE);
    uint64_t address = (uintptr_t)ptr;
    block *holder = find_block(address, 1);
    *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered,
                                                 .device = cudaInvalidDeviceId};
    if (!holder)
        return cudaSuccess;
    attributes->type = is_on_gpu(holder) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
    attributes->device = holder->device;
    attributes->devicePointer = device_pointer(holder, address);
    attributes->hostPointer =
        is_on_gpu(holder) ? NULL : holder->bytes + (address - holder->address);
    return cudaSuccess;
}
