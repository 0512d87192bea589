/* SIGINT, SIGTERM and SIGHUP as a request to stop. They end every wait, the library's too, so that
 * a command leaves by its ordinary clean-up. */
#ifndef CLI_STOP_H
#define CLI_STOP_H

#include <weightcast/base.h>

/* main() calls this. A child that has not stopped ten seconds after a request is killed. */
bool cli_catch_stop(bool is_child);

/* False, with a message, once a stop has been requested. */
bool cli_may_go_on(void);

/* Ends the process by the signal that was caught, if any, as a calling shell expects. */
void cli_raise_stop(void);

/* The monotonic clock, which all processes of a host share. */
int64_t cli_now_ns(void);

/* Waits until `fd` can be read. Fails after the timeout, or at a request to stop. */
bool cli_await(int fd, int64_t timeout_ns);

/* Returns false, and early, at a request to stop. WCAST_FOREVER waits for one. */
bool cli_sleep(int64_t time_ns);

#endif
