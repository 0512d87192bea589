/* How long a process that sleeps takes to learn of a new version. */
#ifndef BENCH_WAKE_H
#define BENCH_WAKE_H

#include "measure.h"

/* Times, in turns, from the start of a tiny publish, or if `in_place` of a commit, to the return of
 * another process's wait, and the same for a bare futex. Returns how many waits gave a wrong
 * version. */
size_t measure_wake(bool in_place, series *through_channel, series *through_futex);

#endif
