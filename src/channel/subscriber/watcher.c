/* Turns the wakes of channels' futexes into keys in a pipe, with one thread for each futex.
 *
 * The caller's thread arms the futex, and the watcher's thread only hands its address to the
 * kernel. So the subscriber may unmap it at any time, and the worst that follows is an early key.
 */
#include "channel/subscriber/subscriber.h"

#include "base/workers.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>
#include <weightcast/watcher.h>

/* How long a thread waits to be armed again before it ends. */
#define LINGER_NS WCAST_SECOND

typedef struct watch {
    wcast_watcher *watcher;
    struct watch *next;
    uint64_t key;
    wc_wait wait;   /* `armed` is NULL unless a key is owed */
    wc_futex asked; /* wakes the thread when it is armed, and at the close */
} watch;

/* The mutex guards the watches too. The close or the last thread frees it, whichever comes last. */
struct wcast_watcher {
    pthread_mutex_t mutex;
    watch *watches;
    bool is_closed;
    int read_fd, write_fd;
    pid_t process;
};

static void unlock_or_free(wcast_watcher *watcher) {
    bool is_unused = watcher->is_closed && !watcher->watches;
    pthread_mutex_unlock(&watcher->mutex);
    if (!is_unused)
        return;
    int write_fd = watcher->write_fd;
    pthread_mutex_destroy(&watcher->mutex);
    free(watcher);
    close(write_fd);
}

/* Returns whether the watch is armed and the watcher open. It sleeps without the mutex. */
static bool await_arming(watch *self) {
    wcast_watcher *watcher = self->watcher;
    wc_wait linger = wc_wait_for(LINGER_NS);
    for (bool has_time = true; has_time && !self->wait.armed && !watcher->is_closed;) {
        pthread_mutex_unlock(&watcher->mutex);
        has_time = wc_wait_on(&linger, &self->asked, "a subscriber") == WCAST_OK;
        pthread_mutex_lock(&watcher->mutex);
    }
    return self->wait.armed && !watcher->is_closed;
}

/* A request that finds the watch armed adds nothing, since the key is written after that. */
static void *run_watch(void *argument) {
    watch *self = argument;
    wcast_watcher *watcher = self->watcher;
    pthread_mutex_lock(&watcher->mutex);
    while (await_arming(self)) {
        wc_wait wait = self->wait;
        pthread_mutex_unlock(&watcher->mutex);
        wc_wait_on(&wait, wait.armed, "a version");
        pthread_mutex_lock(&watcher->mutex);
        self->wait.armed = NULL;
        pthread_mutex_unlock(&watcher->mutex);
        /* It fails only once the watcher is closed, and this thread takes no SIGPIPE. */
        (void)!write(watcher->write_fd, &self->key, sizeof self->key);
        pthread_mutex_lock(&watcher->mutex);
    }
    watch **link = &watcher->watches;
    while (*link != self)
        link = &(*link)->next;
    *link = self->next;
    free(self);
    unlock_or_free(watcher);
    return NULL;
}

wcast_status wcast_watcher_open(wcast_watcher **watcher) {
    WC_REQUIRE(watcher);
    *watcher = malloc(sizeof **watcher);
    if (!*watcher)
        return wc_fail_memory();
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) {
        wcast_status status = wc_fail_errno("cannot make the pipe for a watcher");
        free(*watcher);
        *watcher = NULL;
        return status;
    }
    **watcher = (wcast_watcher){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                .read_fd = ends[0],
                                .write_fd = ends[1],
                                .process = getpid()};
    return WCAST_OK;
}

int wcast_watcher_fd(const wcast_watcher *watcher) {
    return watcher ? watcher->read_fd : -1;
}

/* The caller holds the mutex. */
static wcast_status find_or_start(wcast_watcher *watcher, uint64_t key, watch **found) {
    for (*found = watcher->watches; *found; *found = (*found)->next)
        if ((*found)->key == key)
            return WCAST_OK;
    watch *fresh = malloc(sizeof *fresh);
    if (!fresh)
        return wc_fail_memory();
    *fresh = (watch){.watcher = watcher, .next = watcher->watches, .key = key};
    pthread_t thread;
    int error = wc_thread_start(&thread, "wcast-watcher", run_watch, fresh);
    if (error != 0) {
        free(fresh);
        errno = error;
        return wc_fail_errno("cannot start the thread that watches it");
    }
    pthread_detach(thread);
    *found = watcher->watches = fresh;
    return WCAST_OK;
}

static wcast_status arm(wcast_watcher *watcher, const wcast_subscriber *subscriber, uint64_t *key) {
    WC_TRY(wc_subscriber_usable(subscriber));
    WC_REQUIRE(watcher && key);
    if (watcher->process != getpid())
        return wc_fail(WCAST_ERR_FORKED, "the watcher was opened before a fork; open a new one");
    const wc_source *source = subscriber->route.source;
    const wc_channel *channel = source ? source->arena.channel : subscriber->home;
    *key = wc_mix_text(atomic_load(&channel->control->id), channel->segment.path.text);
    watch *found = NULL;
    pthread_mutex_lock(&watcher->mutex);
    wcast_status status = find_or_start(watcher, *key, &found);
    if (found && !found->wait.armed) {
        found->wait = wc_wait_firmly();
        wc_wait_on(&found->wait, &channel->control->published, "a version"); /* this only arms */
        wc_futex_wake(&found->asked);
    }
    pthread_mutex_unlock(&watcher->mutex);
    return status;
}

wcast_status wcast_watcher_arm(wcast_watcher *watcher, const wcast_subscriber *subscriber,
                               uint64_t *key) {
    return wc_subscriber_report(subscriber, arm(watcher, subscriber, key));
}

/* A forked child has none of the threads, and one of them may have held the mutex. */
void wcast_watcher_close(wcast_watcher *watcher) {
    if (!watcher || watcher->process != getpid())
        return;
    close(watcher->read_fd);
    pthread_mutex_lock(&watcher->mutex);
    watcher->is_closed = true;
    for (watch *each = watcher->watches; each; each = each->next)
        wc_futex_wake(&each->asked);
    unlock_or_free(watcher);
}
