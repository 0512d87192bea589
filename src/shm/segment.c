/* Making, joining and removing segments. The process may be killed after any step, so each leaves a
 * state that the next process can finish or clear. */
#include "shm/segment.h"

#include "base/trace.h"
#include "shm/reclaim.h"
#include "shm/room.h"
#include "shm/roster.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* Fails with WCAST_ERR_NOT_FOUND if the file has been unlinked since it was opened. */
static wcast_status check_linked(const wc_locks *locks, const wc_path *path, bool *empty) {
    struct stat file;
    if (fstat(locks->fd, &file) != 0)
        return wc_fail_errno("cannot examine %s", path->text);
    *empty = file.st_size == 0;
    return file.st_nlink ? WCAST_OK : wc_fail(WCAST_ERR_NOT_FOUND, "%s is gone", path->text);
}

static wcast_status fail_foreign(const wc_path *path) {
    return wc_fail(WCAST_ERR_REFUSED,
                   "%s is not a weightcast segment; remove it or choose another name", path->text);
}

/* The magic is a creator's first write, so a file of ours has it or is empty. */
static wcast_status check_ours(const wc_locks *locks, const wc_path *path) {
    uint64_t magic = 0;
    ssize_t got = pread(locks->fd, &magic, sizeof magic, 0);
    if (got < 0)
        return wc_fail_errno("cannot read %s", path->text);
    return got == 0 || magic == WC_SEGMENT_MAGIC ? WCAST_OK : fail_foreign(path);
}

typedef struct removal {
    size_t segment_length;
    wcast_status status;
} removal;

/* Visits the files that begin with a segment's path. */
static void remove_dependent(const wc_path *path, void *context) {
    removal *progress = context;
    const char *rest = path->text + progress->segment_length;
    if (*rest == WC_DATA_FILE_MARK && unlink(path->text) != 0 && errno != ENOENT)
        progress->status = wc_fail_errno("cannot remove %s", path->text);
    else if (*rest == WC_CHILD_SEGMENT_MARK && !strchr(rest, WC_DATA_FILE_MARK) &&
             progress->status == WCAST_OK)
        wc_segment_collect(path);
}

/* With the lifetime byte held exclusively. The segment goes last, so that whoever finds it after
 * an interrupted removal finds the rest too. */
static wcast_status remove_files(const wc_locks *locks, const wc_path *path) {
    WC_TRY(check_ours(locks, path));
    removal progress = {strlen(path->text), WCAST_OK};
    WC_TRY(wc_path_each(path->text, remove_dependent, &progress));
    WC_TRY(progress.status);
    return unlink(path->text) == 0 ? WCAST_OK : wc_fail_errno("cannot remove %s", path->text);
}

static wcast_status remove_if_unheld(const wc_locks *locks, const wc_path *path) {
    bool empty;
    WC_TRY(wc_lock(locks, WC_BYTE_LIFETIME, WC_EXCLUSIVE));
    WC_TRY(check_linked(locks, path, &empty));
    return remove_files(locks, path);
}

wcast_status wc_segment_collect(const wc_path *path) {
    wc_locks locks;
    WC_TRY(wc_locks_open(&locks, path, false));
    wcast_status status = remove_if_unheld(&locks, path);
    wc_locks_close(&locks);
    return status;
}

static void unlock_and_remove_if_last(wc_segment *segment) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    /* Unlock before trying: two who leave together would otherwise each see the other's lock. */
    wc_lock(&segment->locks, WC_BYTE_LIFETIME, WC_UNHELD);
    remove_if_unheld(&segment->locks, &segment->path);
    wc_locks_close(&segment->locks);
    wc_failure_take(&earlier);
}

/* Holds a segment that others hold. It never locks one that nobody holds, which would bring a
 * dead job's weights back to life. */
static wcast_status hold_live(wc_segment *segment) {
    const wc_locks *locks = &segment->locks;
    wc_hold others = wc_lock_probe(locks, WC_BYTE_LIFETIME);
    if (others == WC_UNHELD)
        WC_TRY(check_ours(locks, &segment->path));
    wcast_status status =
        others == WC_SHARED ? wc_lock(locks, WC_BYTE_LIFETIME, WC_SHARED) : WCAST_ERR_EXISTS;
    if (status == WCAST_ERR_EXISTS)
        return wc_fail(WCAST_ERR_NOT_FOUND, "no live process has %s open", segment->path.text);
    WC_TRY(status);
    bool empty;
    return check_linked(locks, &segment->path, &empty);
}

