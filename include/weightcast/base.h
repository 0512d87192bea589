/* Statuses, timeouts and the few settings that belong to no object.
 *
 * Rules for the whole API:
 * - A call that fails returns its status and leaves a message in wcast_last_error(). The library
 *   never prints, exits or aborts.
 * - A handle serves one thread at a time, unless its header says otherwise.
 * - Handles inherited through fork() are dead in the child: using one fails with
 *   WCAST_ERR_FORKED, and closing one does nothing. Only a window lives on, and the tensors of
 *   a host snapshot stay readable (see subscriber.h).
 * - Option structs begin with their size so that they can grow. Start from the _INIT macro, or
 *   pass NULL for the defaults.
 * - A stream is a cudaStream_t passed as void *. NULL is the legacy default stream. */
#ifndef WEIGHTCAST_BASE_H
#define WEIGHTCAST_BASE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The release of these headers. The builds of the library and of the wheel read it from here. */
#define WCAST_VERSION_MAJOR 0
#define WCAST_VERSION_MINOR 2
#define WCAST_VERSION_PATCH 0

/* The same as "MAJOR.MINOR.PATCH". It takes two steps to expand the numbers before quoting them. */
#define WCAST_VERSION_STRING                                                                       \
    WCAST_DOTTED(WCAST_VERSION_MAJOR, WCAST_VERSION_MINOR, WCAST_VERSION_PATCH)
#define WCAST_DOTTED(major, minor, patch) WCAST_DOTTED_LITERALLY(major, minor, patch)
#define WCAST_DOTTED_LITERALLY(major, minor, patch) #major "." #minor "." #patch

#ifdef __cplusplus
#define WCAST_API extern "C" __attribute__((visibility("default")))
#else
#define WCAST_API __attribute__((visibility("default")))
#endif

typedef enum wcast_status {
    WCAST_OK = 0,
    WCAST_ERR_INVALID,     /* a wrong argument, or a call out of order */
    WCAST_ERR_MISMATCH,    /* a tensor's name, shape or dtype is not the object's */
    WCAST_ERR_LIMIT,       /* beyond a stated limit */
    WCAST_ERR_TIMEOUT,     /* the wait ran out */
    WCAST_ERR_INTERRUPTED, /* the thread's interrupt check ended the wait */
    WCAST_ERR_EXISTS,      /* the name has a live owner */
    WCAST_ERR_NOT_FOUND,   /* no live object has the name */
    WCAST_ERR_PEER_LOST,   /* the process that was waited for has died or closed */
    WCAST_ERR_NO_MEMORY,   /* out of private, shared or device memory */
    WCAST_ERR_REFUSED,     /* a file is foreign, damaged, another user's or of another layout */
    WCAST_ERR_UNAVAILABLE, /* this build or machine cannot do it: no driver, no IPC */
    WCAST_ERR_DEVICE,      /* CUDA or one of its libraries failed */
    WCAST_ERR_SYSTEM,      /* a system call failed */
    WCAST_ERR_FORKED,      /* the handle belongs to the parent process */
    WCAST_ERR_REJECTED     /* a batcher's server answered with a failure */
} wcast_status;

#define WCAST_MAX_NAME 160 /* bytes in an object's name; no '/', '@', '#' or control character */
#define WCAST_MAX_PARTICIPANTS 2048 /* open handles on one object, in all processes */
#define WCAST_MAX_SLOTS 64          /* of a channel */
#define WCAST_MAX_META 65536        /* bytes of JSON with one version */
#define WCAST_MAX_ROLE 31           /* bytes in a subscriber's role */

/* The numbers of a channel's kept versions, in rising order. */
typedef struct wcast_kept {
    size_t count;
    uint64_t versions[WCAST_MAX_SLOTS];
} wcast_kept;

typedef struct wcast_remote_options wcast_remote_options; /* see remote.h */

/* Timeouts are nanoseconds. 0 tries once, and any negative value waits for ever. */
#define WCAST_SECOND INT64_C(1000000000)
#define WCAST_FOREVER INT64_C(-1)

/* What this thread's last failed call has to say: the object, the tensor and the remedy. Control
 * characters are escaped. Valid until the thread's next call. */
WCAST_API const char *wcast_last_error(void);

/* After a call of this thread has failed with WCAST_ERR_PEER_LOST: whether that peer closed
 * normally. If it did not, it died or gave up, and a successor may come. */
WCAST_API bool wcast_peer_finished(void);

/* The WCAST_VERSION_STRING of the library that is loaded, which may be later than the headers'. */
WCAST_API const char *wcast_release(void);

/* Makes every wait on this thread call check(context) after a signal, and at least ten times a
 * second. If that returns true, the waiting call fails with WCAST_ERR_INTERRUPTED. NULL removes
 * the check. */
WCAST_API void wcast_set_interrupt_check(bool (*check)(void *context), void *context);

/* Names the function that gets this process's warnings, such as that an actor's learner was lost.
 * It runs on the thread whose call has the warning, and must not use that call's handle. NULL, the
 * default, drops them. */
WCAST_API void wcast_set_warning_handler(void (*handler)(const char *message));

/* Sets how many threads, the caller's included, may share one large host copy. 0 restores the
 * default: WEIGHTCAST_THREADS if set, else a count chosen from the CPU affinity. */
WCAST_API void wcast_set_threads(unsigned count);

/* The count in force. */
WCAST_API unsigned wcast_threads(void);

/* The host kernels in use: "avx512", "skylake" (the same, tuned for those servers), "avx2", "neon"
 * or "portable". WEIGHTCAST_ISA may name another set that the CPU can run. */
WCAST_API const char *wcast_host_isa(void);

#endif
