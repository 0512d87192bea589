/* What push and fetch share: waiting for the library's threads until the learner has finished. */
#ifndef CLI_TRANSFER_H
#define CLI_TRANSFER_H

#include <weightcast/remote.h>

typedef struct cli_transfer {
    const char *verb, *past; /* such as "pushing" and "pushed" */
    const char *channel;
    wcast_status (*wait)(void *object, int64_t timeout_ns, wcast_progress *progress);
    void *object;
} cli_transfer;

/* Calls `wait` until it succeeds or fails, and shows its progress meanwhile. It then prints the
 * last version. */
bool cli_transfer_run(const cli_transfer *transfer, bool as_json);

#endif
