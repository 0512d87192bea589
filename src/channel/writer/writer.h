/* The publisher's half of the protocol in control.h, for whoever fills slots: a publisher, a
 * mirror or a reducer. It does not know how the bytes get there.
 *
 *     wc_writer_lock      takes the writer lock
 *     wc_writer_claim     takes a slot, adding one if it must
 *     ...                 the caller notes which tensors it modifies, and fills the slot
 *     wc_claim_finish     commits the slot or gives it up; from any thread, in the claims' order
 *     wc_writer_unlock    lets go of the lock, which others can take once every claim has finished
 *
 * Only one publisher has claims at a time, so claiming needs no compare-and-swap. */
#ifndef WC_CHANNEL_WRITER_H
#define WC_CHANNEL_WRITER_H

#include "channel/protocol/arena.h"

typedef struct wc_claim {
    struct wc_writer *writer;
    uint32_t slot;
    wc_memory *memory;     /* the slot's */
    wc_memory *previous;   /* has the version before, or soon will; NULL if a full one is due */
    wcast_version stale;   /* what the slot still holds, or number 0 */
    wcast_version version; /* what it will hold; the caller may change this */
    bool keep;             /* for the caller to set */
    bool is_behind;        /* for a mirror to set: it is older than the head, which stays */
    int64_t claimed_ns;
} wc_claim;

/* How an attached writer tells its user that a take-over has replaced the arena. */
typedef struct wc_client_hooks {
    wcast_status (*enter)(void *context); /* checks a newly opened arena, and starts to use it */
    wcast_status (*leave)(void *context); /* lets go of it; harmless if it has not entered */
    void *context;
} wc_client_hooks;

/* How a writer adds slots in host memory; see growth.c. The writer's mutex guards it. */
typedef struct wc_growth {
    bool is_adding; /* `added` has been begun, and belongs to the slot thread */
    wc_new_slot added;
    bool has_failed;     /* the thread could not add the last one, so a publish adds the next */
    bool was_needless;   /* it added a slot in vain, and no publish has lacked one since */
    wcast_device pinner; /* the GPU that pinned the last version's slot, or the host */
    int64_t pause_ns;    /* before the last publish */
    int64_t due_ns;      /* 0, or when to add a slot if the head is still `due_head` */
    uint64_t due_head;
} wc_growth;

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_writer {
    wc_channel *channel;
    wc_arena arena;
    wc_client_hooks hooks;   /* zeros for an owner, whose arena is never replaced */
    bool observes;           /* it is no part of the learner yet */
    pthread_mutex_t mutex;   /* guards `holds`, and the choosing, adding and removing of slots */
    size_t holds;            /* on the writer lock: open locks and unfinished claims */
    uint64_t newest;         /* the head as it will be when those in flight have committed */
    bool needs_full_version; /* the next version must set every tensor */
    wc_claim claims[WCAST_MAX_SLOTS];

    wc_growth growth;
    bool has_slot_thread; /* the thread of growth.c runs */
    _Atomic bool slot_thread_stops;
    pthread_t slot_thread;

    /* For an owner of device memory. */
    bool saves_last_version; /* on finishing, it leaves its last version in host memory */
    uint64_t copied_to_host; /* a version that the host mirror's readers have already, or 0 */
} wc_writer;

/* Which run a channel's versions belong to. A mirror takes its source's. */
typedef struct wc_numbering {
    uint64_t id, inherited; /* as in the control block */
} wc_numbering;

static inline wc_numbering wc_numbering_of(const wc_channel *channel) {
    return (wc_numbering){atomic_load(&channel->control->id),
                          atomic_load(&channel->control->inherited)};
}

typedef struct wc_writer_config {
    wc_arena_config arena;
    bool resumes;           /* the last owner's newest version counts as this one's own */
    bool yields;            /* it is a fetcher's mirror, which gives way to any other owner */
    bool afresh;            /* the last owner's arena is never reused */
    wc_numbering numbering; /* of a mirror's source; else zeros */

    /* NULL, or is shown the host arena that the last owner left. It may fail the take-over, or
     * change the config so that the arena is reused. */
    wcast_status (*see_previous)(const wc_arena *left, wc_arena_config *config, void *context);

    /* NULL, or adds the caller's own files to a new arena before anyone else can open it. */
    wcast_status (*add_files)(wc_arena *arena, void *context);
    void *context;
} wc_writer_config;

/* owner.c */

/* Fails for a count of slots that wc_writer_create would refuse. */
wcast_status wc_writer_check_slots(uint32_t slot_count);

/* Creates or takes over the channel at `path`. Unless it makes a mirror, it continues the run of a
 * channel that it takes over, but begins a new run, and does not resume, in place of a mirror. */
wcast_status wc_writer_create(wc_writer *writer, const wc_path *path,
                              const wc_writer_config *config, wc_wait *wait);

/* For the owner of a mirror, with no slot claimed: from now on it repeats the versions of that
 * numbering. */
