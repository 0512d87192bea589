/* Finds a victim's steps, and plays its scene with a fault at each.
 *
 * A step is known by its site, the call under way on its thread, and how often that pair has come
 * up. Unlike a running count, this does not depend on how the library's threads interleave. */
#include "sweep.h"

#include "step.h"
#include "usage.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_STEPS = 1 << 15,
    MAX_SITES = 1 << 13,
    SAMPLED_VISITS = 6, /* a sample leaves out the later rounds of a loop */
    SPARE_MISSES = 4,   /* so that chance cannot fail a small sample */
    HANG_SECONDS = 120,
    SKIPPED = 77
};

/* The strings are literals, and so at one address in all the forked processes. */
typedef struct step_id {
    const char *call, *site;
    unsigned visit;
} step_id;

/* What the processes of one play share. */
static struct play {
    _Atomic bool struck, stopped;
    _Alignas(64) char notes[SWEEP_NOTES_BYTES];
} * play;

/* Written by the victim of the first play. */
static struct trace {
    _Atomic size_t count;
    step_id steps[MAX_STEPS];
} * trace;

static fault chosen_fault;
static bool (*counts_step)(const char *, const char *, unsigned);
static const step_id *target; /* NULL in the first play */

static pid_t victim_pid; /* in the scene, until it is gone */

static bool is_victim, has_failed, keeps_resources;
static _Thread_local const char *current_call;

/* Relaxed, so that it orders none of the library's threads and hides no race from TSan. */
static unsigned count_visit(const char *site) {
    static struct {
        _Atomic uint64_t key;
        _Atomic unsigned visits;
    } sites[MAX_SITES];
    uint64_t seed = (uintptr_t)site * 1000003 ^ (uintptr_t)current_call;
    uint64_t key = next_random(&seed) | 1;
    for (size_t probe = 0; probe < MAX_SITES; probe++) {
        size_t i = ((key >> 1) + probe) % MAX_SITES;
        uint64_t found = 0;
        if (atomic_compare_exchange_strong_explicit(&sites[i].key, &found, key,
                                                    memory_order_relaxed, memory_order_relaxed) ||
            found == key)
            return atomic_fetch_add_explicit(&sites[i].visits, 1, memory_order_relaxed) + 1;
    }
    FAIL("more than %d sites", MAX_SITES);
}

/* One thread at a time stops the victim. Otherwise the scene could see a fault's stop twice, or a
 * SIGCONT could discard a yield. Relaxed, as above. */
static void stop_victim(bool is_fault) {
    static atomic_flag stopping = ATOMIC_FLAG_INIT;
    while (atomic_flag_test_and_set_explicit(&stopping, memory_order_relaxed))
        sched_yield();
    play->stopped = is_fault;
    raise(SIGSTOP);
    atomic_flag_clear_explicit(&stopping, memory_order_relaxed);
}

/* Returns whether the step must fail. */
static bool take_step(const char *site, bool can_fail) {
    if (!is_victim || (chosen_fault == FAULT_FAIL && !can_fail))
        return false;
    if (!target) {
        unsigned visit = count_visit(site);
        if (counts_step && !counts_step(current_call, site, visit))
            return false;
        size_t index = atomic_fetch_add_explicit(&trace->count, 1, memory_order_relaxed);
        CHECK(index < MAX_STEPS);
        trace->steps[index] = (step_id){current_call, site, visit};
        return false;
    }
    if (site != target->site || current_call != target->call || count_visit(site) != target->visit)
        return false;
    play->struck = true;
    if (chosen_fault == FAULT_FAIL)
        return true;
    if (chosen_fault == FAULT_KILL)
        raise(SIGKILL);
    stop_victim(true);
    return false;
}

void step_taken(const char *site) {
    take_step(site, false);
}

bool step_fails(const char *site, int error) {
    bool fails = take_step(site, true);
    if (fails && error)
        errno = error;
    return fails;
}

void step_host_copy(const char *site, const wc_copy *copy) {
    wc_copy first = *copy, second = *copy;
    first.end = second.begin = (copy->begin + copy->end) / 2 / WC_WORK_GRAIN * WC_WORK_GRAIN;
    wc_host_copy(&first);
    step_taken(site);
    wc_host_copy(&second);
}

bool fault_struck(fault kind) {
    return chosen_fault == kind && play->struck;
}

void *sweep_notes(void) {
    return play->notes;
}

void victim_yield(void) {
    stop_victim(false);
}

void victim_begins(const char *what) {
    current_call = what;
}

