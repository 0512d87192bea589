/* Makes a pusher or a fetcher the victim of a sweep. Their threads poll, so each thread's steps are
 * counted apart, and only the first few rounds of an idle loop count. */
#ifndef TESTS_REMOTE_STEPS_H
#define TESTS_REMOTE_STEPS_H

#include "faults/sweep.h"
#include "job.h"
#include "stored.h"

/* A victim gives this name to calls that other sweeps cover, and to its own polling. */
extern const char unswept[];

/* Call it first in both the scene and the victim. */
void begin_play(void);

/* Makes the next sweep play only the steps that change a file. */
void sweep_only_changes(void);

/* Plays the victim to its end. Returns early, and true, if a fault has stopped it. */
bool victim_run_until_stopped(void);

/* Removes what a kill or a failed removal has left on the victim's host, and then the test's
 * folders. */
void end_play(int victim_host);

#endif
