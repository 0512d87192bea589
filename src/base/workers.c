/* The worker pool. One caller at a time posts numbered tasks and takes them itself too, so it
 * waits only for tasks that a worker has begun, never for a worker to wake. */
#include "base/workers.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    DEFAULT_MAX_THREADS = 8, /* more rarely add memory bandwidth, and take cores from actors */
    SPINS = 2000,            /* about as long as one task, and as sleeping and waking would take */
};
#define CALLER_SLEEPS (UINT64_C(1) << 32)

static struct {
    /* Owned by whoever set `busy`. A worker reads the job only while it holds one of its tasks. */
    atomic_bool busy;
    unsigned started;
    pthread_t threads[WC_MAX_THREADS - 1];
    cpu_set_t cpus;
    wc_task_function *task;
    void *context;
    uint32_t count;

    /* The high half is how many workers may help, and the low half how many tasks are not yet
     * taken. They share a word so that a worker that wakes late cannot join a later job that wants
     * fewer workers. */
    _Alignas(64) _Atomic uint64_t available;
    _Atomic uint64_t unfinished;             /* tasks, and CALLER_SLEEPS */
    _Atomic uint32_t jobs_begun, jobs_ended; /* futex words */
} pool;

static atomic_uint chosen_threads; /* 0 leaves it to the affinity */
static pthread_once_t environment_once = PTHREAD_ONCE_INIT;

int wc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument) {
    /* Faults stay deliverable, so that the application's crash handler still sees them. */
    static const int faults[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS};
    sigset_t blocked, previous;
    sigfillset(&blocked);
    for (size_t i = 0; i < sizeof faults / sizeof *faults; i++)
        sigdelset(&blocked, faults[i]);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    int error = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (error == 0) {
        char short_name[16];
        snprintf(short_name, sizeof short_name, "%s", name);
        pthread_setname_np(*thread, short_name);
    }
    return error;
}

static unsigned at_most(unsigned long count, unsigned limit) {
    return count < limit ? (unsigned)count : limit;
}

static void read_environment(void) {
    const char *text = getenv("WEIGHTCAST_THREADS");
    char *end = NULL;
    long count = text ? strtol(text, &end, 10) : 0;
    atomic_store(&chosen_threads, count > 0 && !*end ? at_most(count, WC_MAX_THREADS) : 0);
}

void wcast_set_threads(unsigned count) {
    pthread_once(&environment_once, read_environment);
    if (count == 0)
        read_environment();
    else
        atomic_store(&chosen_threads, at_most(count, WC_MAX_THREADS));
}

unsigned wcast_threads(void) {
    pthread_once(&environment_once, read_environment);
    unsigned count = atomic_load(&chosen_threads);
    if (count != 0)
        return count;
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0)
        return DEFAULT_MAX_THREADS; /* more CPUs than a cpu_set_t holds */
    return at_most(CPU_COUNT(&cpus), DEFAULT_MAX_THREADS);
}

static void sleep_while(_Atomic uint32_t *word, uint32_t value, uint32_t bits) {
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET_PRIVATE, value, NULL, NULL, bits);
}

static void advance_and_wake(_Atomic uint32_t *word, uint32_t bits) {
    atomic_fetch_add(word, 1);
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET_PRIVATE, INT_MAX, NULL, NULL, bits);
}

/* Runs tasks until none is left that this thread may take. The caller's rank is 0, and workers
 * count from 1. */
static void take_tasks(unsigned rank) {
    uint64_t available = atomic_load(&pool.available);
    while ((uint32_t)available != 0 && rank <= available >> 32) {
        if (!atomic_compare_exchange_weak(&pool.available, &available, available - 1))
            continue;
        pool.task(pool.context, pool.count - (uint32_t)available);
        if (atomic_fetch_sub(&pool.unfinished, 1) == (CALLER_SLEEPS | 1))
            advance_and_wake(&pool.jobs_ended, FUTEX_BITSET_MATCH_ANY);
        available = atomic_load(&pool.available);
    }
}

static void *work(void *own_entry) {
    unsigned index = (unsigned)((pthread_t *)own_entry - pool.threads);
    for (;;) {
        uint32_t seen = atomic_load(&pool.jobs_begun);
        take_tasks(index + 1);
        sleep_while(&pool.jobs_begun, seen, UINT32_C(1) << index % 32);
    }
    return NULL;
}

/* A forked child has none of the workers, nor the thread that may have been using them. */
static void forget_workers(void) {
    pool.started = 0;
    atomic_store(&pool.available, 0);
    atomic_store(&pool.busy, false);
}

static bool survives_fork;

static void watch_forks(void) {
    survives_fork = pthread_atfork(NULL, NULL, forget_workers) == 0;
}

static bool acquire_pool(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return survives_fork && !atomic_exchange(&pool.busy, true);
}

/* New workers inherit the caller's CPUs; those already started must be told. */
static void follow_affinity(void) {
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_EQUAL(&cpus, &pool.cpus))
        return;
    pool.cpus = cpus;
    for (unsigned i = 0; i < pool.started; i++)
        pthread_setaffinity_np(pool.threads[i], sizeof cpus, &cpus);
}

/* Returns how many of the wanted workers there are. */
static unsigned start_workers(unsigned wanted) {
    follow_affinity();
    for (; pool.started < wanted; pool.started++) {
        pthread_t *thread = &pool.threads[pool.started];
        if (wc_thread_start(thread, "wcast-worker", work, thread) != 0)
            return pool.started;
        pthread_detach(*thread);
    }
    return wanted;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void await_tasks(void) {
    for (int spin = 0; spin < SPINS; spin++) {
        if (atomic_load(&pool.unfinished) == 0)
            return;
        relax();
    }
    for (;;) {
        uint32_t seen = atomic_load(&pool.jobs_ended);
        if ((uint32_t)atomic_fetch_or(&pool.unfinished, CALLER_SLEEPS) == 0)
            return;
        sleep_while(&pool.jobs_ended, seen, FUTEX_BITSET_MATCH_ANY);
    }
}

void wc_parallel_for(uint32_t count, unsigned threads, wc_task_function *task, void *context) {
    threads = at_most(at_most(threads, count), WC_MAX_THREADS);
    if (threads < 2 || !acquire_pool()) {
        for (uint32_t i = 0; i < count; i++)
            task(context, i);
        return;
    }
    unsigned workers = start_workers(threads - 1);
    pool.task = task;
    pool.context = context;
    pool.count = count;
    atomic_store(&pool.unfinished, count);
    atomic_store(&pool.available, (uint64_t)workers << 32 | count);
    if (workers != 0)
        advance_and_wake(&pool.jobs_begun, (uint32_t)((UINT64_C(1) << workers) - 1));
    take_tasks(0);
    await_tasks();
    atomic_store(&pool.busy, false);
}
