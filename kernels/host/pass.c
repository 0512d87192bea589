/* Cuts a pass into chunks for the worker threads. */
#include "kernels/host/pass.h"

#include "base/workers.h"
#include "kernels/host/float_mode.h"
#include "kernels/host/table.h"

enum {
    BYTES_PER_THREAD = 2 << 20, /* for less, waking a worker costs what it saves */
    CHUNKS_PER_THREAD = 16,     /* so that a late or slow thread holds up little */
    MAX_CHUNK_BYTES = 4 << 20,
    BACKWARD_CHUNK_BYTES = 64 << 10,
    OP_OVERHEAD_BYTES = 128, /* as many can be copied in the time it takes to begin an op */
};

typedef struct job {
    const wc_pass *pass;
    uint64_t chunk_bytes;
} job;

static void run_here(const wc_pass *pass, const wc_copy *part) {
    uint64_t mode = wc_float_mode_enter();
    pass->kernel(part, pass->arguments, pass->stream);
    wc_float_mode_leave(mode);
}

static void run_chunk(void *context, uint32_t index) {
    const job *shared = context;
    wc_copy chunk = *shared->pass->table;
    chunk.begin += index * shared->chunk_bytes;
    if (chunk.end - chunk.begin > shared->chunk_bytes)
        chunk.end = chunk.begin + shared->chunk_bytes;
    run_here(shared->pass, &chunk);
}

void wc_host_pass(const wc_pass *pass, unsigned threads) {
    if (threads < 2) {
        run_here(pass, pass->table);
        return;
    }
    uint64_t work = pass->table->end - pass->table->begin;
    uint64_t chunk = (work / threads / CHUNKS_PER_THREAD / WC_WORK_GRAIN + 1) * WC_WORK_GRAIN;
    job shared = {pass, chunk < MAX_CHUNK_BYTES ? chunk : MAX_CHUNK_BYTES};
    uint64_t chunks = (work + shared.chunk_bytes - 1) / shared.chunk_bytes;
    wc_parallel_for((uint32_t)chunks, threads, run_chunk, &shared);
}

void wc_host_pass_backwards(const wc_pass *pass) {
    job whole = {pass, BACKWARD_CHUNK_BYTES};
    uint64_t work = pass->table->end - pass->table->begin;
    for (uint64_t i = (work + whole.chunk_bytes - 1) / whole.chunk_bytes; i-- > 0;)
        run_chunk(&whole, (uint32_t)i);
}

/* The work without its padding, which is most of it when the tensors are tiny. */
uint64_t wc_host_pass_bytes(const wc_copy *copy) {
    const wc_op *first = wc_find_op(copy->ops, copy->op_count, copy->begin);
    const wc_op *last = wc_find_op(copy->ops, copy->op_count, copy->end - 1);
    uint64_t padding = (uint64_t)(last - first) * (WC_WORK_GRAIN - OP_OVERHEAD_BYTES);
    return copy->end - copy->begin - padding;
}

unsigned wc_host_threads_for(uint64_t bytes) {
    uint64_t worth = bytes / BYTES_PER_THREAD;
    if (worth < 2)
        return 1;
    unsigned threads = wcast_threads();
    return worth < threads ? (unsigned)worth : threads;
}
