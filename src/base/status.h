/* The per-thread message that goes with a failed status. */
#ifndef WC_BASE_STATUS_H
#define WC_BASE_STATUS_H

#include <weightcast/base.h>

#define WC_MESSAGE_SIZE 1024
#define WC_PRINTF(index) __attribute__((format(printf, index, (index) + 1)))

/* Sets this thread's message. An argument may be wcast_last_error() itself. */
void wc_set_message(const char *format, ...) WC_PRINTF(1);

/* Sets the message and yields the status. A macro, so that analysers see which status it is. */
#define wc_fail(status, ...) (wc_set_message(__VA_ARGS__), (wcast_status)(status))

/* As wc_fail with WCAST_ERR_PEER_LOST, and sets what wcast_peer_finished says. Any other way to set
 * the message, except wc_about, makes that false. */
#define wc_fail_peer(finished, ...)                                                                \
    (wc_set_message(__VA_ARGS__), wc_set_peer_finished(finished), WCAST_ERR_PEER_LOST)
void wc_set_peer_finished(bool finished);

/* As wc_fail, for the call that just set errno, whose text is appended. */
#define wc_fail_errno(...)                                                                         \
    (wc_set_errno_message(__VA_ARGS__) ? WCAST_ERR_NO_MEMORY : WCAST_ERR_SYSTEM)
bool wc_set_errno_message(const char *format, ...) WC_PRINTF(1);

#define wc_fail_memory() wc_fail(WCAST_ERR_NO_MEMORY, "out of memory")

/* Puts `kind "name": ` before the message of a failed status, and yields the status. */
void wc_name_in_message(const char *kind, const char *name);
static inline wcast_status wc_about(wcast_status status, const char *kind, const char *name) {
    if (status != WCAST_OK)
        wc_name_in_message(kind, name);
    return status;
}

/* Passes the thread's message to the warning handler, with `kind "name": ` before it. */
void wc_warn_about(const char *kind, const char *name);

/* Returns from the calling function if `call` fails. */
#define WC_TRY(call)                                                                               \
    do {                                                                                           \
        wcast_status tried = (call);                                                               \
        if (tried != WCAST_OK)                                                                     \
            return tried;                                                                          \
    } while (0)

/* Returns from the calling function unless its pointer arguments are there. */
#define WC_REQUIRE(present)                                                                        \
    WC_TRY((present) ? WCAST_OK                                                                    \
                     : wc_fail(WCAST_ERR_INVALID, "a needed argument is NULL: %s", #present))

/* A failure kept for later: across clean-up that may fail too, or for another thread. */
typedef struct wc_failure {
    wcast_status status;
    bool peer_finished;
    char message[WC_MESSAGE_SIZE];
} wc_failure;

/* Keeps a failed status and this thread's message, unless an earlier one is kept. */
void wc_failure_keep(wc_failure *failure, wcast_status status);

/* Makes the kept failure this thread's and forgets it. WCAST_OK if there is none. */
wcast_status wc_failure_take(wc_failure *failure);

/* Overlays a caller's option struct, which may be NULL or from an older release, on `defaults`.
 * A later release must add its fields past the old size, never in the old padding. */
wcast_status wc_read_options(void *defaults, const void *given);

#endif
