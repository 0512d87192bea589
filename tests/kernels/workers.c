/* The worker pool runs each task once, whatever happens to its threads. pthread_create is wrapped
 * at link time, to make it fail or to hold a new thread back. */
#include "base/workers.h"
#include "support/check.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { TASKS = 100, RELEASE_FLAG = 0, INSIDE_FLAG = 1 };

static enum { START, REFUSE, HOLD } creation;
static atomic_int created;
static void *(*_Atomic held_run)(void *);

int __real_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);
int __wrap_pthread_create(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

static void *run_when_released(void *argument) {
    flag_await(RELEASE_FLAG, 1);
    return held_run(argument);
}

int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *argument) {
    if (creation == REFUSE)
        return EAGAIN;
    created++;
    held_run = run;
    return __real_pthread_create(thread, attributes, creation == HOLD ? run_when_released : run,
                                 argument);
}

/* Plain stores, so that TSan checks the pool's ordering. */
static void mark(void *context, uint32_t index) {
    ((int *)context)[index]++;
}

static void check_each_runs_once(uint32_t count, unsigned threads) {
    int marks[TASKS] = {0};
    wc_parallel_for(count, threads, mark, marks);
    for (uint32_t i = 0; i < TASKS; i++)
        CHECK_EQ(marks[i], i < count);
}

typedef struct meeting {
    unsigned size;
    atomic_uint arrived;
    pthread_t caller;
    void (*on_worker)(void);
} meeting;

/* Returns only once every task has begun, so each is on a thread of its own. */
static void attend(void *context, uint32_t index __attribute__((unused))) {
    meeting *m = context;
    m->arrived++;
    while (m->arrived < m->size)
        usleep(100);
    if (m->on_worker && !pthread_equal(pthread_self(), m->caller))
        m->on_worker();
}

static void meet(unsigned threads, void (*on_worker)(void)) {
    meeting m = {.size = threads, .caller = pthread_self(), .on_worker = on_worker};
    wc_parallel_for(threads, threads, attend, &m);
}

TEST(threads_start_only_when_needed_and_only_once) {
    check_each_runs_once(TASKS, 1);
    check_each_runs_once(1, 8);
    check_each_runs_once(0, 8);
    CHECK_EQ(created, 0);
    for (uint32_t round = 0; round < 3000; round++)
        check_each_runs_once(round % TASKS, 1 + round % 7 % 4);
    CHECK_EQ(created, 3);
}

TEST(the_most_threads_all_take_part) {
    meet(WC_MAX_THREADS, NULL);
    meet(WC_MAX_THREADS, NULL);
    check_each_runs_once(TASKS, 1000);
    CHECK_EQ(created, WC_MAX_THREADS - 1);
}

static void stay_alone_or_in_pairs(void *inside, uint32_t index __attribute__((unused))) {
    CHECK(++*(atomic_int *)inside <= 2);
    usleep(50);
    --*(atomic_int *)inside;
}

TEST(a_job_gets_no_more_threads_than_it_asked_for) {
    atomic_int inside = 0;
    for (int round = 0; round < 50; round++) {
        check_each_runs_once(6, 6); /* often over before its workers have woken */
        wc_parallel_for(8, 2, stay_alone_or_in_pairs, &inside);
    }
}

static void finish_late(void) {
    usleep(20000);
    flag_raise(INSIDE_FLAG);
}

TEST(the_caller_waits_for_tasks_that_have_begun) {
    meet(3, finish_late);
    CHECK_EQ(flag_value(INSIDE_FLAG), 2);
}

TEST(the_caller_does_not_wait_for_a_worker_that_has_not_begun) {
    creation = HOLD;
    check_each_runs_once(TASKS, 4);
    flag_raise(RELEASE_FLAG);
    meet(4, NULL);
}

TEST(a_failure_to_start_threads_only_costs_speed) {
    pthread_t thread;
    creation = REFUSE;
    CHECK_EQ(wc_thread_start(&thread, "refused", run_when_released, NULL), EAGAIN);
    check_each_runs_once(TASKS, 4);
    creation = START;
    meet(4, NULL);
}

