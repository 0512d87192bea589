/* Loads the kernels ahead of their use. CUDA would otherwise load each at its first launch, and
 * may wait for all work on the device to do so. */
#include "device/cuda/kernels.h"

#include "kernels/cuda/copy.h"
#include "kernels/cuda/reduce.h"

static wcast_status loaded(int error) {
    return wc_cuda_status((cudaError_t)error, "loading a kernel");
}

wcast_status wc_cuda_load_kernels(wc_launch_shapes *shapes) {
    for (wc_op_kind kind = 0; kind < WC_OP_KINDS; kind++) {
        WC_TRY(loaded(wc_cuda_copy_load(kind, &shapes->copy[kind])));
        WC_TRY(loaded(wc_cuda_average_load(kind, &shapes->average[kind])));
    }
    return loaded(wc_cuda_fold_load(&shapes->fold));
}
