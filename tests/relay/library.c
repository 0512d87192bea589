/* The real NCCL, if it is installed. It is loaded and asked its version, which starts nothing. */
#include "support/check.h"

#include <dlfcn.h>

TEST(the_real_nccl_has_every_symbol_and_is_new_enough) {
    if (!dlopen("libnccl.so.2", RTLD_NOW))
        skip("libnccl.so.2 is not installed");
    int version = 0;
    CHECK_OK(wcast_nccl_version(&version));
    CHECK(version >= 21800);
}