void wc_writer_set_numbering(wc_writer *writer, wc_numbering numbering);

/* Joins as a further publisher. Slots on a GPU are not yet mapped. Fails with WCAST_ERR_INVALID if
 * the channel is a mirror. */
wcast_status wc_writer_attach(wc_writer *writer, const wc_path *path, wc_client_hooks hooks,
                              wc_wait *wait);

/* The same for one that may never publish. Its life and its end say nothing about the learner's
 * until it calls wc_writer_join_learner, which it must do before its first claim. */
wcast_status wc_writer_observe(wc_writer *writer, const wc_path *path, wc_client_hooks hooks,
                               wc_wait *wait);

/* Does nothing for a writer that is part of the learner already. */
wcast_status wc_writer_join_learner(wc_writer *writer);

/* Moves to the current arena, and unmaps the slots that were removed. Fails if the slots were
 * device memory whose owner has gone, or if the channel has become a mirror. Only the writer lock
 * keeps the arena from being replaced again. */
wcast_status wc_writer_follow(wc_writer *writer);

/* Closes the writer, which must have no completion pending. An open claim is left as the writer's
 * death would leave it, and the learner counts as lost unless it has `finished`.
 *
 * Only a finishing owner of device memory can fail here, if it cannot save its last version. In all
 * other cases the thread's error message stays as it is. The writer is closed either way. */
wcast_status wc_writer_close(wc_writer *writer, bool finished);

/* writer.c */

/* On success wc_writer_unlock must follow. An attached writer must call wc_writer_follow next. */
wcast_status wc_writer_lock(wc_writer *writer, wc_wait *wait);
void wc_writer_unlock(wc_writer *writer);

/* Claims a slot. The caller holds the lock and has mapped the arena. If no slot is free and none
 * can be added, it waits for readers as long as `wait` allows. A wait for its own claims in flight
 * has no timeout. */
wcast_status wc_writer_claim(wc_writer *writer, wc_wait *wait, wc_claim **claim);

/* Says that a claim is committed or on its way, so that the next one builds on it. */
void wc_writer_advance(wc_writer *writer, const wc_claim *claim);

void wc_claim_finish(wc_claim *claim, bool commit);

/* A completion that commits, or after a failure gives the slot back. */
wc_completion wc_claim_committer(wc_claim *claim);

/* Lets a kept version go, or fails with WCAST_ERR_NOT_FOUND if it is not kept. The caller holds the
 * lock. */
wcast_status wc_writer_release(wc_writer *writer, uint64_t number);

/* Notes that another process's GPU may have written these slots. If that process has died, its GPU
 * may still be writing them, so for a while a claim would rather add a slot. The caller holds the
 * lock. */
void wc_writer_suspect(wc_writer *writer, uint64_t slots, bool after_death);

/* writer.c, for growth.c */

/* With the mutex: counts one more hold on the writer lock, and takes the lock if it is the first.
 * Returns false, without waiting, if another publisher has the lock. */
bool wc_writer_add_hold(wc_writer *writer);
void wc_writer_drop_hold(wc_writer *writer);

/* Steps 1 to 3 of control.h. */
uint64_t wc_writer_free_slots(const wc_writer *writer);

/* The free slots that no relay is reading, and no dead publisher's GPU may be writing. A claim adds
 * a slot if there are none. */
uint64_t wc_writer_spare_slots(const wc_writer *writer);

/* With the mutex: step 4. Returns false, and leaves no mark, if a reader came first. */
bool wc_writer_mark(wc_writer *writer, uint32_t slot);
void wc_writer_unmark(wc_writer *writer, uint32_t slot);

/* The slots that a dead publisher's GPU may still be writing. */
uint64_t wc_writer_unsafe_slots(const wc_writer *writer);

/* growth.c */

/* Adds a slot, or fails saying why not. The caller holds the writer lock and the mutex, and looks
 * for a slot again after a success: on the host this lets go of the mutex, and returns early if a
 * slot comes free. Only the owner can add device memory, so another writer asks it to, and waits up
 * to `timeout_ns` for the answer. */
wcast_status wc_writer_grow(wc_writer *writer, int64_t timeout_ns);

/* With the mutex, after a commit: if the next publish would find no spare slot, plans to add one
 * before then. The publish began `pause_ns` after the one before had ended, and `pinner` is the GPU
 * that has pinned its slot, or the host. */
void wc_writer_plan_growth(wc_writer *writer, int64_t pause_ns, wcast_device pinner);

/* The slot thread adds slots in host memory, frees idle slots, and adds slots on a GPU for other
 * publishers. It is started only if it could have work. Both calls may be repeated. Starting takes
 * the mutex. Stopping needs every claim to have finished, and cancels an unfinished slot. */
wcast_status wc_slot_thread_start(wc_writer *writer);
void wc_slot_thread_stop(wc_writer *writer);

#endif
