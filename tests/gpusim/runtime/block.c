/* Keeps the blocks sorted by address, and checks accesses against them. */
#include "block.h"

#include <inttypes.h>
#include <unistd.h>

/* Above what x86-64 and aarch64 map. */
#define DEVICE_ADDRESSES (UINT64_C(1) << 54)

static LIST(block) blocks;

/* The index of the first block that ends after `address`. */
static size_t position_of(uint64_t address) {
    size_t low = 0, high = blocks.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (blocks.items[middle].address + blocks.items[middle].size_bytes <= address)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

block *add_block(block fresh) {
    size_t index = position_of(fresh.address);
    block *last = APPEND(blocks), *place = &blocks.items[index];
    memmove(place + 1, place, (last - place) * sizeof *place);
    *place = fresh;
    return place;
}

void remove_block(block *old) {
    block *last = &blocks.items[--blocks.count];
    memmove(old, old + 1, (last - old) * sizeof *old);
}

block *block_number(size_t index) {
    return index < blocks.count ? &blocks.items[index] : NULL;
}

block *find_block(uint64_t address, uint64_t size_bytes) {
    block *next = block_number(position_of(address));
    return next && (next->address <= address || next->address - address < size_bytes) ? next : NULL;
}

block *block_starting_at(const void *pointer, block_kind kind, const char *call) {
    block *found = find_block((uintptr_t)pointer, 1);
    if (!found || found->address != (uintptr_t)pointer || found->kind != kind)
        gpusim_violation("%s: %p is not the start of a live block of the right kind", call,
                         pointer);
    return found;
}

block *block_holding(uint64_t address, uint64_t size_bytes, bool write, const char *who) {
    block *found = find_block(address, size_bytes);
    const char *fault = NULL;
    if (!found && is_device_address(address))
        fault = "out of bounds, released, or from another process";
    else if (!found)
        fault = "host memory that is not pinned, or no longer";
    else if (address < found->address || size_bytes > found->address + found->size_bytes - address)
        fault = is_device_address(address) ? "out of bounds" : "spans pinned and other memory";
    else if (write && found->read_only)
        fault = "registered read-only";
    if (fault)
        gpusim_violation("%s %s %" PRIu64 " bytes at %#" PRIx64 ": %s", who,
                         write ? "writes" : "reads", size_bytes, address, fault);
    return found;
}

block *block_reached(int device, uint64_t address, uint64_t size_bytes, bool write,
                     const char *who) {
    block *found = block_holding(address, size_bytes, write, who);
    if (found->kind == BLOCK_REGISTERED)
        gpusim_violation("%s uses the host's address of registered memory, not the device pointer",
                         who);
    if (found->private_to_device && found->device != device)
        gpusim_violation("%s on device %d uses host memory whose registration is not portable", who,
                         device);
    if (found->kind == BLOCK_IMPORTED && found->device != device)
        gpusim_violation("%s on device %d uses a mapping opened on device %d", who, device,
                         found->device);
    if (found->kind == BLOCK_DEVICE && found->device != device &&
        !has_peer_enabled(device, found->device))
        gpusim_violation("%s on device %d uses memory of device %d without peer access", who,
                         device, found->device);
    check_exporter(found);
    return found;
}

void *gpusim_translate(int device, const void *pointer, size_t size_bytes, bool write) {
    LOCKED;
    if (size_bytes == 0)
        return NULL;
    block *found = block_reached(device, (uintptr_t)pointer, size_bytes, write, "a library");
    return found->bytes + ((uintptr_t)pointer - found->address);
}

/* Aligned to the 256 bytes that cudaMalloc promises and no better, with a gap on either side. */
uint64_t new_device_address(uint64_t size_bytes) {
    static uint64_t taken;
    const uint64_t gap = 1 << 20;
    uint64_t address = DEVICE_ADDRESSES + ((uint64_t)getpid() << 32) + taken + 256;
    taken += (size_bytes / gap + 2) * gap;
    return address;
}

bool is_device_address(uint64_t address) {
    return address >= DEVICE_ADDRESSES;
}

bool is_on_gpu(const block *memory) {
    return memory && (memory->kind == BLOCK_DEVICE || memory->kind == BLOCK_IMPORTED);
}
