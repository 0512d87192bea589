/* Further processes of this program, and messages to and from them. A child is started by exec,
 * since CUDA does not survive fork, and stops when its parent dies. */
#ifndef CLI_CHILD_H
#define CLI_CHILD_H

#include <sys/types.h>

#include "cli/support/command.h"
#include "cli/support/error.h"

/* A child's end of the link to its parent. */
enum { CLI_PARENT = 0 };

typedef struct cli_child {
    pid_t pid; /* 0 when there is no process */
    int link;
} cli_child;

/* Runs `command`, and sends it `job` as its first message. Call it on the main thread. */
bool cli_child_start(cli_child *child, const cli_command *command, const void *job, size_t size);

/* Receives a message of that size. If the child has failed or died instead, says how. */
bool cli_child_receive(cli_child *child, void *message, size_t size, int64_t timeout_ns);

/* Waits for the child to exit, which it must do with success. */
bool cli_child_join(cli_child *child, int64_t timeout_ns);

/* Ends the child if it is still there, and keeps cli_error() as it is. */
void cli_child_stop(cli_child *child);

/* Sends a message over a child's link, or to CLI_PARENT. Whether the other side still lives is
 * for the next receive to tell. */
bool cli_send(int link, const void *message, size_t size);

/* In a child: receives a message of that size. */
bool cli_receive(void *message, size_t size);

/* In a child: hands cli_error() to the parent. */
bool cli_send_error(void);

#endif
