/* The address space: every block of memory that CUDA knows in this process. */
#ifndef GPUSIM_BLOCK_H
#define GPUSIM_BLOCK_H

#include "sim.h"

typedef enum block_kind {
    BLOCK_DEVICE,     /* from cudaMalloc */
    BLOCK_IMPORTED,   /* from cudaIpcOpenMemHandle */
    BLOCK_PINNED,     /* from cudaHostAlloc: one address for the host and the GPUs */
    BLOCK_REGISTERED, /* by cudaHostRegister, at the host's address */
    BLOCK_ALIAS,      /* the same bytes at the GPUs' address */
} block_kind;

typedef struct block {
    uint64_t address, size_bytes;
    char *bytes; /* where the simulator keeps them */
    block_kind kind;
    int device;
    bool read_only;
    bool private_to_device; /* registered without cudaHostRegisterPortable */
    uint64_t alias;         /* of a registered block, if it is mapped */
    uint64_t inode;         /* of the file behind an exported or imported block, else 0 */
    int fd, opens;
} block;

enum { POISON = 0xfb };

/* A pointer to a block lasts until the next of these two. */
block *add_block(block fresh);
void remove_block(block *old);

/* For walking all blocks: NULL past the last. */
block *block_number(size_t index);

/* The first block that overlaps the range, or NULL. */
block *find_block(uint64_t address, uint64_t size_bytes);

/* The block that starts at `pointer`. It is a violation by `call` if that is not of this kind. */
block *block_starting_at(const void *pointer, block_kind kind, const char *call);

/* The block that holds the whole range; anything else is a violation by `who`. */
block *block_holding(uint64_t address, uint64_t size_bytes, bool write, const char *who);

/* The same, for code that runs on `device`. */
block *block_reached(int device, uint64_t address, uint64_t size_bytes, bool write,
                     const char *who);

/* Addresses that fault on the host, depend on the process, and are never used twice. */
uint64_t new_device_address(uint64_t size_bytes);
bool is_device_address(uint64_t address);
bool is_on_gpu(const block *memory);

/* ipc.c */

void end_export(block *exported);

/* If the block's exporter has died, counts the access and raises what ORPHAN_FAULTS asks for. */
void check_exporter(const block *memory);

#endif