bool victim_must_retry(wcast_status status) {
    if (status == WCAST_OK)
        return false;
    if (!fault_struck(FAULT_FAIL) || has_failed || !*wcast_last_error())
        FAIL("%s gave status %d: %s", current_call, status, wcast_last_error());
    if (getenv("SWEEP_MESSAGES"))
        printf("%s: %d: %s\n", target->site, status, wcast_last_error());
    has_failed = true;
    victim_yield();
    return true;
}

void victim_keeps_resources(void) {
    keeps_resources = true;
}

static bool await_victim(void) {
    int status = 0;
    CHECK_EQ(waitpid(victim_pid, &status, WUNTRACED), victim_pid);
    if (WIFSTOPPED(status))
        return true;
    victim_pid = 0;
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED)
        _exit(SKIPPED);
    if (status != 0 && !(fault_struck(FAULT_KILL) && WTERMSIG(status) == SIGKILL))
        FAIL("the victim ended with wait status %#x", status);
    return false;
}

bool victim_run(void) {
    if (!victim_pid)
        return false;
    play->stopped = false;
    CHECK_EQ(kill(victim_pid, SIGCONT), 0);
    return await_victim();
}

bool victim_is_stopped(void) {
    return play->stopped;
}

static _Noreturn void run_to_exit(void (*part)(void)) {
    alarm(HANG_SECONDS);
    usage before = usage_now();
    part();
    if (victim_pid)
        FAIL("the scene ended before its victim");
    if (!keeps_resources && step_leak())
        FAIL("the memory from %s was never freed", step_leak());
    if (!keeps_resources)
        check_usage(before);
    fflush(stdout);
    _exit(0);
}

static _Noreturn void start_play(void (*scene)(void), void (*victim)(void)) {
    victim_pid = fork_bound();
    if (victim_pid == 0) {
        is_victim = true;
        victim_begins("the start");
        victim_yield();
        run_to_exit(victim);
    }
    await_victim();
    run_to_exit(scene);
}

/* Returns whether the fault struck. */
static bool play_once(void (*scene)(void), void (*victim)(void)) {
    memset(play, 0, sizeof *play);
    alarm(2 * HANG_SECONDS);
    pid_t child = fork_bound();
    if (child == 0)
        start_play(scene, victim);
    int status = 0;
    CHECK_EQ(waitpid(child, &status, 0), child);
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED)
        _exit(SKIPPED);
    if (status == 0 && shared_files() == 0)
        return play->struck;
    const char *outcome = status == 0 ? "left files" : status == SIGALRM ? "hung" : "failed";
    if (!target)
        FAIL("the play %s with no fault", outcome);
    FAIL("the play %s at step %td: visit %u to %s, in %s", outcome, target - trace->steps,
         target->visit, target->site, target->call ? target->call : "a thread of the library");
}

/* Spreads the plays evenly, from an offset that differs between faults. */
static bool is_chosen(size_t index) {
    static size_t candidates, credit;
    size_t plays = (size_t)setting("SWEEP_PLAYS", 0);
    if (getenv("SWEEP_ONLY"))
        return (long)index == setting("SWEEP_ONLY", 0);
    if (plays == 0 || plays >= trace->count || getenv("SWEEP_ALL"))
        return true;
    if (index == 0) {
        candidates = 0;
        for (size_t i = 0; i < trace->count; i++)
            candidates += trace->steps[i].visit <= SAMPLED_VISITS;
        credit = candidates * chosen_fault / 3;
    }
    if (trace->steps[index].visit > SAMPLED_VISITS || (credit += plays) < candidates)
        return false;
    credit -= candidates;
    return true;
}

static void *share(size_t size_bytes) {
    void *memory =
        mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

void sweep_only(bool (*counts)(const char *call, const char *site, unsigned visit)) {
    counts_step = counts;
}

void sweep(fault kind, void (*scene)(void), void (*victim)(void)) {
    play = share(sizeof *play);
    trace = share(sizeof *trace);
    chosen_fault = kind;
    target = NULL;
    play_once(scene, victim);
    size_t played = 0, struck = 0;
    for (size_t i = 0; i < trace->count; i++) {
        if (is_chosen(i)) {
            target = &trace->steps[i];
            struck += play_once(scene, victim);
            played++;
        }
    }
    /* A wait may take fewer rounds than it did in the first play. */
    printf("     %zu steps, %zu played, %zu struck\n", trace->count, played, struck);
    CHECK(played > 0 && played - struck <= played / 2 + SPARE_MISSES);
    munmap(play, sizeof *play);
    munmap(trace, sizeof *trace);
}
