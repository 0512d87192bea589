/* A store in a folder. It must be right on NFS, so it uses no locks and no mappings. Each request
 * opens the folder anew, which makes an NFS client check what it has cached of the names in it.
 *
 * Nobody can rename on a condition, so a conditional replace goes like this:
 *
 *     1. write the new bytes to a file of a random name in the folder "pending"
 *     2. remove every other such file there
 *     3. read the object, and give up unless it has the expected tag
 *     4. rename the own file over the object, which fails if another writer has removed it
 *
 * Of two writers, one does step 2 after the other's step 1. It either removes the other's file or
 * finds that it has been renamed, and then fails at step 3. So at most one of them succeeds,
 * however long either is stopped. */
#include "remote/store/store.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define PENDING "pending/"
#define PENDING_FORMAT "weightcast-%016" PRIx64

enum { PENDING_LENGTH = sizeof "weightcast-" - 1 + 16 };

static wcast_status fail_call(const char *what) {
    int error = errno;
    wcast_status status = wc_fail_errno("cannot %s", what);
    switch (error) {
    case ENOENT:
        return WCAST_ERR_NOT_FOUND;
    case ESTALE: /* on NFS, it has been replaced or removed during the request */
        return WCAST_ERR_TIMEOUT;
    case ELOOP:
    case EISDIR:
    case ENXIO:
        return WCAST_ERR_REFUSED;
    case EACCES:
    case EPERM:
    case EROFS:
    case ENOTDIR:
    case ENAMETOOLONG:
        return WCAST_ERR_INVALID;
    default:
        return status;
    }
}

static wcast_status open_store(wc_store *store) {
    size_t size_bytes = strlen(store->config.remote) + strlen(store->config.name) + 2;
    store->state = malloc(size_bytes);
    if (!store->state)
        return wc_fail_memory();
    snprintf(store->state, size_bytes, "%s/%s", store->config.remote, store->config.name);
    snprintf(store->shown, sizeof store->shown, "%s", (char *)store->state);
    return WCAST_OK;
}

static void close_store(wc_store *store) {
    free(store->state);
}

enum { FOLDER_FLAGS = O_RDONLY | O_DIRECTORY | O_CLOEXEC };

/* The remote's parent must exist, or a file system that is not mounted would go unnoticed. */
static wcast_status make_log(const wc_store *store) {
    if (*store->config.remote && mkdir(store->config.remote, 0777) != 0 && errno != EEXIST)
        return errno == ENOENT
                   ? wc_fail(
                         WCAST_ERR_INVALID,
                         "the remote's parent does not exist; make or mount the folder above %s",
                         store->config.remote)
                   : fail_call("make the remote's folder");
    if (mkdir(store->state, 0777) != 0 && errno != EEXIST)
        return fail_call("make the log's folder");
    return WCAST_OK;
}

/* Opens the folder in which a key lies, and leaves in *key the name within it. No link is followed
 * inside the log. */
static wcast_status open_folder(const wc_store *store, const char **key, int *folder) {
    *folder = open(store->state, FOLDER_FLAGS);
    if (*folder < 0)
        return fail_call("open the log's folder");
    const char *slash = strchr(*key, '/');
    if (!slash)
        return WCAST_OK;
    char name[WC_MAX_KEY];
    snprintf(name, sizeof name, "%.*s", (int)(slash - *key), *key);
    *key = slash + 1;
    int log = *folder;
    *folder = openat(log, name, FOLDER_FLAGS | O_NOFOLLOW);
    wcast_status status = *folder >= 0 ? WCAST_OK : fail_call("open its folder");
    close(log);
    return status;
}

/* The same, but makes a folder inside the log if there is none. */
static wcast_status open_to_write(const wc_store *store, const char **key, int *folder) {
    const char *whole = *key;
    wcast_status status = open_folder(store, key, folder);
    if (status != WCAST_ERR_NOT_FOUND || *key == whole)
        return status;
    char path[WC_MAX_ADDRESS + WCAST_MAX_NAME + WC_MAX_KEY + 2];
    snprintf(path, sizeof path, "%s/%.*s", (char *)store->state, (int)(*key - whole), whole);
    if (mkdir(path, 0777) != 0 && errno != EEXIST)
        return fail_call("make its folder");
    *key = whole;
    return open_folder(store, key, folder);
}

