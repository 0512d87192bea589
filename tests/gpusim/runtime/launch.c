/* Takes the kernels that nvcc's start-up code registers, and queues their launches. */
#include "block.h"
#include "ptx/ptx.h"
#include "queue.h"

typedef struct function {
    const void *stub; /* the host function that stands for the kernel */
    const char *name, *fat_binary;
    uint64_t max_threads; /* 0 until it is first loaded */
    ptx_kernel *kernel;   /* NULL until it is first launched */
    bool loaded[GPUSIM_MAX_GPUS];
} function;

typedef struct launch {
    ptx_grid grid;
    ptx_kernel *kernel;
    const char *name;
    int device;
    uint64_t blocks, blocks_done, first_block;
    bool backwards;
    char parameters[];
} launch;

static LIST(function) functions;
static _Thread_local struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} configuration; /* of <<< >>> */

static uint32_t word_at(const char *bytes) {
    uint32_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* A copy of the first PTX in a fat binary, which is a header and then entries with their own. */
static char *extract_ptx(const function *entry) {
    enum { HEADER_BYTES = 16, SIZE_AT = 8, ENTRY_HEADER_SIZE_AT = 4, KIND_PTX = 1 };
    const char *part = entry->fat_binary + HEADER_BYTES;
    for (const char *end = part + word_at(entry->fat_binary + SIZE_AT); part < end;) {
        const char *payload = part + word_at(part + ENTRY_HEADER_SIZE_AT);
        size_t size_bytes = word_at(part + SIZE_AT);
        if ((word_at(part) & 0xffff) == KIND_PTX)
            return present(strndup(payload, size_bytes));
        part = payload + size_bytes;
    }
    gpusim_violation("%s has no PTX: compile it for a virtual architecture", entry->name);
}

static function *find_function(const void *stub) {
    for (size_t i = 0; i < functions.count; i++)
        if (functions.items[i].stub == stub)
            return &functions.items[i];
    return NULL;
}

static void decode(function *entry) {
    char *text = extract_ptx(entry);
    entry->kernel = ptx_decode(text, entry->name);
    free(text);
}

static void load(function *entry) {
    if (!entry->max_threads) {
        char *text = extract_ptx(entry);
        entry->max_threads = ptx_max_threads(text, entry->name);
        free(text);
    }
    counters.kernel_loads += !entry->loaded[current_device];
    entry->loaded[current_device] = true;
}

static ptx_window reach(void *context, uint64_t address, uint64_t size_bytes, bool write) {
    const launch *running = context;
    block *found = block_reached(running->device, address, size_bytes, write, running->name);
    return (ptx_window){found->address, found->size_bytes, found->bytes};
}

/* One thread block a step, so that other streams and threads see a kernel half done. */
static progress step_launch(void *state, bool cancelled) {
    launch *running = state;
    if (cancelled || (running->blocks_done == 0 && !survives_start()))
        return FINISHED;
    uint64_t number = (running->first_block + running->blocks_done) % running->blocks;
    ptx_run_block(running->kernel, &running->grid,
                  running->backwards ? running->blocks - 1 - number : number);
    return ++running->blocks_done == running->blocks ? FINISHED : ADVANCED;
}

static uint64_t volume(dim3 extent) {
    return (uint64_t)extent.x * extent.y * extent.z;
}

cudaError_t cudaLaunchKernel(const void *func, dim3 gridDim, dim3 blockDim, void **args,
                             size_t sharedMem, cudaStream_t stream) {
    CALL(ORDINARY);
    wait_for_releases(current_device);
    function *entry = find_function(func);
    queue *target = stream_of(stream);
    REQUIRE(entry, cudaErrorInvalidDeviceFunction);
    REQUIRE(target->device == current_device, cudaErrorInvalidResourceHandle);
    TRY(check_submission(target));
    counters.cold_loads += !entry->loaded[current_device];
    load(entry);
    if (!entry->kernel)
        decode(entry);
    REQUIRE(volume(gridDim) && gridDim.x <= INT32_MAX && gridDim.y <= UINT16_MAX &&
                gridDim.z <= UINT16_MAX && volume(blockDim) &&
                volume(blockDim) <= entry->max_threads && sharedMem == 0,
            cudaErrorInvalidConfiguration);
    launch *fresh = zeroed(sizeof *fresh + ptx_parameter_bytes(entry->kernel));
    *fresh = (launch){
        .grid = {.blocks = {gridDim.x, gridDim.y, gridDim.z},
                 .threads = {blockDim.x, blockDim.y, blockDim.z},
                 .parameters = fresh->parameters,
                 .reach = reach,
                 .context = fresh,
                 .counters = &counters},
        .kernel = entry->kernel,
        .name = entry->name,
        .device = current_device,
        .blocks = volume(gridDim),
    };
    fresh->first_block = random_below(fresh->blocks);
    fresh->backwards = random_below(2);
    ptx_pack_parameters(entry->kernel, args, fresh->parameters);
    submit(target, step_launch, fresh);
    counters.launches++;
    return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attr, const void *func) {
    CALL(ORDINARY);
    function *entry = find_function(func);
    REQUIRE(entry, cudaErrorInvalidDeviceFunction);
    load(entry);
    *attr = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = (int)entry->max_threads, .ptxVersion = 90, .binaryVersion = 90};
    return cudaSuccess;
}

/* The rest is what nvcc's generated code calls, under names that no C header declares. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

typedef struct fat_wrapper {
    int magic, version;
    const char *fat_binary;
} fat_wrapper;

GPUSIM_API void *__cudaRegisterFatBinary(fat_wrapper *wrapper) {
    return wrapper;
}

GPUSIM_API void __cudaRegisterFatBinaryEnd(fat_wrapper *wrapper) {
    (void)wrapper;
}

GPUSIM_API void __cudaUnregisterFatBinary(fat_wrapper *wrapper) {
    (void)wrapper;
}

GPUSIM_API char __cudaInitModule(fat_wrapper *wrapper) {
    return wrapper != NULL;
}

/* Further arguments follow, all unused. */
GPUSIM_API void __cudaRegisterFunction(fat_wrapper *wrapper, const void *stub, const char *name) {
    bool taken = lock_unconfigured();
    *APPEND(functions) = (function){.stub = stub, .name = name, .fat_binary = wrapper->fat_binary};
    unlock_scope(&taken);
}

GPUSIM_API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 threads, size_t shared_bytes,
                                                cudaStream_t stream) {
    configuration.grid = grid;
    configuration.block = threads;
    configuration.shared_bytes = shared_bytes;
    configuration.stream = stream;
    return 0;
}

GPUSIM_API cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *threads, size_t *shared_bytes,
                                                  cudaStream_t *stream) {
    *grid = configuration.grid;
    *threads = configuration.block;
    *shared_bytes = configuration.shared_bytes;
    *stream = configuration.stream;
    return cudaSuccess;
}

GPUSIM_API cudaError_t __cudaGetKernel(const void **kernel, const void *stub) {
    *kernel = stub;
    return cudaSuccess;
}

GPUSIM_API cudaError_t __cudaLaunchKernel(const void *kernel, dim3 grid, dim3 threads,
                                          void **arguments, size_t shared_bytes,
                                          cudaStream_t stream) {
    return cudaLaunchKernel(kernel, grid, threads, arguments, shared_bytes, stream);
}
