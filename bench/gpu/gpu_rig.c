/* Keeps a rig's twin on the GPU, and prints rows. */
#include "gpu_rig.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void must_cuda_named(cudaError_t error, const char *call) {
    if (error != cudaSuccess) {
        fprintf(stderr, "%s: %s\n", call, cudaGetErrorName(error));
        exit(1);
    }
}

bool is_simulated(void) {
    wcast_gpu_info info;
    must(wcast_gpu_describe(WCAST_CUDA(0), &info));
    return strcmp(info.name, "Simulated GPU") == 0;
}

void *find_driver_call(const char *name) {
    void *found = NULL;
#if CUDART_VERSION >= 13000
    must_cuda(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableDefault, NULL));
#else
    must_cuda(cudaGetDriverEntryPoint(name, &found, cudaEnableDefault, NULL));
#endif
    return found;
}

/* Allocates *block, and describes the learner's tensors as lying in it. */
static wcast_tensor *place_on_gpu(const rig *host, char **block) {
    wcast_tensor *tensors = host->model.count ? calloc(host->model.count, sizeof *tensors) : NULL;
    must_system(tensors, "calloc");
    must_cuda(cudaMalloc((void **)block, host->block_bytes));
    for (size_t i = 0; i < host->model.count; i++) {
        tensors[i] = host->learner[i];
        tensors[i].data = *block + ((char *)tensors[i].data - host->learner_block);
        tensors[i].device = WCAST_CUDA(0);
    }
    return tensors;
}

gpu_rig gpu_rig_create(model m) {
    gpu_rig r = {.host = rig_create(m)};
    r.gpu = r.host;
    r.gpu.learner = place_on_gpu(&r.host, &r.gpu.learner_block);
    r.gpu.actor = place_on_gpu(&r.host, &r.gpu.actor_block);
    must_cuda(cudaMemsetAsync(r.gpu.actor_block, 0, r.gpu.block_bytes, NULL));
    gpu_rig_renew(&r);
    return r;
}

void gpu_rig_free(gpu_rig *r) {
    must_cuda(cudaStreamSynchronize(NULL));
    must_cuda(cudaFree(r->gpu.learner_block));
    must_cuda(cudaFree(r->gpu.actor_block));
    free(r->gpu.learner);
    free(r->gpu.actor);
    rig_free(&r->host);
}

void gpu_rig_renew(gpu_rig *r) {
    rig_renew(&r->host);
    must_cuda(cudaMemcpy(r->gpu.learner_block, r->host.learner_block, r->gpu.block_bytes,
                         cudaMemcpyHostToDevice));
}

size_t gpu_rig_count_wrong(gpu_rig *r) {
    must_cuda(cudaMemcpy(r->host.actor_block, r->gpu.actor_block, r->gpu.block_bytes,
                         cudaMemcpyDeviceToHost));
    return rig_count_wrong(&r->host);
}

/* Flushed, so that a later hang or crash loses nothing. */
void put_row(const char *table, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    printf("{\"table\":\"%s\",", table);
    vprintf(format, arguments);
    puts("}");
    fflush(stdout);
    va_end(arguments);
}

void put_answer(const char *asked, const char *answer) {
    put_row("answers", "\"asked\":\"%s\",\"answer\":\"%s\"", asked, answer);
}

bool put_outcome(const char *asked, cudaError_t error) {
    char answer[128];
    snprintf(answer, sizeof answer, "%s (%d)", cudaGetErrorName(error), error);
    put_answer(asked, answer);
    cudaGetLastError();
    return error == cudaSuccess;
}

void put_contents(const char *asked, const void *memory, int byte, size_t size_bytes) {
    unsigned char *bytes = malloc(size_bytes);
    must_system(bytes, "malloc");
    void *staged = NULL;
    cudaError_t error = cudaMalloc(&staged, size_bytes);
    if (error == cudaSuccess)
        error = cudaMemcpy(staged, memory, size_bytes, cudaMemcpyDefault);
    if (error == cudaSuccess)
        error = cudaMemcpy(bytes, staged, size_bytes, cudaMemcpyDeviceToHost);
    if (error == cudaSuccess) {
        size_t wrong = 0;
        for (size_t i = 0; i < size_bytes; i++)
            wrong += bytes[i] != byte;
        put_row("answers", "\"asked\":\"%s\",\"answer\":\"%zu of %zu bytes differ\"", asked, wrong,
                size_bytes);
    } else {
        put_outcome(asked, error);
    }
    cudaFree(staged); /* fails only after an error that has been reported */
    free(bytes);
}
