/* The cuBLAS stand-in accepts a right program, and rejects each wrong one. */
#include "support/memory.h"

#include "gpusim/gpusim.h"
#include <cublas_v2.h>
#include <stdio.h>
#include <sys/wait.h>

enum { RIGHT, DESTROYED, OTHER_DEVICE, OTHER_STREAM, HOST_MODE, HOST_RESULT, TOO_LONG, MISTAKES };

CHILD(take_a_norm) {
    CHECK(argument == RIGHT || freopen("/dev/null", "w", stderr));
    float *x = test_alloc(WCAST_CUDA(0), 3 * sizeof *x), result = 0;
    test_write(WCAST_CUDA(0), x, (float[]){0, 3, 4}, 3 * sizeof *x);
    void *stream = test_stream_create(WCAST_CUDA(argument == OTHER_STREAM));
    cublasHandle_t handle;
    CHECK_EQ(cublasCreate(&handle), 0);
    CHECK_EQ(cublasSetStream(handle, stream), 0);
    if (argument != HOST_MODE)
        CHECK_EQ(cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_DEVICE), 0);
    if (argument == DESTROYED)
        cublasDestroy(handle);
    if (argument == OTHER_DEVICE)
        cudaSetDevice(1);
    CHECK_EQ(cublasSnrm2_64(handle, argument == TOO_LONG ? 3 : 2, x + 1, 1,
                            argument == HOST_RESULT ? &result : x),
             0);
    test_stream_sync(WCAST_CUDA(0), stream);
    test_read(WCAST_CUDA(0), &result, x, sizeof result);
    CHECK(result < 5 && result > 4.999999F); /* inexact, like the real one */
}

TEST(handles_devices_streams_and_pointer_modes_are_checked) {
    join_child(SPAWN(take_a_norm, RIGHT));
    for (long mistake = RIGHT + 1; mistake < MISTAKES; mistake++) {
        int status = 0;
        CHECK(waitpid(SPAWN(take_a_norm, mistake), &status, 0) > 0);
        CHECK_EQ(WEXITSTATUS(status), GPUSIM_VIOLATION);
    }
}