static void *call_many_times(void *unused) {
    for (uint32_t round = 0; round < 1000; round++)
        check_each_runs_once(round % TASKS, 3);
    return unused;
}

static void call_from_a_task(void) {
    check_each_runs_once(TASKS, 3);
}

TEST(callers_that_find_the_pool_busy_work_alone) {
    meet(2, call_from_a_task);
    pthread_t others[2];
    for (int i = 0; i < 2; i++)
        CHECK_EQ(pthread_create(&others[i], NULL, call_many_times, NULL), 0);
    call_many_times(NULL);
    for (int i = 0; i < 2; i++)
        CHECK_EQ(pthread_join(others[i], NULL), 0);
}

static void stay_inside(void) {
    flag_raise(INSIDE_FLAG);
    flag_await(RELEASE_FLAG, 1);
}

static void *keep_the_pool_busy(void *unused) {
    meet(2, stay_inside);
    return unused;
}

TEST(a_child_forked_during_a_job_gets_a_pool_of_its_own) {
#ifdef __SANITIZE_THREAD__
    skip("TSan cannot follow threads started after such a fork");
#endif
    pthread_t other;
    CHECK_EQ(pthread_create(&other, NULL, keep_the_pool_busy, NULL), 0);
    flag_await(INSIDE_FLAG, 1);
    pid_t child = fork();
    if (child == 0) {
        alarm(300);
        meet(3, NULL);
        _exit(0);
    }
    join_child(child);
    flag_raise(RELEASE_FLAG);
    CHECK_EQ(pthread_join(other, NULL), 0);
}

static bool blocks(int signal) {
    sigset_t mask;
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, NULL, &mask), 0);
    return sigismember(&mask, signal);
}

static void check_name_and_signals(void) {
    char name[16];
    CHECK_EQ(pthread_getname_np(pthread_self(), name, sizeof name), 0);
    CHECK(strcmp(name, "wcast-worker") == 0);
    CHECK(blocks(SIGINT) && blocks(SIGTERM) && blocks(SIGCHLD) && !blocks(SIGSEGV));
}

TEST(workers_are_named_and_leave_signals_to_the_application) {
    meet(3, check_name_and_signals);
    CHECK(!blocks(SIGTERM));
}

static int allowed_cpus(void) {
    cpu_set_t cpus;
    CHECK_EQ(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    return CPU_COUNT(&cpus);
}

static void keep_to_this_cpu(void) {
    cpu_set_t cpus;
    CPU_ZERO(&cpus);
    CPU_SET(sched_getcpu(), &cpus);
    CHECK_EQ(sched_setaffinity(0, sizeof cpus, &cpus), 0);
}

static void check_has_one_cpu(void) {
    CHECK_EQ(allowed_cpus(), 1);
}

TEST(workers_follow_the_callers_affinity) {
    meet(2, NULL);
    keep_to_this_cpu();
    meet(3, check_has_one_cpu);
}

TEST(the_count_comes_from_the_call_or_the_environment_or_the_affinity) {
    setenv("WEIGHTCAST_THREADS", "5", 1);
    CHECK_EQ(wcast_threads(), 5);
    wcast_set_threads(3);
    CHECK_EQ(wcast_threads(), 3);
    wcast_set_threads(100000);
    CHECK_EQ(wcast_threads(), WC_MAX_THREADS);
    wcast_set_threads(0);
    CHECK_EQ(wcast_threads(), 5);
    static const char *const unusable[] = {"", "0", "-3", "12 monkeys"};
    for (size_t i = 0; i < sizeof unusable / sizeof *unusable; i++) {
        setenv("WEIGHTCAST_THREADS", unusable[i], 1);
        wcast_set_threads(0);
        CHECK_EQ(wcast_threads(), allowed_cpus() < 8 ? allowed_cpus() : 8);
    }
    keep_to_this_cpu();
    CHECK_EQ(wcast_threads(), 1);
}