/* The magic is written before the file gets its size, or a death in between would leave zeros that
 * look like someone else's file. The check of room comes before even that write, which could pass
 * the limit on a file's size. */
static wcast_status initialise(wc_segment *segment, const wc_kind *kind) {
    struct {
        uint64_t magic, layout_version;
        char kind[sizeof kind->name];
    } start = {WC_SEGMENT_MAGIC, WC_LAYOUT_VERSION, ""};
    memcpy(start.kind, kind->name, sizeof start.kind);
    size_t size_bytes = sizeof(wc_segment_header) + kind->body_size_bytes;
    WC_TRY(wc_room_check_file(&segment->path, size_bytes, NULL));
    if (pwrite(segment->locks.fd, &start, sizeof start, 0) != sizeof start)
        return wc_fail_errno("cannot write %s", segment->path.text);
    WC_TRY(wc_room_allocate(segment->locks.fd, &segment->path, size_bytes, NULL));
    return wc_lock(&segment->locks, WC_BYTE_LIFETIME, WC_SHARED); /* now others may join */
}

/* Holds the segment, making it if nobody else holds it. WCAST_ERR_NOT_FOUND asks for a retry. */
static wcast_status hold_or_make(wc_segment *segment, const wc_kind *kind) {
    wcast_status status = wc_lock(&segment->locks, WC_BYTE_LIFETIME, WC_EXCLUSIVE);
    if (status == WCAST_ERR_EXISTS)
        return hold_live(segment);
    WC_TRY(status);
    bool empty;
    WC_TRY(check_linked(&segment->locks, &segment->path, &empty));
    if (empty)
        return initialise(segment, kind);
    WC_TRY(remove_files(&segment->locks, &segment->path));
    return WCAST_ERR_NOT_FOUND;
}

static wcast_status check_size(const wc_segment *segment, size_t body_size_bytes) {
    if (segment->mapping.size_bytes >= sizeof(wc_segment_header) + body_size_bytes)
        return WCAST_OK;
    return wc_fail(WCAST_ERR_REFUSED, "%s is truncated", segment->path.text);
}

static wcast_status map_checked(wc_segment *segment) {
    WC_TRY(wc_file_map(&segment->path, !segment->observes, &segment->mapping));
    /* The first page is readable however short the file is. */
    wc_segment_header *header = (void *)segment->mapping.base;
    if (header->magic != WC_SEGMENT_MAGIC)
        return fail_foreign(&segment->path);
    if (header->layout_version != WC_LAYOUT_VERSION)
        return wc_fail(WCAST_ERR_REFUSED,
                       "%s has layout version %" PRIu64 " and this library has %d; run the same "
                       "release of weightcast in every process",
                       segment->path.text, header->layout_version, WC_LAYOUT_VERSION);
    WC_TRY(check_size(segment, 0));
    segment->header = header;
    segment->body = header + 1;
    return WCAST_OK;
}

wcast_status wc_segment_check_kind(const wc_segment *segment, const wc_kind *kind) {
    if (strncmp(segment->header->kind, kind->name, sizeof kind->name) != 0)
        return wc_fail(WCAST_ERR_REFUSED, "the name belongs to a %.16s, not a %s",
                       segment->header->kind, kind->name);
    return check_size(segment, kind->body_size_bytes);
}

wcast_status wc_segment_check_linked(const wc_segment *segment) {
    bool empty;
    return check_linked(&segment->locks, &segment->path, &empty);
}

static wcast_status map_observed(wc_segment *segment) {
    wcast_status status = map_checked(segment);
    WC_TRY(wc_segment_check_linked(segment));
    return status;
}

wcast_status wc_segment_observe(wc_segment *segment, const wc_path *path) {
    *segment = (wc_segment){.path = *path, .observes = true};
    WC_TRY(wc_locks_open(&segment->locks, path, false));
    bool empty;
    wcast_status status = check_linked(&segment->locks, path, &empty);
    /* Its creator opens it empty, and then locks it exclusively until it has its size. */
    if (status == WCAST_OK &&
        (empty || wc_lock_probe(&segment->locks, WC_BYTE_LIFETIME) == WC_EXCLUSIVE))
        status = wc_fail(WCAST_ERR_NOT_FOUND, "%s is being made or removed", path->text);
    if (status == WCAST_OK)
        status = map_observed(segment);
    if (status != WCAST_OK)
        wc_segment_close(segment);
    return status;
}

