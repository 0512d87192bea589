/* A log's head: the one object that says which versions the log has and who writes it.
 * docs/reference/log-format.md defines the bytes. head.c reads and writes them, path.c finds the
 * cheapest way to a version, and prune.c decides which entries stay. */
#ifndef WC_REMOTE_HEAD_H
#define WC_REMOTE_HEAD_H

#include "remote/store/store.h"

#include <assert.h>
#include <weightcast/remote.h>

#define WC_HEAD_KEY "head"
#define WC_BACKUP_KEY "head.backup"

/* An id is its writer's epoch and a count, so no two objects of a log ever have the same name. */
enum { WC_EPOCH_SHIFT = 40, WC_MAX_EPOCH = (1 << 24) - 1 };

enum {
    WC_MAX_ENTRIES = 32768,
    WC_MAX_ARCHIVED_ENTRIES = 1 << 24,
    WC_MAX_PARTS = 1 << 22, /* of all the entries in a head */
    WC_MAX_TABLE_BYTES = 1 << 28,
    WC_MAX_SILENCE_MS = 600000,
    WC_BEATS_PER_SILENCE = 5
};

enum {
    WC_ENTRY_KEPT = 1,     /* the learner keeps the version */
    WC_ENTRY_WAS_KEPT = 2, /* an earlier learner kept it, and never released it */
    WC_ENTRY_LASTING = 4,  /* a keyframe that stays long enough for a slow host to fetch it */
    WC_ENTRY_STORED_FLAGS = 0xffff,
    WC_ENTRY_AVOIDED = 1 << 16, /* only in memory: no path may use it */
    WC_ENTRY_NEEDED = 1 << 17   /* only in memory: see wc_head_mark_needed */
};

/* A keyframe or a patch. A keyframe with the number 0 has only the table of a run's tensors. */
typedef struct wc_log_entry {
    uint64_t id;
    uint64_t order; /* entries are sorted by this, and then by their numbers */
    uint64_t run, number;
    uint64_t base; /* the number of the version that a patch applies to; 0 for a keyframe */
    int64_t step;
    uint64_t size_bytes; /* of all its parts */
    uint32_t part_count, piece_count;
    uint32_t table_bytes, meta_bytes; /* the first part begins with these two, in this order */
    uint32_t prefix_crc;              /* of the two together */
    uint32_t flags;
} wc_log_entry;
static_assert(sizeof(wc_log_entry) == 80, "as the format says");

enum {
    WC_HEAD_KEEPS_ALL = 1,
    WC_HEAD_HAS_WRITER = 2,    /* its writer has not closed, though it may have died */
    WC_HEAD_AWAITS_READERS = 4 /* the learner waits for readers, so hosts should report at once */
};

typedef struct wc_head_fields {
    char magic[8];
    uint32_t format, entry_count;
    uint64_t log_id;
    uint64_t sequence;    /* rises with every replacement */
    uint64_t writer;      /* random */
    uint64_t host;        /* the id of the writer's host, or 0 */
    uint64_t last_number; /* the highest that any version has had */
    uint64_t kept_by;     /* stands for the slots in which the learner keeps versions */
    uint64_t archive;     /* the id of the newest archive, or 0 */
    uint32_t epoch;       /* counts the log's writers */
    uint32_t silence_ms;
    uint32_t learner; /* a wcast_learner_state */
    uint32_t flags;
} wc_head_fields;
static_assert(sizeof(wc_head_fields) == 88, "as the format says");

/* A zeroed one is empty, and has no log. An archive has the same form. */
typedef struct wc_log_head {
    wc_head_fields is;
    WC_ARRAY(wc_log_entry) entries;
} wc_log_head;

typedef struct wc_key {
    char text[WC_MAX_KEY];
} wc_key;

static inline wcast_version wc_entry_version(const wc_log_entry *entry) {
    return (wcast_version){.number = entry->number, .step = entry->step, .channel_id = entry->run};
}

static inline bool wc_entry_is_of(const wc_log_entry *entry, uint64_t run, uint64_t number) {
    return entry->run == run && entry->number == number;
}

