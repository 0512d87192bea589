/* For tests of what a background thread releases. */
#ifndef GPUSIM_AWAIT_H
#define GPUSIM_AWAIT_H

#include "gpusim.h"
#include "support/check.h"

#include <unistd.h>

/* Waits until a counter has that value, and fails after far longer than any thread needs. */
static inline void await_counter(const char *name, uint64_t value) {
    for (int tries = 0; tries < 30000 && gpusim_counter(name, 0) != value; tries++)
        usleep(1000);
    CHECK_EQ(gpusim_counter(name, 0), value);
}

#endif
