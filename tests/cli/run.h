/* Runs the command that the environment's TEST_COMMAND names, and keeps what it prints. */
#ifndef TESTS_CLI_RUN_H
#define TESTS_CLI_RUN_H

#include "files.h"

typedef struct process {
    pid_t pid;
    int out_fd, err_fd;
    bool may_warn; /* else a success must leave standard error empty; set it after the start */
    char out[16384], err[16384];
} process;

/* Starts the command with those arguments. It inherits standard input. */
#define START(command, ...)                                                                        \
    start_command(command, (const char *[]){"weightcast", __VA_ARGS__, NULL})
void start_command(process *command, const char **words);

/* Waits until standard output holds a whole line. */
void await_line(process *command);

/* Waits for the end, which must come with that exit status, or for -N by signal N. */
void finish(process *command, int status);

#define RUN(command, status, ...) (START(command, __VA_ARGS__), finish(command, status))

/* Serves a checkpoint as "policy", and returns once it is visible. */
void start_serving(process *server, const char *path);
void stop_serving(process *server);

/* How often `part` is in `text`. */
int occurrences(const char *text, const char *part);

#endif
