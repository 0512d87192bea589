/* Byte locks, and the list of descriptors that a forked child must close. */
#include "shm/locks.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t process_mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t handlers_once = PTHREAD_ONCE_INIT;
static int handlers_error;
static wc_locks *open_locks;

static void before_fork(void) {
    pthread_mutex_lock(&process_mutex);
}

static void in_child(void) {
    for (wc_locks *locks = open_locks; locks; locks = locks->next) {
        close(locks->fd);
        locks->open = false;
    }
    open_locks = NULL;
    wc_process_unlock();
}

static void install_handlers(void) {
    handlers_error = pthread_atfork(before_fork, wc_process_unlock, in_child);
}

void wc_process_lock(void) {
    pthread_once(&handlers_once, install_handlers);
    pthread_mutex_lock(&process_mutex);
}

void wc_process_unlock(void) {
    pthread_mutex_unlock(&process_mutex);
}

wcast_status wc_locks_open(wc_locks *locks, const wc_path *path, bool create) {
    wc_process_lock(); /* so that no fork falls between the open and the listing */
    wcast_status status = handlers_error
                              ? wc_fail_memory()
                              : wc_file_open(path, O_RDWR | (create ? O_CREAT : 0), &locks->fd);
    locks->open = status == WCAST_OK;
    if (locks->open) {
        locks->next = open_locks;
        locks->link = &open_locks;
        if (open_locks)
            open_locks->link = &locks->next;
        open_locks = locks;
    }
    wc_process_unlock();
    return status;
}

void wc_locks_close(wc_locks *locks) {
    if (!locks->open)
        return;
    /* A child between vfork and exec shares the description, and a close alone would not unlock. */
    struct flock everything = {.l_type = F_UNLCK};
    fcntl(locks->fd, F_OFD_SETLK, &everything);
    wc_process_lock();
    *locks->link = locks->next;
    if (locks->next)
        locks->next->link = locks->link;
    close(locks->fd);
    locks->open = false;
    wc_process_unlock();
}

static struct flock request(uint64_t byte, wc_hold hold) {
    static const short types[] = {
        [WC_UNHELD] = F_UNLCK, [WC_SHARED] = F_RDLCK, [WC_EXCLUSIVE] = F_WRLCK};
    return (struct flock){.l_type = types[hold], .l_start = (off_t)byte, .l_len = 1};
}

wcast_status wc_lock(const wc_locks *locks, uint64_t byte, wc_hold hold) {
    struct flock lock = request(byte, hold);
    if (fcntl(locks->fd, F_OFD_SETLK, &lock) == 0)
        return WCAST_OK;
    if (errno == EAGAIN || errno == EACCES)
        return WCAST_ERR_EXISTS;
    return wc_fail_errno("cannot take a file lock in the shared-memory folder");
}

wc_hold wc_lock_probe(const wc_locks *locks, uint64_t byte) {
    struct flock lock = request(byte, WC_EXCLUSIVE);
    if (fcntl(locks->fd, F_OFD_GETLK, &lock) != 0 || lock.l_type == F_WRLCK)
        return WC_EXCLUSIVE;
    return lock.l_type == F_RDLCK ? WC_SHARED : WC_UNHELD;
}

static bool is_same_file(const wc_locks *a, const wc_locks *b) {
    struct stat first, second;
    return fstat(a->fd, &first) == 0 && fstat(b->fd, &second) == 0 &&
           first.st_dev == second.st_dev && first.st_ino == second.st_ino;
}

/* The holder's descriptor is the only one to which the byte looks free. */
bool wc_lock_is_here(const wc_locks *locks, uint64_t byte) {
    bool looks_free = false;
    wc_process_lock();
    for (const wc_locks *other = open_locks; other && !looks_free; other = other->next)
        looks_free = is_same_file(other, locks) && wc_lock_probe(other, byte) == WC_UNHELD;
    wc_process_unlock();
    return looks_free && wc_lock_probe(locks, byte) != WC_UNHELD;
}
