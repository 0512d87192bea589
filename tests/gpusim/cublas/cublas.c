/* A strict stand-in for the part of cuBLAS that weightcast and its benchmark use. It is compiled
 * against the real header, and checks handles, devices, streams and pointer modes. */
#include "gpusim.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <math.h>
#include <stdlib.h>

enum { LIVE = 0x626c6173 };

/* Kept after it is destroyed, so that a late use shows. */
struct cublasContext {
    unsigned magic;
    int device;
    cudaStream_t stream;
    cublasPointerMode_t mode;
    void *workspace; /* so that a handle never destroyed counts as a leak */
};

enum { MAX_HANDLES = 4096 };
static struct cublasContext handles[MAX_HANDLES];
static _Atomic size_t handle_count;

static void check_handle(cublasHandle_t handle, const char *call) {
    if (handle < handles || handle >= handles + MAX_HANDLES || handle->magic != LIVE)
        gpusim_violation("%s: the handle was destroyed or never made", call);
    if (handle->device != gpusim_current_device())
        gpusim_violation("%s: the handle is device %d's, and device %d is current", call,
                         handle->device, gpusim_current_device());
}

cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) {
    *value = type == MAJOR_VERSION ? CUBLAS_VER_MAJOR : 0;
    return CUBLAS_STATUS_SUCCESS;
}

const char *cublasGetStatusString(cublasStatus_t status) {
    return status == CUBLAS_STATUS_ALLOC_FAILED ? "resource allocation failed"
                                                : "the function failed to launch on the GPU";
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
    void *workspace;
    size_t index = handle_count++;
    if (index >= MAX_HANDLES || cudaMalloc(&workspace, 256) != cudaSuccess)
        return CUBLAS_STATUS_ALLOC_FAILED;
    handles[index] = (struct cublasContext){LIVE, gpusim_current_device(), NULL,
                                            CUBLAS_POINTER_MODE_HOST, workspace};
    *handle = &handles[index];
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
    check_handle(handle, __func__);
    cudaFree(handle->workspace);
    handle->magic = 0;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t streamId) {
    check_handle(handle, __func__);
    if (gpusim_stream_device(streamId) != handle->device)
        gpusim_violation("%s: the stream is another device's", __func__);
    handle->stream = streamId;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t mode) {
    check_handle(handle, __func__);
    if (mode != CUBLAS_POINTER_MODE_HOST && mode != CUBLAS_POINTER_MODE_DEVICE)
        return CUBLAS_STATUS_INVALID_VALUE;
    handle->mode = mode;
    return CUBLAS_STATUS_SUCCESS;
}

static bool is_device_memory(const void *pointer) {
    struct cudaPointerAttributes attributes;
    return cudaPointerGetAttributes(&attributes, pointer) == cudaSuccess &&
           attributes.type == cudaMemoryTypeDevice;
}

/* One queued call. */
typedef struct call {
    int device;
    bool on_host; /* the result or the scalars */
    size_t size;  /* of an element */
    int64_t rows, columns, stride;
    const void *matrix, *x;
    void *result;
    float alpha;
} call;

static cublasStatus_t submit(cublasHandle_t handle, gpusim_work *work, call arguments) {
    call *copy = malloc(sizeof *copy);
    if (!copy)
        return CUBLAS_STATUS_ALLOC_FAILED;
    *copy = arguments;
    if (gpusim_enqueue(handle->stream, work, copy) == cudaSuccess)
        return CUBLAS_STATUS_SUCCESS;
    free(copy);
    return CUBLAS_STATUS_EXECUTION_FAILED;
}

/* The real nrm2 is inexact even where the norm is a whole number, so this one errs by a unit in the
 * last place. */
