/* The PTX interpreter, as the runtime sees it. Whatever it does not know is a violation. */
#ifndef GPUSIM_PTX_H
#define GPUSIM_PTX_H

#include "base.h"

typedef struct ptx_kernel ptx_kernel;

/* A block of global memory, and where the host keeps it. */
typedef struct ptx_window {
    uint64_t address, size_bytes;
    char *bytes;
} ptx_window;

typedef struct ptx_grid {
    uint32_t blocks[3], threads[3];
    char *parameters;
    /* The window that holds an access. It does not return if there is none. */
    ptx_window (*reach)(void *context, uint64_t address, uint64_t size_bytes, bool write);
    void *context;
    gpusim_counters *counters;
} ptx_grid;

/* Decodes one entry of a module. */
ptx_kernel *ptx_decode(const char *module, const char *name);

/* Of a block. It reads only the entry's header, which is far quicker than decoding. */
uint64_t ptx_max_threads(const char *module, const char *name);

size_t ptx_parameter_bytes(const ptx_kernel *kernel);
void ptx_pack_parameters(const ptx_kernel *kernel, void **arguments, char *parameters);

/* Runs one thread block. The registers belong to the kernel, so calls must not overlap. */
void ptx_run_block(ptx_kernel *kernel, const ptx_grid *grid, uint64_t number);

#endif
