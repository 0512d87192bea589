/* Finding a library and its symbols. No lock is held meanwhile: loading may take a second, and a
 * child forked in that time must be able to load it too. */
#include "base/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Any other state is the pid of the process in which a thread is loading it. */
enum { UNLOADED = 0, LOADED = -1 };

static void *open_first(const char *const *files, int flags) {
    void *handle = NULL;
    for (; *files && !handle; files++)
        handle = dlopen(*files, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE | flags);
    return handle;
}

/* NVIDIA's wheels put their libraries where the loader does not look: in nvidia/NAME/lib, among the
 * packages of the Python environment at `prefix`. */
static void *open_from_wheel(const char *const *files, const char *prefix) {
    char pattern[2 * PATH_MAX + 256];
    if (!prefix || !*prefix || strlen(prefix) >= PATH_MAX)
        return NULL;
    char *end = pattern;
    for (; *prefix; *end++ = *prefix++)
        if (strchr("*?[\\", *prefix))
            *end++ = '\\';
    void *handle = NULL;
    for (; *files && !handle; files++) {
        glob_t found;
        snprintf(end, 256, "/lib/python3*/*-packages/nvidia/*/lib/%s", *files);
        if (glob(pattern, 0, NULL, &found) == 0)
            handle = open_first((const char *const *)found.gl_pathv, 0);
        globfree(&found);
    }
    return handle;
}

/* Tries the environment into whose bin folder this program was installed, then the active one. */
static void *open_from_pip(const char *const *files) {
    char own[PATH_MAX + sizeof "/.."];
    if (realpath("/proc/self/exe", own))
        memcpy(strrchr(own, '/'), "/..", sizeof "/..");
    else
        *own = '\0';
    const char *prefixes[] = {own, secure_getenv("VIRTUAL_ENV"), secure_getenv("CONDA_PREFIX")};
    void *handle = NULL;
    for (size_t i = 0; i < sizeof prefixes / sizeof *prefixes && !handle; i++)
        handle = open_from_wheel(files, prefixes[i]);
    return handle;
}

static wcast_status resolve(const wc_library *library, void *handle) {
    for (const wc_symbol *symbol = library->symbols; symbol->name; symbol++) {
        void *address = dlsym(handle, symbol->name);
        if (!address)
            return wc_fail(WCAST_ERR_UNAVAILABLE, "this %s lacks %s; install a newer one",
                           library->title, symbol->name);
        memcpy((char *)library->table + symbol->offset, &address, sizeof address);
    }
    return library->check ? library->check() : WCAST_OK;
}

static wcast_status load(const wc_library *library) {
    void *handle = open_first(library->files, RTLD_NOLOAD);
    if (!handle)
        handle = open_first(library->files, 0);
    if (!handle && library->packages)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "cannot open %s (%.255s); install %s", library->title,
                       dlerror(), library->packages);
    char reason[256] = "";
    if (!handle) {
        snprintf(reason, sizeof reason, "%s", dlerror());
        handle = open_from_pip(library->files);
    }
    if (!handle)
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "cannot open %s (%s); install it, or add its folder to LD_LIBRARY_PATH. If "
                       "it came by pip, activate that environment, or look in site-packages/nvidia",
                       library->title, reason);
    wcast_status status = resolve(library, handle);
    dlclose(handle);
    return status;
}

wcast_status wc_library_load(wc_library *library) {
    for (int state; (state = atomic_load(&library->state)) != LOADED;) {
        if (state == getpid() ||
            !atomic_compare_exchange_strong(&library->state, &state, getpid())) {
            usleep(1000);
            continue;
        }
        wcast_status status = load(library);
        atomic_store(&library->state, status == WCAST_OK ? LOADED : UNLOADED);
        return status;
    }
    return WCAST_OK;
}
