/* Finding a library and its symbols. No lock is held meanwhile: loading may take a second, and a
 * child forked in that time must be able to load it too. */
#include "base/library.h"

#include <dlfcn.h>
#include <stdatomic.h>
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
    if (!handle)
        return wc_fail(WCAST_ERR_UNAVAILABLE,
                       "cannot open %s (%s); install it, or add its folder to LD_LIBRARY_PATH",
                       library->title, dlerror());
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
