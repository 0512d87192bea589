/* Starts the command with its output in anonymous files. */
#include "run.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

void start_command(process *command, const char **words) {
    const char *program = getenv("TEST_COMMAND");
    if (!program)
        FAIL("set TEST_COMMAND to the weightcast command's full path, or run this through ctest");
    *command = (process){.out_fd = memfd_create("out", MFD_CLOEXEC),
                         .err_fd = memfd_create("err", MFD_CLOEXEC)};
    CHECK(command->out_fd >= 0 && command->err_fd >= 0);
    command->pid = fork();
    CHECK(command->pid >= 0);
    if (command->pid > 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    signal(SIGINT, SIG_DFL); /* a test run in the background ignores these */
    signal(SIGHUP, SIG_DFL);
    dup2(command->out_fd, STDOUT_FILENO);
    dup2(command->err_fd, STDERR_FILENO);
    execv(program, (char **)words);
    _exit(127);
}

static void read_output(process *command) {
    CHECK(pread(command->out_fd, command->out, sizeof command->out - 1, 0) >= 0);
    CHECK(pread(command->err_fd, command->err, sizeof command->err - 1, 0) >= 0);
}

void await_line(process *command) {
    while (!strchr(command->out, '\n')) {
        usleep(2000);
        bool has_ended = waitpid(command->pid, NULL, WNOHANG) != 0;
        read_output(command);
        if (has_ended)
            FAIL("the command ended early:\n%s%s", command->out, command->err);
    }
}

void finish(process *command, int status) {
    int raw = 0;
    CHECK_EQ(waitpid(command->pid, &raw, 0), command->pid);
    read_output(command);
    close(command->out_fd);
    close(command->err_fd);
    int got = WIFEXITED(raw) ? WEXITSTATUS(raw) : -WTERMSIG(raw);
    if (got != status || (status == 0 && *command->err && !command->may_warn))
        FAIL("the command ended with %d, wanted %d:\n%s%s", got, status, command->out,
             command->err);
}

int occurrences(const char *text, const char *part) {
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}

void start_serving(process *server, const char *path) {
    START(server, "serve", "policy", path);
    await_line(server);
}

void stop_serving(process *server) {
    CHECK_EQ(kill(server->pid, SIGTERM), 0);
    finish(server, 0);
}
