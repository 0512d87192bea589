/* Decides how to execute a copy on the host, and shares it among threads. */
#include "kernels/host/copy.h"

#include "base/workers.h"
#include "kernels/host/float_mode.h"
#include "kernels/host/table.h"

enum {
    BYTES_PER_THREAD = 2 << 20, /* for less, waking a worker costs what it saves */
    CHUNKS_PER_THREAD = 16,     /* so that a late or slow thread holds up little */
    MAX_CHUNK_BYTES = 4 << 20,
    RUN_OVERHEAD_BYTES = 128, /* as many can be copied in the time it takes to begin a run */
};

typedef struct job {
    const wc_copy *copy;
    const wc_isa *isa;
    uint64_t chunk_bytes;
    bool stream;
} job;

static void copy_here(const wc_copy *copy, const wc_isa *isa, bool stream) {
    uint64_t mode = wc_float_mode_enter();
    isa->copy(copy, stream);
    wc_float_mode_leave(mode);
}

static void copy_chunk(void *context, uint32_t index) {
    const job *shared = context;
    wc_copy chunk = *shared->copy;
    chunk.begin += index * shared->chunk_bytes;
    if (chunk.end - chunk.begin > shared->chunk_bytes)
        chunk.end = chunk.begin + shared->chunk_bytes;
    copy_here(&chunk, shared->isa, shared->stream);
}

void wc_host_copy_with(const wc_copy *copy, const wc_isa *isa, bool stream, unsigned threads) {
    if (threads < 2) {
        copy_here(copy, isa, stream);
        return;
    }
    uint64_t work = copy->end - copy->begin;
    uint64_t chunk = (work / threads / CHUNKS_PER_THREAD / WC_WORK_GRAIN + 1) * WC_WORK_GRAIN;
    job shared = {copy, isa, chunk < MAX_CHUNK_BYTES ? chunk : MAX_CHUNK_BYTES, stream};
    uint64_t chunks = (work + shared.chunk_bytes - 1) / shared.chunk_bytes;
    wc_parallel_for((uint32_t)chunks, threads, copy_chunk, &shared);
}

/* The work without its padding, which is most of it when the tensors are tiny. */
static uint64_t estimate_bytes(const wc_copy *copy) {
    const wc_run *first = wc_find_run(copy->runs, copy->run_count, copy->begin);
    const wc_run *last = wc_find_run(copy->runs, copy->run_count, copy->end - 1);
    uint64_t padding = (uint64_t)(last - first) * (WC_WORK_GRAIN - RUN_OVERHEAD_BYTES);
    return copy->end - copy->begin - padding;
}

void wc_host_copy(const wc_copy *copy) {
    if (copy->run_count == 0 || copy->begin >= copy->end)
        return;
    uint64_t bytes = estimate_bytes(copy), worth = bytes / BYTES_PER_THREAD;
    unsigned threads = worth < 2 ? 1 : wcast_threads();
    wc_host_copy_with(copy, wc_host_isa(), wc_host_should_stream(2 * bytes),
                      worth < threads ? (unsigned)worth : threads);
}
