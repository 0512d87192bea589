/* A fold on the first GPU against cuBLAS's gemv, which takes the same mean of a matrix's columns.
 * Each is timed from its call until the host knows that it has ended.
 * Usage: gpu_fold [MB in a contribution [workers]] */
#include "fold_rig.h"
#include "gpu_rig.h"

#include <cublas_v2.h>
#include <stdio.h>
#include <stdlib.h>

static void must_blas(cublasStatus_t status) {
    if (status != CUBLAS_STATUS_SUCCESS) {
        fprintf(stderr, "cuBLAS: %s\n", cublasGetStatusString(status));
        exit(1);
    }
}

/* One allocation holds the matrix, then the means, then the weights. */
static double time_gemv(cublasHandle_t blas, float *matrix, fold_shape shape) {
    int64_t rows = shape.rows;
    const float alpha = 1 / (float)shape.workers, beta = 0;
    float *means = matrix + shape.workers * rows;
    double start = now_seconds();
    must_blas(cublasSgemv_64(blas, CUBLAS_OP_N, rows, shape.workers, &alpha, matrix, rows,
                             means + rows, 1, &beta, means, 1));
    must_cuda(cudaStreamSynchronize(NULL));
    return now_seconds() - start;
}

int main(int argc, char **argv) {
    fold_shape shape = fold_arguments(argc, argv);
    int64_t rows = shape.rows;
    size_t moved = (shape.workers + 1) * rows, size_bytes = (moved + shape.workers) * sizeof(float);
    float *host = calloc(1, size_bytes), *matrix = NULL;
    must_system(host, "calloc");
    fold_fill(host, shape);
    for (int i = 0; i < shape.workers; i++)
        host[moved + i] = 1;
    must_cuda(cudaMalloc((void **)&matrix, size_bytes));
    must_cuda(cudaMemcpy(matrix, host, size_bytes, cudaMemcpyHostToDevice));

    static series folds, gemvs;
    fold_rig r;
    cublasHandle_t blas;
    fold_rig_open(&r, matrix, shape, WCAST_CUDA(0));
    must_blas(cublasCreate(&blas));
    for (int round = 0; round < (is_simulated() ? 3 : 101); round++) {
        series_add(&folds, fold_rig_time(&r));
        series_add(&gemvs, time_gemv(blas, matrix, shape));
    }
    must_cuda(cudaMemcpy(host, matrix + shape.workers * rows, rows * sizeof(float),
                         cudaMemcpyDeviceToHost));
    size_t wrong = fold_count_wrong(host, shape) + fold_rig_close(&r);
    if (!is_simulated())
        printf("fold %.1f us, gemv %.1f us, gemv / fold %.2f\n", series_median(&folds) * 1e6,
               series_median(&gemvs) * 1e6, median_ratio(&gemvs, &folds));
    printf("%zu wrong elements\n", wrong);
    must_blas(cublasDestroy(blas));
    must_cuda(cudaFree(matrix));
    free(host);
    return wrong != 0;
}
