/* Norms by cuBLAS, which is opened on first use. Its few calls are declared here, so that building
 * needs none of its headers; the tests' stand-in is compiled against the real ones. */
#include "base/library.h"
#include "device/cuda/reduce.h"

#include <library_types.h>

enum {
    OLDEST_MAJOR = 12 /* the first with 64-bit counts */,
    POINTER_MODE_DEVICE = 1,
    STATUS_ALLOC_FAILED = 3
};

typedef struct cublasContext *handle;

static struct calls {
    int (*cublasGetProperty)(libraryPropertyType type, int *value);
    const char *(*cublasGetStatusString)(int status);
    int (*cublasCreate_v2)(handle *blas);
    int (*cublasDestroy_v2)(handle blas);
    int (*cublasSetStream_v2)(handle blas, cudaStream_t stream);
    int (*cublasSetPointerMode_v2)(handle blas, int mode);
    int (*cublasSnrm2_v2_64)(handle blas, int64_t count, const float *x, int64_t stride,
                             float *result);
    int (*cublasDnrm2_v2_64)(handle blas, int64_t count, const double *x, int64_t stride,
                             double *result);
} calls;

static wcast_status blas_status(int status, const char *call) {
    if (status == 0)
        return WCAST_OK;
    return wc_fail(status == STATUS_ALLOC_FAILED ? WCAST_ERR_NO_MEMORY : WCAST_ERR_DEVICE,
                   "%s failed: %s", call, calls.cublasGetStatusString(status));
}

#define BLAS(function, ...) blas_status(calls.function(__VA_ARGS__), #function)

static wcast_status check_version(void) {
    int major = 0;
    WC_TRY(BLAS(cublasGetProperty, MAJOR_VERSION, &major));
    if (major < OLDEST_MAJOR)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "cuBLAS %d is too old; install %d or later", major,
                       OLDEST_MAJOR);
    return WCAST_OK;
}

#define SYMBOL(name)                                                                               \
    { #name, offsetof(struct calls, name) }

static const wc_symbol symbols[] = {
    SYMBOL(cublasGetProperty), SYMBOL(cublasGetStatusString), SYMBOL(cublasCreate_v2),
    SYMBOL(cublasDestroy_v2),  SYMBOL(cublasSetStream_v2),    SYMBOL(cublasSetPointerMode_v2),
    SYMBOL(cublasSnrm2_v2_64), SYMBOL(cublasDnrm2_v2_64),     {0},
};

/* The major release of this build's own CUDA comes first, since any driver that can run the build
 * can run that cuBLAS too. */
static const char *const files[] = {
#if CUDART_VERSION >= 13000
    "libcublas.so.13", "libcublas.so.12",
#else
    "libcublas.so.12", "libcublas.so.13",
#endif
    NULL};

static wc_library library = {
    .title = "cuBLAS", .files = files, .symbols = symbols, .table = &calls, .check = check_version};

wcast_status wc_cublas_load(void) {
    return wc_library_load(&library);
}

/* A handle belongs to the device that is current, which in a submit is the queue's. */
static wcast_status open_blas(wc_queue *queue) {
    handle blas;
    WC_TRY(wc_cublas_load());
    WC_TRY(BLAS(cublasCreate_v2, &blas));
    /* With results on the host, every norm would wait for the stream. */
    wcast_status status = BLAS(cublasSetPointerMode_v2, blas, POINTER_MODE_DEVICE);
    if (status == WCAST_OK)
        queue->blas = blas;
    else
        calls.cublasDestroy_v2(blas);
    return status;
}

wcast_status wc_queue_norm(wc_queue *queue, const void *floats, uint64_t count, wcast_dtype dtype,
                           void *result) {
    if (!queue->blas)
        WC_TRY(open_blas(queue));
    WC_TRY(BLAS(cublasSetStream_v2, queue->blas, queue->stream));
    if (dtype == WCAST_FLOAT64)
        return BLAS(cublasDnrm2_v2_64, queue->blas, (int64_t)count, floats, 1, result);
    return BLAS(cublasSnrm2_v2_64, queue->blas, (int64_t)count, floats, 1, result);
}

void wc_queue_close_blas(wc_queue *queue) {
    if (queue->blas)
        calls.cublasDestroy_v2(queue->blas);
}