static inline int64_t wc_head_silence_ns(const wc_log_head *head) {
    return head->is.silence_ms * (WCAST_SECOND / 1000);
}

/* NULL if it has no entry. The last may be a table, and no version. */
static inline wc_log_entry *wc_head_last(const wc_log_head *head) {
    return head->is.entry_count ? &head->entries.at[head->is.entry_count - 1] : NULL;
}

/* Whether both are of one log, and `head` was written after `other`. */
static inline bool wc_head_is_later(const wc_log_head *head, const wc_log_head *other) {
    const wc_head_fields *a = &head->is, *b = &other->is;
    return a->log_id == b->log_id &&
           (a->epoch != b->epoch ? a->epoch > b->epoch : a->sequence > b->sequence);
}

/* head.c */

#define WC_ARCHIVE_PART UINT32_MAX

wc_key wc_archive_key(uint64_t log_id, uint64_t id);
wc_key wc_part_key(uint64_t log_id, uint64_t id, uint32_t part);

/* The reverse of both: an archive has the part WC_ARCHIVE_PART. False for every key that neither
 * can give for that log. */
bool wc_parse_part_key(const char *key, uint64_t log_id, uint64_t *id, uint32_t *part);

wcast_status wc_head_encode(const wc_log_head *head, wc_bytes *bytes);

/* The bytes may be anything. A failure leaves the head as it was. */
wcast_status wc_head_decode(wc_log_head *head, const wc_bytes *bytes);

/* Reads the head, or its backup if it is damaged or missing. `bytes` and `tag` are as for
 * wc_store_get, and are the head's own in either case. */
wcast_status wc_head_read(wc_log_head *head, wc_store *store, wc_bytes *bytes, wc_tag *tag);

/* Adds the entries of all its archives. The result cannot be encoded again. Unless `archives` is
 * NULL, it gets an entry for each archive, which has only the id. */
wcast_status wc_head_add_archives(wc_log_head *head, wc_store *store, wc_log_head *archives);

/* Makes `to` the same as `from`. */
wcast_status wc_head_copy(wc_log_head *to, const wc_log_head *from);

/* Puts the entry in its place. With an `order` of 0 that is after all others, unless its run has a
 * version with the same number or a higher one. */
wcast_status wc_head_insert(wc_log_head *head, wc_log_entry entry);

/* The last entry of that version, or NULL. A `run` of 0 stands for any. */
wc_log_entry *wc_head_find(const wc_log_head *head, uint64_t run, uint64_t number);

bool wc_head_has_id(const wc_log_head *head, uint64_t id);

/* The last entry of the newest version, or NULL. */
wc_log_entry *wc_head_newest(const wc_log_head *head);

void wc_head_free(wc_log_head *head);

/* path.c */

enum { WC_MAX_PATH_PATCHES = 512 };

/* The entries that make one version. They point into the head. */
typedef struct wc_log_path {
    wc_log_entry *keyframe; /* NULL if it starts from the version that is held */
    wc_log_entry *patches[WC_MAX_PATH_PATCHES]; /* from the last to the first */
    uint32_t patch_count;
    uint64_t patch_bytes;
} wc_log_path;

static inline uint64_t wc_path_bytes(const wc_log_path *path) {
    return path->patch_bytes + (path->keyframe ? path->keyframe->size_bytes : 0);
}

/* A host that joins should need no more than 32 patches after a keyframe, with no more than half of
 * its bytes. This says whether a path from a keyframe is past that many quarters of either limit.
 */
static inline bool wc_path_is_past(const wc_log_path *path, uint64_t quarters) {
    return path->patch_count > quarters * 8 ||
           8 * path->patch_bytes > quarters * path->keyframe->size_bytes;
}

/* Finds the path with the fewest bytes to the version of `target`, or returns false if there is
 * none. `held` may be NULL. */
bool wc_head_find_path(const wc_log_head *head, const wc_log_entry *target,
                       const wcast_version *held, wc_log_path *path);

/* prune.c */

/* Sets WC_ENTRY_NEEDED on the entries that must stay in the head, and clears it on the others. */
void wc_head_mark_needed(wc_log_head *head);

#endif
