/* The hosts and the remote of one test. Each is a folder in the test's own WEIGHTCAST_DIR, made at
 * first use and removed at the test's end, which fails if a host has files left. */
#ifndef TESTS_REMOTE_WORLD_H
#define TESTS_REMOTE_WORLD_H

#include "support/memory.h"

#define NAME "policy"
#define MILLISECOND (WCAST_SECOND / 1000)

/* No wait of a test should ever run out. */
#define PATIENCE_NS (60 * WCAST_SECOND)

enum { HOSTS = 6 };

/* For every pusher and fetcher that this process opens. */
extern wcast_remote_options remote_options;

/* Whatever this process opens or spawns from now on is on that host. */
void go_to_host(int host);

/* Removes what killed processes have left there. */
void reclaim_host(int host);

const char *remote_folder(void);

typedef struct file_path {
    char text[400];
} file_path;

/* Of a file in the log's folder. */
file_path log_file(const char *key);

/* The same for a file that no log owns. */
file_path outside_file(const char *name);

/* For a process that does not end by exit(). */
void world_remove(void);

/* Polls until the condition holds. */
#define AWAIT(condition)                                                                           \
    for (int64_t since_ns = 0; !(condition);)                                                      \
    pause_or_fail(&since_ns, __FILE__, __LINE__, #condition)
void pause_or_fail(int64_t *since_ns, const char *file, int line, const char *what);

/* What every version's step must be. */
int64_t digest_of(const wcast_tensor *tensors, size_t count, const char *meta);

/* Fails if any process has seen other bits under that run and number. */
void witness(wcast_version version);

/* The same, and fails unless the bits are those that the step stands for. */
void check_version(wcast_version version, const wcast_tensor *tensors, size_t count,
                   const char *meta);

#endif