static wcast_status hold_once(wc_segment *segment, const wc_kind *kind, bool create) {
    WC_TRY(wc_locks_open(&segment->locks, &segment->path, create));
    wcast_status status = create ? hold_or_make(segment, kind) : hold_live(segment);
    if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND && create)
        unlock_and_remove_if_last(segment);
    else if (status != WCAST_OK)
        wc_locks_close(&segment->locks);
    return status;
}

static wcast_status join(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                         uint32_t participant_kind, bool create, wc_wait *wait) {
    *segment = (wc_segment){.path = *path};
    WC_TRY(wc_trace_start());
    wcast_status status = hold_once(segment, kind, create);
    if (status == WCAST_ERR_NOT_FOUND && create) /* it removed a dead job's files */
        status = hold_once(segment, kind, create);
    while (status == WCAST_ERR_NOT_FOUND && wait) {
        WC_TRY(wc_wait_poll(wait, create ? "another process to finish making or removing it"
                                         : "it to be created"));
        status = hold_once(segment, kind, create);
    }
    WC_TRY(status);
    status = map_checked(segment);
    if (status == WCAST_OK)
        status = wc_segment_check_kind(segment, kind);
    if (status == WCAST_OK)
        status = wc_roster_join(segment, participant_kind);
    if (status != WCAST_OK)
        wc_segment_close(segment);
    return status;
}

wcast_status wc_segment_hold(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                             uint32_t participant_kind, wc_wait *wait) {
    wc_reclaim_if_due(path);
    return join(segment, path, kind, participant_kind, true, wait);
}

wcast_status wc_segment_fail_owned(const wc_segment *segment) {
    uint64_t owner = atomic_load(&segment->header->owner);
    int pid = wc_roster_pid(segment, owner);
    if (wc_roster_is_here(segment, owner))
        return wc_fail(WCAST_ERR_EXISTS,
                       "this process (pid %d) already owns it; first close the object that was "
                       "made earlier, as by a notebook cell's last run, or choose another name",
                       pid);
    return wc_fail(WCAST_ERR_EXISTS,
                   "it exists and its owner (pid %d) lives; choose another name, or attach", pid);
}

wcast_status wc_segment_create(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                               uint32_t participant_kind, wc_wait *wait) {
    WC_TRY(wc_segment_hold(segment, path, kind, participant_kind, wait));
    if (wc_robust_trylock(segment, &segment->header->owner) != WC_ROBUST_BUSY)
        return WCAST_OK;
    wcast_status status = wc_segment_fail_owned(segment);
    wc_segment_close(segment);
    return status;
}

wcast_status wc_segment_open(wc_segment *segment, const wc_path *path, const wc_kind *kind,
                             uint32_t participant_kind, wc_wait *wait) {
    return join(segment, path, kind, participant_kind, false, wait);
}

void wc_segment_close(wc_segment *segment) {
    if (!segment->locks.open)
        return;
    if (segment->entry) {
        wc_robust_unlock(segment, &segment->header->owner);
        wc_roster_leave(segment);
    }
    wc_file_unmap(&segment->mapping);
    if (segment->observes)
        wc_locks_close(&segment->locks);
    else
        unlock_and_remove_if_last(segment);
}

wcast_status wc_file_create_empty(const wc_path *path, int *fd) {
    unlink(path->text); /* a predecessor may have died making it */
    return wc_file_open(path, O_RDWR | O_CREAT | O_EXCL, fd);
}

wcast_status wc_file_allocate(int fd, const wc_path *path, size_t size_bytes, const char *remedy,
                              wc_mapping *mapping) {
    WC_TRY(wc_room_reserve(fd, path, size_bytes, remedy));
    return wc_file_map_descriptor(fd, path, true, mapping);
}

wcast_status wc_file_create(const wc_path *path, size_t size_bytes, const char *remedy,
                            wc_mapping *mapping) {
    int fd;
    wcast_status status = wc_file_create_empty(path, &fd);
    if (status == WCAST_OK) {
        status = wc_file_allocate(fd, path, size_bytes, remedy, mapping);
        close(fd);
    }
    if (status != WCAST_OK)
        unlink(path->text);
    return status;
}

static void remove_unless(const wc_path *path, void *kept) {
    size_t length = strlen(kept);
    if (strncmp(path->text, kept, length) != 0 ||
        (path->text[length] != '\0' && path->text[length] != WC_SIDE_FILE_MARK))
        unlink(path->text);
}

void wc_segment_keep_data_file(const wc_segment *segment, uint64_t serial) {
    wc_path kept = wc_path_data_file(&segment->path, serial);
    /* What cannot be removed now goes with the segment. */
    wc_path_each(wc_path_data_files(&segment->path).text, remove_unless, kept.text);
}
