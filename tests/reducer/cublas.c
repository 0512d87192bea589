/* The real cuBLAS, which needs no GPU to be opened. */
#include "device/cuda/reduce.h"
#include "support/check.h"

#include <dlfcn.h>

TEST(the_real_cublas_loads_and_has_every_symbol_that_is_used) {
    wcast_status status = wc_cublas_load();
    if (status == WCAST_ERR_UNAVAILABLE && strstr(wcast_last_error(), "cannot open"))
        skip(wcast_last_error());
    CHECK_OK(status);
    void *real = dlopen(CUDART_VERSION >= 13000 ? "libcublas.so.13" : "libcublas.so.12",
                        RTLD_NOW | RTLD_NOLOAD);
    CHECK(real && dlsym(real, "cublasZgemm_v2")); /* which the stand-in lacks */
}
