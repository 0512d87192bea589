/* Sweeps: a scene is played once for each step that its victim takes inside the library, with a
 * fault at that step. A step is an atomic access, an allocation, a system call, a CUDA call or the
 * middle of a host copy; interpose.h lists them.
 *
 *     static void victim(void) {                   static void scene(void) {
 *         SURVIVE(wcast_thing_create(...));            ...set up the survivors...
 *         victim_yield();                              while (victim_run())
 *         SURVIVE(wcast_thing_use(...));                   ...check them, without waiting...
 *         wcast_thing_close(...);                      ...they make progress, and close...
 *     }                                            }
 *     SWEEPS(thing, scene, victim)
 *
 * The two are fresh processes and take turns: while the scene runs, every thread of the victim is
 * frozen or dead. So a scene must never wait for its victim, and a victim may wait only for the
 * scene's background threads and other children. Either may use CUDA and SPAWN; the TEST that
 * calls sweep() may not, nor call test_device(). A play fails if it hangs, if either process ends
 * with something unreleased, or if a file is left.
 *
 * Register the program with weightcast_sweep(), from sweep.cmake; channel.c is an example.
 * SWEEP_PLAYS bounds the plays of one sweep, which are then spread evenly, unless SWEEP_ALL is set.
 * SWEEP_ONLY=N plays step N alone, and SWEEP_MESSAGES=1 prints the errors that victims get. */
#ifndef TESTS_FAULTS_SWEEP_H
#define TESTS_FAULTS_SWEEP_H

#include "support/memory.h"

typedef enum fault {
    FAULT_KILL, /* SIGKILL, just before the step */
    FAULT_STOP, /* SIGSTOP there, and SIGCONT at the next victim_run() */
    FAULT_FAIL  /* the step fails, if it is a call that can */
} fault;

void sweep(fault kind, void (*scene)(void), void (*victim)(void));

/* For a victim whose threads poll, and so take steps without end: only those that `counts` accepts
 * are played. `call` is as given to victim_begins, or NULL, and visits count from 1. */
void sweep_only(bool (*counts)(const char *call, const char *site, unsigned visit));

/* One TEST for each fault. */
#define SWEEPS(name, scene, victim)                                                                \
    TEST(name##_is_killed) {                                                                       \
        sweep(FAULT_KILL, scene, victim);                                                          \
    }                                                                                              \
    TEST(name##_is_stopped) {                                                                      \
        sweep(FAULT_STOP, scene, victim);                                                          \
    }                                                                                              \
    TEST(name##_meets_a_failure) {                                                                 \
        sweep(FAULT_FAIL, scene, victim);                                                          \
    }

/* Whether that fault has struck in this play. The first play has none: it finds the steps. */
bool fault_struck(fault kind);

/* Memory that the scene and its victim share, zeros at the start of a play. */
enum { SWEEP_NOTES_BYTES = 16384 };
void *sweep_notes(void);

/* For the scene. */

/* Lets the victim run until it yields or is stopped, and returns true; or until it is killed or
 * ends, and from then on returns false. A scene must get that far. */
bool victim_run(void);

/* Whether it stands in mid-call, and so may hold a lock or a turn. */
bool victim_is_stopped(void);

/* For the victim. */

void victim_yield(void);

/* Makes a call that returns a wcast_status. It may fail only once, because of FAULT_FAIL, and with
 * a message. The victim then yields and makes the call again. */
#define SURVIVE(call)                                                                              \
    do                                                                                             \
        victim_begins(#call);                                                                      \
    while (victim_must_retry(call))
void victim_begins(const char *what); /* names the steps that follow on this thread */
bool victim_must_retry(wcast_status status);

/* Waives the check at the victim's end, as for device memory that the scene still has mapped. */
void victim_keeps_resources(void);

#endif
