/* Lets a suite that was written for the simulator link against the real runtime, so that those of
 * its cases which use none of the simulator's controls can run on a GPU. Any other case fails. */
#include "gpusim/gpusim.h"
#include "support/memory.h"

#define REFUSE(...) ((void)(__VA_ARGS__), FAIL("%s needs the simulator", __func__))

void gpusim_set(const char *name, long value) {
    REFUSE((void)name, value);
}

long gpusim_get(const char *name) {
    REFUSE(name);
}

void gpusim_hold(void *stream) {
    REFUSE(stream);
}

void gpusim_resume(void *stream) {
    REFUSE(stream);
}

void gpusim_read_counters(gpusim_counters *counters) {
    REFUSE(counters);
}

uint64_t gpusim_counter(const char *name, int index) {
    REFUSE((void)name, index);
}

int gpusim_current_device(void) {
    REFUSE(0);
}

/* Such a suite takes its GPUs for granted, so one of these is run first. */

TEST(has_1_gpu) {
    require_gpus(1);
}

TEST(has_2_gpus) {
    require_gpus(2);
}
