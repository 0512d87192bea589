/* Starts children and talks to them. Parent and child are linked by a packet socket, and a packet's
 * first byte says whether it is an error. */
#include "cli/support/child.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/support/stop.h"

enum { MESSAGE = 'm', ERROR = 'e', CANNOT_START = 127, STOP_GRACE_MS = 5000 };

static bool send_packet(int link, char kind, const void *bytes, size_t size) {
    struct iovec parts[] = {{&kind, 1}, {(void *)bytes, size}};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = 2};
    return sendmsg(link, &packet, MSG_NOSIGNAL) >= 0;
}

bool cli_send(int link, const void *message, size_t size) {
    return send_packet(link, MESSAGE, message, size) || errno == EPIPE || errno == ECONNRESET ||
           cli_fail_errno("cannot send to another process");
}

bool cli_send_error(void) {
    return send_packet(CLI_PARENT, ERROR, cli_error(), strlen(cli_error()));
}

/* Fails with *closed set if the other side has gone without a word. */
static bool receive_packet(int link, void *message, size_t size, int64_t timeout_ns, bool *closed) {
    char packet[1 + CLI_ERROR_SIZE];
    if (!cli_await(link, timeout_ns))
        return false;
    ssize_t length = recv(link, packet, sizeof packet, 0);
    /* A side that left messages unread is reported once, ahead of what it had sent. */
    if (length < 0 && errno == ECONNRESET)
        length = recv(link, packet, sizeof packet, 0);
    *closed = length == 0;
    if (length <= 0)
        return *closed ? cli_fail("the other process has gone") : cli_fail_errno("cannot receive");
    if (packet[0] == ERROR)
        return cli_fail("%.*s", (int)length - 1, packet + 1);
    if ((size_t)length - 1 != size)
        return cli_fail("got a message of %zd bytes, not %zu", length - 1, size);
    memcpy(message, packet + 1, size);
    return true;
}

bool cli_receive(void *message, size_t size) {
    int type = 0;
    if (getsockopt(CLI_PARENT, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) != 0 ||
        type != SOCK_SEQPACKET)
        return cli_fail("this command is for weightcast's own use; see weightcast --help");
    return receive_packet(CLI_PARENT, message, size, WCAST_FOREVER, &(bool){false});
}

/* The parent may have threads, so only system calls are safe here. */
static _Noreturn void exec_command(const char *command, int link, pid_t parent) {
    signal(SIGTERM, SIG_DFL);
    if (prctl(PR_SET_PDEATHSIG, SIGTERM) == 0 && getppid() == parent &&
        dup2(link, CLI_PARENT) >= 0 && fcntl(CLI_PARENT, F_SETFD, 0) == 0)
        execl("/proc/self/exe", "weightcast", command, (char *)NULL);
    _exit(CANNOT_START);
}

bool cli_child_start(cli_child *child, const cli_command *command, const void *job, size_t size) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return cli_fail_errno("cannot make a link to another process");
    pid_t parent = getpid();
    pid_t pid = fork();
    if (pid == 0)
        exec_command(command->name, ends[1], parent);
    if (pid < 0) {
        cli_set_system_error("cannot start another process");
        close(ends[0]);
    } else {
        *child = (cli_child){pid, ends[0]};
    }
    close(ends[1]);
    return pid > 0 && cli_send(child->link, job, size);
}

static int reap(cli_child *child) {
    int status = 0;
    while (waitpid(child->pid, &status, 0) < 0 && errno == EINTR)
        continue;
    close(child->link);
    *child = (cli_child){0, -1};
    return status;
}

static bool check_exit(int status) {
    if (WIFSIGNALED(status))
        return cli_fail("the process was ended by signal %d (%s)", WTERMSIG(status),
                        strsignal(WTERMSIG(status)));
    if (WEXITSTATUS(status) == CANNOT_START)
        return cli_fail("cannot run /proc/self/exe; is /proc mounted?");
    return status == 0 || cli_fail("the process exited with status %d", WEXITSTATUS(status));
}

bool cli_child_receive(cli_child *child, void *message, size_t size, int64_t timeout_ns) {
    bool closed = false;
    if (receive_packet(child->link, message, size, timeout_ns, &closed))
        return true;
    return closed && check_exit(reap(child)) && cli_fail("the process exited early");
}

bool cli_child_join(cli_child *child, int64_t timeout_ns) {
    bool closed = false;
    if (receive_packet(child->link, &closed, 0, timeout_ns, &closed))
        return cli_fail("got a message where the process should have exited");
    return closed && check_exit(reap(child));
}

void cli_child_stop(cli_child *child) {
    if (child->pid == 0)
        return;
    kill(child->pid, SIGTERM);
    struct pollfd hang_up = {child->link, 0, 0};
    while (poll(&hang_up, 1, STOP_GRACE_MS) < 0 && errno == EINTR)
        continue;
    kill(child->pid, SIGKILL);
    reap(child);
}
