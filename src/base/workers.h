/* The library's threads: how each is started, and the pool that shares large loops. */
#ifndef WC_BASE_WORKERS_H
#define WC_BASE_WORKERS_H

#include <pthread.h>
#include <weightcast/base.h>

#define WC_MAX_THREADS 64

/* Starts a joinable thread that takes none of the application's signals. Linux keeps 15 bytes of
 * the name. Returns 0 or an errno value. */
int wc_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument);

typedef void wc_task_function(void *context, uint32_t index);

/* Calls task(context, i) once for each i below `count`, on at most `threads` threads, the caller's
 * included, and returns when all have returned. It cannot fail: if the pool is busy or threads
 * cannot be had, the caller does the work alone. Workers run on the caller's CPUs. */
void wc_parallel_for(uint32_t count, unsigned threads, wc_task_function *task, void *context);

#endif
