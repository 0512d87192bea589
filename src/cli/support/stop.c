/* The signal handler, and waits that it can end. */
#include "cli/support/stop.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "cli/support/text.h"

enum { CHILD_GRACE_SECONDS = 10 };

static atomic_int caught; /* the signal; it orders nothing else, so every access is relaxed */
static int wake_fd = -1;  /* any thread may get the signal, so a wait cannot rely on EINTR */
static bool has_grace;

static int caught_signal(void) {
    return atomic_load_explicit(&caught, memory_order_relaxed);
}

static void on_signal(int number) {
    int error = errno;
    if (atomic_exchange_explicit(&caught, number, memory_order_relaxed) == 0 && has_grace)
        alarm(CHILD_GRACE_SECONDS);
    eventfd_write(wake_fd, 1);
    errno = error;
}

static bool is_stop_requested(void *context __attribute__((unused))) {
    return caught_signal() != 0;
}

/* What the caller ignores, as nohup does SIGHUP, stays ignored. */
static void catch_signal(int number, bool even_if_ignored) {
    struct sigaction before, action = {.sa_handler = on_signal};
    sigaction(number, NULL, &before);
    if (even_if_ignored || before.sa_handler != SIG_IGN)
        sigaction(number, &action, NULL);
}

bool cli_catch_stop(bool is_child) {
    has_grace = is_child;
    wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (wake_fd < 0)
        return cli_fail_errno("cannot make an event descriptor");
    /* GCC 12's ThreadSanitizer loses a signal that is caught during a thread's first blocking call,
     * while it sets up its table of pending ones. So make that call before catching any. */
    poll(NULL, 0, 0);
    catch_signal(SIGINT, false);
    catch_signal(SIGHUP, false);
    catch_signal(SIGTERM, is_child);
    /* A closed pipe and a file past `ulimit -f` become errors, which are cleaned up after. */
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGCHLD, SIG_DFL); /* if it were ignored, children would leave no exit status */
    wcast_set_interrupt_check(is_stop_requested, NULL);
    return true;
}

bool cli_may_go_on(void) {
    return caught_signal() == 0 || cli_fail("interrupted");
}

void cli_raise_stop(void) {
    int number = caught_signal();
    if (number == 0)
        return;
    fflush(stdout);
    signal(number, SIG_DFL);
    raise(number);
}

int64_t cli_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * WCAST_SECOND + now.tv_nsec;
}

bool cli_await(int fd, int64_t timeout_ns) {
    int64_t deadline_ns = cli_now_ns() + timeout_ns;
    for (int64_t left_ns = timeout_ns; cli_may_go_on(); left_ns = deadline_ns - cli_now_ns()) {
        if (timeout_ns >= 0 && left_ns < 0)
            return cli_fail("no answer in %s", cli_duration((double)timeout_ns).text);
        struct pollfd fds[] = {{fd, POLLIN, 0}, {wake_fd, POLLIN, 0}};
        struct timespec left = {left_ns / WCAST_SECOND, left_ns % WCAST_SECOND};
        if (ppoll(fds, 2, timeout_ns < 0 ? NULL : &left, NULL) < 0 && errno != EINTR)
            return cli_fail_errno("cannot wait");
        if (fds[0].revents)
            return true;
    }
    return false;
}

bool cli_sleep(int64_t time_ns) {
    cli_await(-1, time_ns);
    return cli_may_go_on();
}