static bool run_norm(void *argument, bool cancelled) {
    call *c = argument;
    if (!cancelled) {
        const void *x = gpusim_translate(c->device, c->x, c->rows * c->size, false);
        void *result =
            c->on_host ? c->result : gpusim_translate(c->device, c->result, c->size, true);
        long double sum = 0; /* whose range is wide enough for any double's square */
        for (int64_t i = 0; i < c->rows; i++) {
            long double value =
                c->size == sizeof(float) ? ((const float *)x)[i] : ((const double *)x)[i];
            sum += value * value;
        }
        float towards = isfinite(sum) ? 0 : INFINITY;
        if (c->size == sizeof(float))
            *(float *)result = nextafterf((float)sqrtl(sum), towards);
        else
            *(double *)result = nextafter((double)sqrtl(sum), towards);
    }
    free(c);
    return true;
}

/* As in cuBLAS, a result on the host makes the call wait for the stream. */
static cublasStatus_t norm(cublasHandle_t handle, int64_t n, const void *x, int64_t incx,
                           void *result, size_t size) {
    check_handle(handle, "nrm2");
    bool on_host = handle->mode == CUBLAS_POINTER_MODE_HOST;
    if (on_host && is_device_memory(result))
        gpusim_violation("nrm2: the pointer mode is host, and the result is in device memory");
    if (incx != 1 || n < 1 || (uintptr_t)x % size != 0 || (uintptr_t)result % size != 0)
        gpusim_violation("nrm2: the vector is strided, empty or misaligned");
    cublasStatus_t status = submit(handle, run_norm,
                                   (call){.device = handle->device,
                                          .on_host = on_host,
                                          .size = size,
                                          .rows = n,
                                          .x = x,
                                          .result = result});
    if (status == CUBLAS_STATUS_SUCCESS && on_host &&
        cudaStreamSynchronize(handle->stream) != cudaSuccess)
        return CUBLAS_STATUS_EXECUTION_FAILED;
    return status;
}

cublasStatus_t cublasSnrm2_v2_64(cublasHandle_t handle, int64_t n, const float *x, int64_t incx,
                                 float *result) {
    return norm(handle, n, x, incx, result, sizeof(float));
}

cublasStatus_t cublasDnrm2_v2_64(cublasHandle_t handle, int64_t n, const double *x, int64_t incx,
                                 double *result) {
    return norm(handle, n, x, incx, result, sizeof(double));
}

static bool run_gemv(void *argument, bool cancelled) {
    call *c = argument;
    if (!cancelled) {
        size_t span = (c->columns - 1) * c->stride + c->rows;
        const float *matrix = gpusim_translate(c->device, c->matrix, span * c->size, false);
        const float *x = gpusim_translate(c->device, c->x, c->columns * c->size, false);
        float *y = gpusim_translate(c->device, c->result, c->rows * c->size, true);
        for (int64_t row = 0; row < c->rows; row++) {
            float sum = 0;
            for (int64_t column = 0; column < c->columns; column++)
                sum += matrix[column * c->stride + row] * x[column];
            y[row] = c->alpha * sum;
        }
    }
    free(c);
    return true;
}

cublasStatus_t cublasSgemv_v2_64(cublasHandle_t handle, cublasOperation_t trans, int64_t m,
                                 int64_t n, const float *alpha, const float *A, int64_t lda,
                                 const float *x, int64_t incx, const float *beta, float *y,
                                 int64_t incy) {
    check_handle(handle, __func__);
    if (handle->mode != CUBLAS_POINTER_MODE_HOST || is_device_memory(alpha) ||
        is_device_memory(beta))
        gpusim_violation("gemv: only scalars on the host, in that pointer mode, are simulated");
    if (m < 1 || n < 1 || lda < m)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (trans != CUBLAS_OP_N || incx != 1 || incy != 1 || *beta != 0)
        gpusim_violation("gemv: only y = alpha * A * x with dense vectors is simulated");
    return submit(handle, run_gemv,
                  (call){handle->device, true, sizeof(float), m, n, lda, A, x, y, *alpha});
}