static wcast_status read_all(int fd, size_t limit_bytes, wc_bytes *bytes) {
    struct stat file;
    if (fstat(fd, &file) != 0)
        return fail_call("examine it");
    if (!S_ISREG(file.st_mode))
        return wc_fail(WCAST_ERR_REFUSED, "it is not a plain file");
    if ((uint64_t)file.st_size > limit_bytes)
        return wc_fail(WCAST_ERR_REFUSED, "it is longer than %zu bytes", limit_bytes);
    size_t size_bytes = (size_t)file.st_size;
    WC_TRY(wc_reserve(bytes->buffer, size_bytes));
    for (bytes->size = 0; bytes->size < size_bytes;) {
        ssize_t got =
            pread(fd, bytes->buffer.at + bytes->size, size_bytes - bytes->size, (off_t)bytes->size);
        if (got == 0)
            break;
        if (got < 0 && errno != EINTR)
            return fail_call("read it");
        bytes->size += got > 0 ? (size_t)got : 0;
    }
    return WCAST_OK;
}

static wcast_status open_object(const wc_store *store, const char *key, int *fd) {
    int folder;
    WC_TRY(open_folder(store, &key, &folder));
    *fd = openat(folder, key, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    wcast_status status = *fd >= 0 ? WCAST_OK : fail_call("open it");
    close(folder);
    return status;
}

static wcast_status get(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                        wc_tag *tag) {
    int fd;
    WC_TRY(open_object(store, key, &fd));
    wcast_status status = read_all(fd, limit_bytes, bytes);
    close(fd);
    if (status == WCAST_OK && tag)
        *tag = wc_tag_of(bytes->buffer.at, bytes->size);
    return status;
}

static wcast_status write_all(int fd, const char *data, size_t size_bytes) {
    for (size_t done = 0; done < size_bytes;) {
        ssize_t written = pwrite(fd, data + done, size_bytes - done, (off_t)done);
        if (written < 0 && errno != EINTR)
            return fail_call("write it");
        done += written > 0 ? (size_t)written : 0;
    }
    return WCAST_OK;
}

/* EINVAL means that the file system cannot sync such a file. */
static wcast_status sync_file(int fd) {
    return fsync(fd) == 0 || errno == EINVAL ? WCAST_OK : fail_call("sync it");
}

/* A file that has the name already is removed and not overwritten, since it may be a link to a file
 * outside the log. NFS may report a full disk only at the close. */
static wcast_status write_file(int folder, const char *name, const void *data, size_t size_bytes,
                               bool syncs) {
    int flags = O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, fd = openat(folder, name, flags, 0666);
    if (fd < 0 && errno == EEXIST && unlinkat(folder, name, 0) == 0)
        fd = openat(folder, name, flags, 0666);
    if (fd < 0)
        return fail_call("create it");
    wcast_status status = write_all(fd, data, size_bytes);
    if (status == WCAST_OK && syncs)
        status = sync_file(fd);
    if (close(fd) != 0 && status == WCAST_OK)
        status = fail_call("write it");
    if (status != WCAST_OK)
        unlinkat(folder, name, 0);
    return status;
}

static wcast_status put(wc_store *store, const char *key, const void *data, size_t size_bytes) {
    int folder;
    WC_TRY(open_to_write(store, &key, &folder));
    wcast_status status = write_file(folder, key, data, size_bytes, false);
    close(folder);
    return status;
}

static wcast_status remove_object(wc_store *store, const char *key) {
    int folder;
    wcast_status status = open_folder(store, &key, &folder);
    if (status == WCAST_OK) {
        status = unlinkat(folder, key, 0) == 0 ? WCAST_OK : fail_call("remove it");
        close(folder);
    }
    return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
}

static wcast_status list(wc_store *store, const char *path, wc_key_visitor *visit, void *context) {
    int fd;
    wcast_status status = open_folder(store, &path, &fd);
    if (status != WCAST_OK)
        return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
    DIR *folder = fdopendir(fd);
    if (!folder) {
        status = fail_call("list it");
        close(fd);
        return status;
    }
    errno = 0;
    for (const struct dirent *entry; (entry = readdir(folder)); errno = 0)
        if (entry->d_type == DT_REG || entry->d_type == DT_UNKNOWN)
            visit(entry->d_name, context);
    status = errno == 0 ? WCAST_OK : fail_call("list it");
    closedir(folder);
    return status;
}

/* A replace under way. */
typedef struct replacement {
    int from, to; /* the folders */
    char name[WC_MAX_KEY + 8];
    int error; /* of step 2 */
} replacement;

static void remove_rival(const char *name, void *context) {
    replacement *own = context;
    if (strlen(name) == PENDING_LENGTH && strncmp(name, own->name, PENDING_LENGTH - 16) == 0 &&
        strcmp(name, own->name) != 0 && unlinkat(own->from, name, 0) != 0 && errno != ENOENT)
        own->error = errno;
}

/* Steps 2 and 3. */
static wcast_status check_condition(wc_store *store, replacement *own, const char *key,
                                    const wc_tag *expected) {
    WC_TRY(list(store, PENDING, remove_rival, own));
    errno = own->error;
    if (errno != 0)
        return fail_call("remove another writer's file");
    wc_bytes bytes = {0};
    wc_tag found = {""};
    wcast_status status = get(store, key, WC_MAX_REPLACED_BYTES, &bytes, &found);
    free(bytes.buffer.at);
    if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND)
        return status;
    if (strcmp(found.text, expected->text) != 0)
        return wc_fail(WCAST_ERR_EXISTS, "another writer has replaced it");
    return WCAST_OK;
}

