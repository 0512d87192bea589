/* Finding an NCCL that pip has installed, on a machine that has no other. */
#include "support/check.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

void *__real_dlopen(const char *file, int flags);
void *__wrap_dlopen(const char *file, int flags);

/* Hides the machine's own, which the loader would find by its bare name. */
void *__wrap_dlopen(const char *file, int flags) {
    return __real_dlopen(file && strcmp(file, "libnccl.so.2") == 0 ? "libnone.so.2" : file, flags);
}

static void shell(const char *command) {
    CHECK_EQ(system(command), 0); /* NOLINT(cert-env33-c): the commands are this file's own */
}

/* Lays out a Python environment at $PREFIX, whose name has characters that patterns use. It is
 * in the build folder, since /dev/shm may forbid running programs. */
static const char *install(void) {
    static char prefix[PATH_MAX];
    snprintf(prefix, sizeof prefix, "%s env [%d]*", NCCL_STAND_IN, getpid());
    setenv("PREFIX", prefix, 1);
    setenv("STAND_IN", NCCL_STAND_IN, 1);
    unsetenv("VIRTUAL_ENV");
    unsetenv("CONDA_PREFIX");
    shell("lib=\"$PREFIX/lib/python3.12/site-packages/nvidia/nccl/lib\" && mkdir -p \"$lib\" && "
          "ln -s \"$STAND_IN\" \"$lib/libnccl.so.2\"");
    return prefix;
}

static void find_through(const char *variable) {
    const char *prefix = install();
    int version = 0;
    CHECK_FAILS(wcast_nccl_version(&version), WCAST_ERR_UNAVAILABLE, "by pip, activate that");
    CHECK(strstr(wcast_last_error(), "libnone.so.2")); /* the loader's reason is kept */
    setenv(variable, prefix, 1);
    CHECK_OK(wcast_nccl_version(&version));
    shell("rm -r \"$PREFIX\"");
}

TEST(it_is_found_in_the_active_environment) {
    find_through("VIRTUAL_ENV");
}

TEST(it_is_found_in_the_active_conda_environment) {
    find_through("CONDA_PREFIX");
}

/* Passes only in a copy of this program that lies in an environment's bin folder. */
CHILD(installed_program) {
    CHECK_OK(wcast_nccl_version(&(int){0}));
}

TEST(it_is_found_in_the_environment_that_holds_the_program) {
    install();
    shell("mkdir \"$PREFIX/bin\" && cp /proc/$PPID/exe \"$PREFIX/bin/program\" && "
          "\"$PREFIX/bin/program\" --child installed_program 0 && rm -r \"$PREFIX\"");
}
