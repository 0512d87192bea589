/* The harness's main(): isolation, children and reporting. */
#include "check.h"

#include <dirent.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SKIPPED = 77, MAX_ENTRIES = 256, HANG_SECONDS = 600 };

static struct entry {
    const char *name;
    void (*test)(void);
    void (*child)(long);
} entries[MAX_ENTRIES];
static int entry_count;
static _Atomic long *flags;

void register_entry(const char *name, void (*test)(void), void (*child)(long)) {
    CHECK(entry_count < MAX_ENTRIES);
    entries[entry_count++] = (struct entry){name, test, child};
}

void fail_at(const char *file, int line, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "%s:%d: ", file, line);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    va_end(arguments);
    fflush(stdout);
    _exit(1);
}

void check_equal(const char *file, int line, const char *what, long long got, long long want) {
    if (got != want)
        fail_at(file, line, "%s is %lld, not %lld", what, got, want);
}

void check_fails(const char *file, int line, const char *what, wcast_status got, wcast_status want,
                 const char *text) {
    if (got != want || !strstr(wcast_last_error(), text))
        fail_at(file, line, "%s gave status %d (%s), not %d with \"%s\"", what, got,
                got ? wcast_last_error() : "success", want, text);
}

void skip(const char *why) {
    printf("skipped: %s\n", why);
    fflush(stdout);
    _exit(SKIPPED);
}

pid_t fork_bound(void) {
    fflush(stdout);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

pid_t spawn_child(const char *name, long argument) {
    char text[32];
    snprintf(text, sizeof text, "%ld", argument);
    pid_t child = fork_bound();
    if (child == 0) {
        execl("/proc/self/exe", name, "--child", name, text, (char *)NULL);
        FAIL("cannot start %s", name);
    }
    return child;
}

void join_child(pid_t child) {
    int status = 0;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(status, 0);
}

void kill_child(pid_t child) {
    int status = 0;
    CHECK_EQ(kill(child, SIGKILL), 0);
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
}

void flag_raise(int flag) {
    atomic_fetch_add(&flags[flag], 1);
}

long flag_value(int flag) {
    return atomic_load(&flags[flag]);
}

void check_children(void) {
    siginfo_t info = {0};
    if (waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0 &&
        info.si_status != 0 && info.si_status != SIGKILL)
        FAIL("child %d has failed", info.si_pid);
}

void flag_await(int flag, long at_least) {
    while (flag_value(flag) < at_least) {
        check_children();
        usleep(200);
    }
}

long setting(const char *name, long otherwise) {
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : otherwise;
}

uint64_t next_random(uint64_t *state) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15U;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9U;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111ebU;
    return bits ^ bits >> 31;
}

/* The descriptor has no fixed number, since a profiler in this process may hold any. */
static void map_flags(void) {
    const char *number = getenv("TEST_FLAGS_FD");
    CHECK(number);
    flags = mmap(NULL, FLAG_COUNT * sizeof *flags, PROT_READ | PROT_WRITE, MAP_SHARED,
                 (int)strtol(number, NULL, 10), 0);
    CHECK(flags != MAP_FAILED);
}

static void create_flags(void) {
    int fd = memfd_create("flags", 0);
    CHECK(fd >= 0 && ftruncate(fd, FLAG_COUNT * sizeof *flags) == 0);
    char number[16];
    snprintf(number, sizeof number, "%d", fd);
    setenv("TEST_FLAGS_FD", number, 1);
    map_flags();
}

/* Removes the folder, and returns how many files were in it. */
static int remove_leftovers(const char *path) {
    int count = 0;
    DIR *folder = opendir(path);
    CHECK(folder);
    for (struct dirent *file; (file = readdir(folder));) {
        if (unlinkat(dirfd(folder), file->d_name, 0) == 0) {
            printf("left behind: %s\n", file->d_name);
            count++;
        }
    }
    closedir(folder);
    rmdir(path);
    return count;
}

/* Returns 0, SKIPPED, or 1 for a failure. */
static int run_test(const struct entry *entry) {
    char path[] = "/dev/shm/wcast-test-XXXXXX";
    CHECK(mkdtemp(path));
    pid_t child = fork_bound();
    if (child == 0) {
        setenv("WEIGHTCAST_DIR", path, 1);
        create_flags();
        alarm(HANG_SECONDS);
        entry->test();
        exit(0);
    }
    int status = 0;
    CHECK_EQ(waitpid(child, &status, 0), child);
    int leftovers = remove_leftovers(path);
    if (WIFSIGNALED(status))
        printf("ended by signal %d\n", WTERMSIG(status));
    if (WIFEXITED(status) && WEXITSTATUS(status) == SKIPPED)
        return SKIPPED;
    return status != 0 || leftovers != 0;
}

static bool is_chosen(const char *name, int count, char **names) {
    for (int i = 0; i < count; i++)
        if (strcmp(names[i], name) == 0)
            return true;
    return count == 0;
}

static int run_child(const char *name, const char *argument) {
    map_flags();
    for (const struct entry *entry = entries; entry < entries + entry_count; entry++) {
        if (entry->child && strcmp(entry->name, name) == 0) {
            entry->child(strtol(argument, NULL, 10));
            return 0;
        }
    }
    FAIL("no child is called %s", name);
}

int main(int argc, char **argv) {
    if (argc == 4 && strcmp(argv[1], "--child") == 0)
        return run_child(argv[2], argv[3]);
    int passed = 0, failed = 0, skipped = 0;
    for (const struct entry *entry = entries; entry < entries + entry_count; entry++) {
        if (!entry->test || !is_chosen(entry->name, argc - 1, argv + 1))
            continue;
        int result = run_test(entry);
        printf("%s %s\n", result == 0 ? "ok  " : result == SKIPPED ? "skip" : "FAIL", entry->name);
        *(result == 0 ? &passed : result == SKIPPED ? &skipped : &failed) += 1;
    }
    printf("%d passed, %d failed, %d skipped\n", passed, failed, skipped);
    if (failed == 0 && passed == 0 && skipped != 0)
        return SKIPPED;
    return failed != 0 || passed == 0;
}
