/* Tests run under compute-sanitizer and profilers, which open descriptors before main. */
#include "support/check.h"

#include <fcntl.h>
#include <unistd.h>

static int held[8];

__attribute__((constructor)) static void open_as_a_profiler_does(void) {
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        held[i] = open("/dev/null", O_RDONLY | O_CLOEXEC);
}

CHILD(raiser) {
    flag_raise(0);
}

TEST(descriptors_opened_before_main_are_left_alone) {
    join_child(SPAWN(raiser, 0));
    CHECK_EQ(flag_value(0), 1);
    char byte;
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        CHECK_EQ(read(held[i], &byte, 1), 0);
}
