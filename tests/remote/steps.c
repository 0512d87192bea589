/* Names the steps of the library's threads, and chooses those that are played. */
#include "steps.h"

#include "base/workers.h"

#include <stdlib.h>

/* The most visits to one site that count, by a thread that only polls and by one that moves
 * versions. Every change that the latter makes to a file counts, and only the first of each load.
 */
enum { IDLE_VISITS = 2, WORKING_VISITS = 5 };

const char unswept[] = "a call that is not swept here";
static const char reading_head[] = "a read of the head or of a report";

static bool counts_only_changes;
static _Thread_local const char *thread_name;

typedef struct start {
    const char *name;
    void *(*run)(void *), *argument;
} start;

static void *run_named(void *argument) {
    start given = *(start *)argument;
    free(argument);
    victim_begins(thread_name = given.name);
    return given.run(given.argument);
}

__typeof__(wc_thread_start) __real_wc_thread_start, __wrap_wc_thread_start;
__typeof__(wc_store_get) __real_wc_store_get, __wrap_wc_store_get;

int __wrap_wc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                           void *argument) {
    start *given = malloc(sizeof *given);
    CHECK(given);
    *given = (start){name, run, argument};
    int error = __real_wc_thread_start(thread, name, run_named, given);
    if (error != 0)
        free(given);
    return error;
}

/* Without this, the polls of the head would use up the visits that the reads of parts need. */
wcast_status __wrap_wc_store_get(wc_store *store, const char *key, size_t limit_bytes,
                                 wc_bytes *bytes, wc_tag *tag) {
    if (thread_name && tag)
        victim_begins(reading_head);
    wcast_status status = __real_wc_store_get(store, key, limit_bytes, bytes, tag);
    if (thread_name)
        victim_begins(thread_name);
    return status;
}

static bool is_among(const char *text, const char *const *parts) {
    while (*parts && !strstr(text, *parts))
        parts++;
    return *parts != NULL;
}

/* A wait, and the flags by which threads stop one another, change nothing that another process can
 * see. A fault there is the same as one at the step before. */
static bool counts(const char *call, const char *site, unsigned visit) {
    static const char *const idle[] = {"shm/wait.",    "remote/service.c", "log/connections.c",
                                       "log/caller.h", "base/workers.c",   NULL};
    static const char *const changes[] = {"pwrite", "renameat", "unlinkat", NULL};
    static const char *const workers[] = {"wcast-push", "wcast-keyframe", "wcast-fetch", NULL};
    if (!call || call == unswept || (is_among(site, idle) && !strstr(site, "pthread_create")))
        return false;
    bool works = is_among(call, workers);
    if (is_among(site, changes))
        return works || visit <= WORKING_VISITS;
    if (counts_only_changes)
        return false;
    bool is_load = strstr(site, "atomic_load") != NULL;
    return visit <= (is_load ? 1 : works ? WORKING_VISITS : IDLE_VISITS);
}

void sweep_only_changes(void) {
    counts_only_changes = true;
}

void begin_play(void) {
    remote_options.silence_ns = 20 * MILLISECOND;
    sweep_only(counts);
    victim_begins(unswept);
}

bool victim_run_until_stopped(void) {
    while (victim_run())
        if (victim_is_stopped())
            return true;
    return false;
}

void end_play(int victim_host) {
    if (fault_struck(FAULT_KILL) || fault_struck(FAULT_FAIL))
        reclaim_host(victim_host);
    world_remove();
}