static wcast_status write_and_rename(wc_store *store, replacement *own, const char *key,
                                     const void *data, size_t size_bytes, const wc_tag *expected) {
    const char *slash = strchr(key, '/');
    WC_TRY(write_file(own->from, own->name, data, size_bytes, !expected && !slash));
    wcast_status status = expected ? check_condition(store, own, key, expected) : WCAST_OK;
    if (status == WCAST_OK && renameat(own->from, own->name, own->to, slash ? slash + 1 : key) != 0)
        status = errno == ENOENT ? wc_fail(WCAST_ERR_TIMEOUT, "another writer is replacing it")
                                 : fail_call("replace it");
    if (status != WCAST_OK)
        unlinkat(own->from, own->name, 0);
    return status;
}

/* Without a condition an object has only one writer, so its temporary file can have a fixed name,
 * and the next writer reuses what a killed one has left. Only a writer that expects no object makes
 * the log's folder, so nothing brings back a log that its user has removed. */
static wcast_status replace(wc_store *store, const char *key, const void *data, size_t size_bytes,
                            wc_tag *tag) {
    replacement own = {.from = -1};
    const char *name = key, *pending = PENDING;
    uint64_t id = 0;
    if (tag && !*tag->text)
        WC_TRY(make_log(store));
    if (tag)
        WC_TRY(wc_random_id(&id));
    WC_TRY(open_to_write(store, &name, &own.to));
    wcast_status status = WCAST_OK;
    if (tag) {
        snprintf(own.name, sizeof own.name, PENDING_FORMAT, id);
        status = open_to_write(store, &pending, &own.from);
    } else {
        snprintf(own.name, sizeof own.name, "%s.new", name);
        own.from = own.to;
    }
    if (status == WCAST_OK)
        status = write_and_rename(store, &own, key, data, size_bytes, tag);
    if (status == WCAST_OK && tag)
        *tag = wc_tag_of(data, size_bytes);
    if (own.from >= 0 && own.from != own.to)
        close(own.from);
    close(own.to);
    return status;
}

static wcast_status sync_and_close(int fd) {
    wcast_status status = sync_file(fd);
    close(fd);
    return status;
}

static wcast_status sync_object(wc_store *store, const char *key) {
    int fd;
    wcast_status status = open_object(store, key, &fd);
    if (status != WCAST_OK)
        return status == WCAST_ERR_NOT_FOUND ? WCAST_OK : status;
    WC_TRY(sync_and_close(fd));
    WC_TRY(open_folder(store, &key, &fd));
    return sync_and_close(fd);
}

const wc_store_kind wc_folder_store = {open_store, close_store,   get,  put,
                                       replace,    remove_object, list, sync_object};
