/* The host's choice of instruction set and kind of store. */
#include "kernels/host/isa.h"
#include "support/check.h"

#include <stdlib.h>

TEST(the_environment_may_name_a_lesser_instruction_set) {
    setenv("WEIGHTCAST_ISA", "portable", 1);
    CHECK(strcmp(wcast_host_isa(), "portable") == 0);
}

TEST(an_unknown_instruction_set_leaves_the_best) {
    const wc_isa *const *best = wc_isas;
    while (!(*best)->is_supported() || ((*best)->is_suited && !(*best)->is_suited()))
        best++;
    setenv("WEIGHTCAST_ISA", "mmx", 1);
    CHECK(strcmp(wcast_host_isa(), (*best)->name) == 0);
}

TEST(only_passes_that_overflow_the_cache_stream) {
    CHECK(!wc_host_should_stream(64 << 10));
    CHECK(wc_host_should_stream(64 << 20));
}
