/* The list of cleanups, and the thread that goes through it. */
#include "device/cleanup.h"

#include "base/workers.h"
#include "shm/wait.h"

#include <errno.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>

/* How long an exit waits for a running cleanup, which may itself be waiting for a GPU that
 * hangs. */
enum { EXIT_WAIT_SECONDS = 5 };

/* The mutex is not held while a cleanup runs, since releasing memory may wait for all of a GPU's
 * work. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t run_ended = PTHREAD_COND_INITIALIZER;
static wc_cleanup *cleanups;
static const wc_cleanup *running;
static bool has_stopped;

static sem_t wakeups;
static _Atomic pid_t process; /* that has the thread; a child forked from it cannot use CUDA */

/* Returns whether anything is left. */
static bool run_all(void) {
    bool is_left = false;
    pthread_mutex_lock(&mutex);
    for (const wc_cleanup *each = cleanups; each && !has_stopped; each = each->next) {
        running = each;
        pthread_mutex_unlock(&mutex);
        is_left |= each->run(each->context);
        pthread_mutex_lock(&mutex);
        running = NULL;
        pthread_cond_broadcast(&run_ended);
    }
    pthread_mutex_unlock(&mutex);
    return is_left;
}

static _Noreturn void *clean_up(void *unused) {
    (void)unused;
    for (;;) {
        sem_wait(&wakeups);
        do
            nanosleep(&(struct timespec){.tv_nsec = WC_WAIT_SLICE_NS}, NULL);
        while (run_all());
    }
}

static wcast_status start_thread(void) {
    pthread_t thread;
    sem_init(&wakeups, 0, 0);
    errno = wc_thread_start(&thread, "wcast-cleanup", clean_up, NULL);
    if (errno != 0)
        return wc_fail_errno("cannot start the cleanup thread");
    pthread_detach(thread);
    atomic_store(&process, getpid());
    return WCAST_OK;
}

wcast_status wc_cleanup_add(wc_cleanup *cleanup, bool (*run)(void *context), void *context) {
    pthread_mutex_lock(&mutex);
    wcast_status status = atomic_load(&process) ? WCAST_OK : start_thread();
    if (status == WCAST_OK && !cleanup->run) {
        *cleanup = (wc_cleanup){run, context, cleanups};
        cleanups = cleanup;
        wc_cleanup_wake();
    }
    pthread_mutex_unlock(&mutex);
    return status;
}

void wc_cleanup_remove(wc_cleanup *cleanup) {
    if (!cleanup->run)
        return;
    pthread_mutex_lock(&mutex);
    while (running == cleanup)
        pthread_cond_wait(&run_ended, &mutex);
    wc_cleanup **link = &cleanups;
    while (*link != cleanup)
        link = &(*link)->next;
    *link = cleanup->next;
    *cleanup = (wc_cleanup){0};
    pthread_mutex_unlock(&mutex);
}

void wc_cleanup_wake(void) {
    if (atomic_load(&process))
        sem_post(&wakeups);
}

void wc_cleanup_stop(void) {
    if (atomic_load(&process) != getpid()) /* in a child the mutex may be locked for good */
        return;
    struct timespec deadline = {.tv_sec = time(NULL) + EXIT_WAIT_SECONDS};
    pthread_mutex_lock(&mutex);
    has_stopped = true;
    while (running && pthread_cond_timedwait(&run_ended, &mutex, &deadline) == 0) {
    }
    pthread_mutex_unlock(&mutex);
}
