/* The one writer of a log. It keeps the head in memory, and replaces the stored one only on the
 * condition that nobody else has. So a writer that has been replaced can commit nothing more, and
 * the parts that it stores are never named.
 *
 * Parts are stored first and the head moves last. Entries leave in the opposite order: first the
 * head drops them, and later the cleaner removes their parts. A kill at any step therefore leaves
 * only objects that no head names, which the next writer's cleaner removes. */
#ifndef WC_REMOTE_WRITER_H
#define WC_REMOTE_WRITER_H

#include "remote/log/connections.h"
#include "remote/log/head.h"

typedef struct wc_part_name {
    uint64_t id;
    uint32_t part;
} wc_part_name;

/* Parts that are to be removed. A zeroed list is empty. */
typedef struct wc_part_list {
    WC_ARRAY(wc_part_name) names;
    size_t count;
} wc_part_list;

/* Must not move while open. A zeroed one may be closed. */
typedef struct wc_log_writer {
    uint64_t log_id;
    _Atomic uint64_t next_id;
    _Atomic bool is_replaced; /* by another writer */
    wc_log_head inherited;    /* the head that it took over; the cleaner changes its entries */

    pthread_mutex_t mutex; /* guards all that follows */
    wc_store store;
    wc_log_head head;
    wc_tag tag;
    wc_bytes bytes;
    bool is_dirty;        /* the head has changes that may not be stored */
    uint64_t changes;     /* counts the commits that were more than a beat */
    int64_t committed_ns; /* when the last commit ended */
    int64_t lasting_ns;   /* when the next keyframe may be made a lasting one */
    wc_part_list leaving; /* dropped from the head in memory */
    wc_part_list unnamed; /* dropped from the stored head too, or never in it */
} wc_log_writer;

/* What a host may know about the writer of a log, and so need not wait to find out. */
typedef struct wc_known_ends {
    uint64_t host;   /* no writer lives on the host with this id; or 0 */
    uint64_t silent; /* the digest of a head that was seen to stay as it is; or 0 */
} wc_known_ends;

/* writer.c */

/* Reads the head, and watches it for as long as its writer may be silent. Fails with
 * WCAST_ERR_EXISTS if that writer lives, and with WCAST_ERR_NOT_FOUND if there is no log. */
wcast_status wc_log_await_end(wc_store *store, wc_log_head *head, wc_bytes *bytes, wc_tag *tag,
                              wc_known_ends *known);

/* Makes the log or takes it over, and says that its learner runs. `known->host` goes in the head.
 * The writer needs closing even if this fails. */
wcast_status wc_log_writer_open(wc_log_writer *writer, const wc_store_config *config,
                                const wcast_remote_options *options, wc_known_ends *known);

static inline uint64_t wc_log_writer_new_id(wc_log_writer *writer) {
    return atomic_fetch_add(&writer->next_id, 1);
}

/* The next four calls need the mutex. The first three change only the head in memory. */

/* Adds an entry whose parts are all stored. */
wcast_status wc_log_writer_add(wc_log_writer *writer, wc_log_entry entry);

/* Says which versions of a run the learner keeps. A new value of `kept_by` means that those which
 * it no longer keeps were lost, and not released. */
void wc_log_writer_keep(wc_log_writer *writer, uint64_t run, uint64_t kept_by,
                        const wcast_kept *kept);

void wc_log_writer_set_learner(wc_log_writer *writer, wcast_learner_state learner);

/* Prunes the head and stores it, even if nothing has changed. After a failure the next commit
 * stores the same changes. Fails with WCAST_ERR_EXISTS once the writer is replaced. */
wcast_status wc_log_writer_commit(wc_log_writer *writer);

wcast_status wc_log_writer_fail_replaced(wc_log_writer *writer);

/* Has the parts of an entry removed that will never be added. It takes the mutex itself. */
void wc_log_writer_discard(wc_log_writer *writer, const wc_log_entry *entry);

void wc_log_writer_close(wc_log_writer *writer);

/* cleaner.c */

/* Makes the writer's commits durable and removes what it has dropped, off the path of new versions.
 * A zeroed one may be closed. */
typedef struct wc_log_cleaner {
    wc_connections connections;
    wc_log_head head, durable; /* as last seen, and as in the backup */
    wc_log_head archives;      /* those that the inherited head names */
    uint64_t changes;          /* the writer's count for the backup */
    wc_part_list waiting;      /* unnamed since the last round */
    wc_part_list due;          /* to be removed now */
    bool has_swept;            /* what earlier writers left has been found */
} wc_log_cleaner;

/* One round. An entry's parts last until the round after the one that finds it dropped, since hosts
 * may just have read the head before. The round that `is_last` leaves none. */
wcast_status wc_log_clean(wc_log_cleaner *cleaner, wc_log_writer *writer, bool is_last);

void wc_log_cleaner_close(wc_log_cleaner *cleaner);

/* Both leave the lists as they were if they fail. The move empties `from`. */
wcast_status wc_part_list_add(wc_part_list *list, const wc_log_entry *entry);
wcast_status wc_part_list_move(wc_part_list *to, wc_part_list *from);

#endif
