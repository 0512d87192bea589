/* The list of pages that show a pinned slot, and the fork handlers that copy them. */
#include "channel/route/fork_copy.h"

#include "shm/room.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static wc_fork_copy *held_pages; /* in a child, only those that it has pinned itself */
static int handlers_error;

void wc_fork_lock(void) {
    pthread_mutex_lock(&mutex);
}

void wc_fork_unlock(void) {
    pthread_mutex_unlock(&mutex);
}

void wc_fork_copy_hold(wc_fork_copy *pages) {
    if (pages->holds++ > 0)
        return;
    pages->next = held_pages;
    pages->link = &held_pages;
    if (held_pages)
        held_pages->link = &pages->next;
    held_pages = pages;
}

static void free_copy(wc_fork_copy *pages) {
    if (pages->copy)
        munmap(pages->copy, pages->size_bytes);
    pages->copy = NULL;
}

void wc_fork_copy_release(wc_fork_copy *pages) {
    if (--pages->holds > 0)
        return;
    free_copy(pages);
    pages->is_lost = false;
    if (!pages->link) /* it was inherited */
        return;
    *pages->link = pages->next;
    if (pages->next)
        pages->next->link = pages->link;
}

/* Only the tensors' own pages take memory. Tied tensors count twice, up to the size of the slot. */
static size_t bytes_needed(const wc_fork_copy *pages) {
    size_t size_bytes = 0;
    for (size_t i = 0; i < pages->count && size_bytes < pages->size_bytes; i++)
        size_bytes += wcast_tensor_size(&pages->tensors[i]);
    return size_bytes < pages->size_bytes ? size_bytes : pages->size_bytes;
}

static wcast_status make_copy(wc_fork_copy *pages) {
    if (pages->copy)
        return WCAST_OK;
    WC_TRY(wc_room_check_private("a private copy of the version", bytes_needed(pages)));
    char *copy =
        mmap(NULL, pages->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED)
        return wc_fail_errno("cannot map %zu bytes for a private copy", pages->size_bytes);
    for (const wcast_tensor *tensor = pages->tensors; tensor < pages->tensors + pages->count;
         tensor++)
        memcpy(copy + ((char *)tensor->data - pages->base), tensor->data,
               wcast_tensor_size(tensor));
    pages->copy = copy;
    return WCAST_OK;
}

/* The addresses are never unmapped, so other threads may read them meanwhile. */
static bool move_copy_in(wc_fork_copy *pages) {
    size_t size_bytes = pages->size_bytes;
    if (!pages->copy || mprotect(pages->copy, size_bytes, PROT_READ) != 0 ||
        mremap(pages->copy, size_bytes, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, pages->base) ==
            MAP_FAILED)
        return false;
    pages->copy = NULL;
    return true;
}

wcast_status wc_fork_copy_install(wc_fork_copy *pages) {
    if (pages->is_lost)
        return wc_fail(WCAST_ERR_NO_MEMORY, "there was no room to copy the version when this "
                                            "process was forked, so its tensors cannot be read");
    WC_TRY(make_copy(pages));
    return move_copy_in(pages) ? WCAST_OK : wc_fail_errno("cannot map a private copy in place");
}

/* The caller of fork has made no call of ours, so its thread's message must stay as it is. */
static void before_fork(void) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    wc_fork_lock();
    for (wc_fork_copy *pages = held_pages; pages; pages = pages->next)
        make_copy(pages);
    wc_failure_take(&earlier);
}

static void in_child(void) {
    for (wc_fork_copy *pages; (pages = held_pages);) {
        held_pages = pages->next;
        pages->link = NULL;
        pages->is_lost = !move_copy_in(pages);
        if (pages->is_lost)
            mprotect(pages->base, pages->size_bytes, PROT_NONE);
        if (pages->in_child)
            pages->in_child(pages->context);
    }
    wc_fork_unlock();
}

/* A holder of the fork lock may take the process lock of shm/locks.c, so a fork must take them in
 * that order too. It does, since these handlers are installed later and so run first. */
static void install_handlers(void) {
    handlers_error = pthread_atfork(before_fork, wc_fork_unlock, in_child);
}

wcast_status wc_fork_copy_start(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    errno = handlers_error;
    return errno ? wc_fail_errno("cannot install the fork handlers") : WCAST_OK;
}
