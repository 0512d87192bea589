/* What the benchmark and the probes share: a model on the first GPU, and rows for check.py.
 * All work goes to the legacy default stream, as PyTorch's does. */
#ifndef BENCH_GPU_RIG_H
#define BENCH_GPU_RIG_H

#include "rig.h"

#include <cuda_runtime_api.h>

/* Ends the program with the error's name unless the call succeeded. */
#define must_cuda(call) must_cuda_named(call, #call)
void must_cuda_named(cudaError_t error, const char *call);

/* The simulator gets small sizes and few rounds. */
bool is_simulated(void);

/* A function of the driver's, as CUDA 12.0 declares it, or NULL if this driver has none. */
void *find_driver_call(const char *name);

/* The same tensors at the same offsets, in the GPU's memory and in the host's. */
typedef struct gpu_rig {
    rig gpu, host;
} gpu_rig;

/* Takes over the model. */
gpu_rig gpu_rig_create(model m);
void gpu_rig_free(gpu_rig *r);

/* Gives the learner's tensors new values. */
void gpu_rig_renew(gpu_rig *r);

/* The actor's elements that differ from those values, once the stream has finished. */
size_t gpu_rig_count_wrong(gpu_rig *r);

/* Prints a row of the report's `table` as one line of JSON. The format gives its other members. */
void put_row(const char *table, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Rows of a probe's findings. An error is a finding too, so put_outcome clears it and goes on;
 * it returns whether there was none. */
void put_answer(const char *asked, const char *answer);
bool put_outcome(const char *asked, cudaError_t error);

/* Reads memory through the GPU, and reports the error or whether every byte is `byte`. */
void put_contents(const char *asked, const void *memory, int byte, size_t size_bytes);

#endif
