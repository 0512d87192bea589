/* The test harness. Each TEST runs in a process of its own with an empty WEIGHTCAST_DIR, and fails
 * if it leaves a file there. `program [NAME...]` runs the named tests, or all. */
#ifndef TESTS_CHECK_H
#define TESTS_CHECK_H

#include <string.h>
#include <sys/types.h>
#include <weightcast/weightcast.h>

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
enum { SANITIZED = 1 };
#elif defined(__has_feature)
enum { SANITIZED = __has_feature(address_sanitizer) || __has_feature(thread_sanitizer) };
#else
enum { SANITIZED = 0 };
#endif

void register_entry(const char *name, void (*test)(void), void (*child)(long));
_Noreturn void fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void register_##name(void) {                               \
        register_entry(#name, name, NULL);                                                         \
    }                                                                                              \
    static void name(void)

/* A function for SPAWN to run in another process, with a long called `argument`. */
#define CHILD(name)                                                                                \
    static void name(long);                                                                        \
    __attribute__((constructor)) static void register_##name(void) {                               \
        register_entry(#name, NULL, name);                                                         \
    }                                                                                              \
    static void name(long argument __attribute__((unused)))

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s", #condition))
#define CHECK_OK(call) ((call) == WCAST_OK ? (void)0 : FAIL("%s: %s", #call, wcast_last_error()))
#define CHECK_EQ(got, want)                                                                        \
    check_equal(__FILE__, __LINE__, #got, (long long)(got), (long long)(want))
/* The call fails with that status, and its message contains `text`. */
#define CHECK_FAILS(call, status, text) check_fails(__FILE__, __LINE__, #call, call, status, text)

void check_equal(const char *file, int line, const char *what, long long got, long long want);
void check_fails(const char *file, int line, const char *what, wcast_status got, wcast_status want,
                 const char *text);

/* Ends the test as skipped. A program whose tests all skip exits with 77. */
_Noreturn void skip(const char *why);

/* Starts a CHILD by fork and exec, so that it may use CUDA. It dies with its parent. */
#define SPAWN(name, argument) ((void)(name), spawn_child(#name, argument))
pid_t spawn_child(const char *name, long argument);

/* A plain fork whose child dies with its parent. */
pid_t fork_bound(void);

/* Waits for a child, which must succeed. */
void join_child(pid_t child);

/* Fails if a child has, which would otherwise leave the test waiting for ever. */
void check_children(void);

/* Sends SIGKILL and waits until the child is gone. */
void kill_child(pid_t child);

/* Counters that a test and its children share, all 0 at first, to put their steps in order. */
enum { FLAG_COUNT = 64 };
void flag_raise(int flag);
long flag_value(int flag);
void flag_await(int flag, long at_least);

/* A number from the environment. */
long setting(const char *name, long otherwise);

/* A seeded generator (splitmix64). */
uint64_t next_random(uint64_t *state);

#endif
