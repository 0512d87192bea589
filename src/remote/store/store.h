/* The storage behind a remote: objects under REMOTE/NAME/, which are read and written whole. A key
 * has only letters, digits, '-' and '.', and may begin with one folder, as in "hosts/1f".
 *
 * Every call blocks, and retries what may be a passing fault until the store's timeout. Its message
 * names the key and the cause, and never a secret. It fails with:
 *
 *     WCAST_ERR_NOT_FOUND      there is no such object
 *     WCAST_ERR_EXISTS         the condition of a replace does not hold
 *     WCAST_ERR_REFUSED        the object is longer than its limit, or is no plain file
 *     WCAST_ERR_INVALID        the address, key or certificate is wrong, or access is denied
 *     WCAST_ERR_TIMEOUT        the server did not answer, or only with faults of its own
 *     WCAST_ERR_INTERRUPTED    `should_stop` said so
 *
 * or with the status of a system call, as for a full disk. A write that fails may still have been
 * made, and a retry of a replace may then fail its own condition. */
#ifndef WC_REMOTE_STORE_H
#define WC_REMOTE_STORE_H

#include "base/util.h"

enum { WC_MAX_KEY = 64, WC_MAX_ADDRESS = 2048, WC_MAX_REPLACED_BYTES = 4 << 20 };

/* A zeroed one is empty. Its room is kept from one use to the next. */
typedef struct wc_bytes {
    WC_ARRAY(uint8_t) buffer;
    size_t size;
} wc_bytes;

/* Tells one state of a replaced object from every other, as an ETag does. The empty one stands for
 * an object that does not exist. */
typedef struct wc_tag {
    char text[128];
} wc_tag;

/* A tag made from an object's bytes, for storage that gives none that can be trusted. */
wc_tag wc_tag_of(const void *data, size_t size_bytes);

typedef void wc_key_visitor(const char *key, void *context);

typedef struct wc_store wc_store;

/* What a kind of storage does. Each function makes one attempt. It fails with WCAST_ERR_TIMEOUT if
 * another is worth making, and gives up once nothing has moved for the store's `stall_ns`. A kind
 * that can only be read has NULL for `put` and all after it. */
typedef struct wc_store_kind {
    /* Checks the address, and sets `state` and `shown`. It sends nothing. */
    wcast_status (*open)(wc_store *store);
    void (*close)(wc_store *store);
    wcast_status (*get)(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                        wc_tag *tag);
    wcast_status (*put)(wc_store *store, const char *key, const void *data, size_t size_bytes);
    wcast_status (*replace)(wc_store *store, const char *key, const void *data, size_t size_bytes,
                            wc_tag *tag);
    wcast_status (*remove)(wc_store *store, const char *key);
    wcast_status (*list)(wc_store *store, const char *folder, wc_key_visitor *visit, void *context);
    wcast_status (*sync)(wc_store *store, const char *key); /* NULL if every write is durable */
} wc_store_kind;

extern const wc_store_kind wc_folder_store, wc_http_store, wc_s3_store;

/* What all connections to one log have in common. */
typedef struct wc_store_config {
    char remote[WC_MAX_ADDRESS]; /* without a slash at its end; a folder's is an absolute path */
    char name[WCAST_MAX_NAME + 1];
    const wc_store_kind *kind;
    int64_t timeout_ns; /* negative for none */

    /* NULL, or is asked at least ten times a second while a call waits, on that call's thread. */
    bool (*should_stop)(void *context);
    void *context;

    /* NULL, or gets the time whenever bytes arrive from a server. Relaxed order will do. */
    _Atomic int64_t *heard_ns;
} wc_store_config;

/* One connection, for one thread at a time. A zeroed one is closed. */
struct wc_store {
    wc_store_config config;
    void *state;      /* the kind's own */
    int64_t stall_ns; /* for the attempt under way */
    char shown[256];  /* the log's address for messages, without any secret */
};

/* Tells the kind of storage from a user's address, and sets every field up to `timeout_ns`. */
wcast_status wc_store_configure(wc_store_config *config, const char *remote, const char *name,
                                int64_t timeout_ns);

/* It sends nothing. After a failure the store is closed. */
wcast_status wc_store_open(wc_store *store, const wc_store_config *config);

/* Harmless on a closed one. Keeps the thread's message. */
void wc_store_close(wc_store *store);

static inline bool wc_store_can_write(const wc_store_config *config) {
    return config->kind->put != NULL;
}

static inline bool wc_store_should_stop(const wc_store *store) {
    return store->config.should_stop && store->config.should_stop(store->config.context);
}

/* Sleeps for that long, unless `should_stop` ends it. */
wcast_status wc_store_pause(const wc_store *store, int64_t pause_ns);

/* Reads an object. With a NULL `tag` it is one that never changes, and a cache may serve it.
 *
 * Otherwise no cache may, and *tag becomes the object's. If *tag is not empty, `bytes` must still
 * hold the state that it stands for, which the store then need not send again. A failure empties
 * *tag. */
wcast_status wc_store_get(wc_store *store, const char *key, size_t limit_bytes, wc_bytes *bytes,
                          wc_tag *tag);

/* Writes an object that nobody reads until this has succeeded. */
wcast_status wc_store_put(wc_store *store, const char *key, const void *data, size_t size_bytes);

/* Writes an object so that readers get either the old bytes or the new. Unless `tag` is NULL, it
 * does so only if the object's tag is *tag, which then becomes the new one. With no tag and
 * no folder in the key, even a loss of power leaves the old bytes or the new. */
wcast_status wc_store_replace(wc_store *store, const char *key, const void *data, size_t size_bytes,
                              wc_tag *tag);

/* Succeeds also if there is no such object. */
wcast_status wc_store_remove(wc_store *store, const char *key);

/* Visits the objects that lie directly in `folder`, which is "" or a name with a slash at its end.
 * The keys lack the folder and may be anyone's, with any bytes but a slash. A retry may visit a key
 * again, and `visit` must not use the store. */
wcast_status wc_store_list(wc_store *store, const char *folder, wc_key_visitor *visit,
                           void *context);

/* Makes an object survive a loss of power. Succeeds also if there is no such object. */
wcast_status wc_store_sync(wc_store *store, const char *key);

#endif
