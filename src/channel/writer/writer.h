/* The publisher's half of the protocol in control.h, for whoever fills slots: a publisher, a
 * mirror, a reducer. It does not know how the bytes get there.
 *
 *     wc_writer_lock     takes the writer lock
 *     wc_writer_claim     takes a slot, adding one if it must
 *     ...                 stamp it, and fill it or queue its filling
 *     wc_claim_finish     commits or gives it back; from any thread, in the order of the claims
 *     wc_writer_unlock       lets go of the writer lock, which passes on once every claim has
 * finished
 *
 * Only one publisher has claims at a time, so claiming needs no compare-and-swap. */
#ifndef WC_CHANNEL_WRITER_H
#define WC_CHANNEL_WRITER_H

#include "channel/protocol/arena.h"

typedef struct wc_claim {
    struct wc_writer *writer;
    uint32_t slot;
    wc_memory *memory;   /* the slot's */
    wc_memory *previous; /* holds the version before, or will by then; NULL if a full one is due */
    wcast_version stale; /* what the slot still holds, or number 0 */
    wcast_version version; /* what it becomes: the next number, unless the filler sets another */
    bool keep;             /* for the filler to set */
    bool is_behind;        /* for a mirror to set: it is older than the head, which stays */
    int64_t claimed_ns;
} wc_claim;

/* Whoever uses an attached writer's arena, which a take-over may replace. */
typedef struct wc_client_hooks {
    wcast_status (*enter)(void *context); /* checks a newly opened arena, and starts to use it */
    wcast_status (*leave)(void *context); /* lets go of it; harmless if it has not entered */
    void *context;
} wc_client_hooks;

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_writer {
    wc_channel *channel;
    wc_arena arena;
    wc_client_hooks hooks;   /* zeros for an owner, whose arena is never replaced */
    pthread_mutex_t mutex;   /* guards `holds`, and the choosing, adding and removing of slots */
    size_t holds;            /* on the writer lock: begins not ended and claims not finished */
    uint64_t newest;         /* the head as it will be when those in flight have committed */
    bool needs_full_version; /* the next version must set every tensor */
    wc_claim claims[WCAST_MAX_SLOTS];

    bool has_slot_thread; /* the thread of growth.c runs */
    _Atomic bool slot_thread_stops;
    pthread_t slot_thread;

    /* For an owner of device memory. */
    bool saves_last_version; /* on finishing, it leaves its last version in host memory */
    uint64_t copied_to_host; /* a version that the host mirror's readers have already, or 0 */
} wc_writer;

/* Whose versions a channel has. */
typedef struct wc_numbering {
    uint64_t id, inherited; /* as in the control block */
} wc_numbering;

static inline wc_numbering wc_numbering_of(const wc_channel *channel) {
    return (wc_numbering){atomic_load(&channel->control->id),
                          atomic_load(&channel->control->inherited)};
}

typedef struct wc_writer_config {
    wc_arena_config arena;
    bool resumes; /* a version that has outlived the last owner counts as this one's own */
    wc_numbering numbering; /* of a mirror's source; else zeros */

    /* NULL, or sees the host arena that the last owner left. It may fail the take-over, or change
     * the config so that the arena is used again. */
    wcast_status (*see_previous)(const wc_arena *left, wc_arena_config *config, void *context);

    /* NULL, or adds the caller's own files to a new arena before anyone else can open it. */
    wcast_status (*add_files)(wc_arena *arena, void *context);
    void *context;
} wc_writer_config;

/* owner.c */

/* Fails for a count of slots that wc_writer_create would refuse. */
wcast_status wc_writer_check_slots(uint32_t slot_count);

/* Creates or takes over the channel at `path`. */
wcast_status wc_writer_create(wc_writer *writer, const wc_path *path,
                              const wc_writer_config *config, wc_wait *wait);

/* For the owner of a mirror, with no slot claimed: from now on it repeats those versions. */
void wc_writer_set_numbering(wc_writer *writer, wc_numbering numbering);

/* Joins as a further publisher. Slots on a GPU are not yet mapped. */
wcast_status wc_writer_attach(wc_writer *writer, const wc_path *path, wc_client_hooks hooks,
                              wc_wait *wait);

/* Moves to the arena in use and unmaps the slots that were given back. Fails if its slots went with
 * their owner. Only the writer lock keeps that arena from being replaced again. */
wcast_status wc_writer_follow(wc_writer *writer);

/* No completion may be due. An open claim is left as a death would, and so is the channel unless
 * the writer has `finished`. Only then can it fail, or change the thread's message: when its last
 * version is lost with its device memory. It is closed either way. */
wcast_status wc_writer_close(wc_writer *writer, bool finished);

/* writer.c */

/* On success wc_writer_unlock must follow. An attached writer must then follow. */
wcast_status wc_writer_lock(wc_writer *writer, wc_wait *wait);
void wc_writer_unlock(wc_writer *writer);

/* Between begin and end, with the arena mapped. Where it can add no slot, it waits for readers as
 * `wait` allows. It waits for its own claims for ever. */
wcast_status wc_writer_claim(wc_writer *writer, wc_wait *wait, wc_claim **claim);

/* Says that a claim is committed or on its way, so that the next one builds on it. */
void wc_writer_advance(wc_writer *writer, const wc_claim *claim);

void wc_claim_finish(wc_claim *claim, bool commit);

/* A completion that commits, or after a failure gives the slot back. */
wc_completion wc_claim_committer(wc_claim *claim);

/* Between begin and end: lets a kept version go. WCAST_ERR_NOT_FOUND if it is not kept. */
wcast_status wc_writer_release(wc_writer *writer, uint64_t number);

/* For the holder of the writer lock: another process's GPU may have written these slots. If that
 * process has died it may still be doing so, and for a while a claim would rather add a slot. */
void wc_writer_suspect(wc_writer *writer, uint64_t slots, bool after_death);

/* writer.c, for growth.c. The first four need the mutex. */

bool wc_writer_add_hold(
    wc_writer *writer); /* takes the writer lock unless it has it; false if another does */
void wc_writer_drop_hold(wc_writer *writer);
bool wc_writer_mark(wc_writer *writer, uint32_t slot); /* step 4; false if a reader came first */
void wc_writer_unmark(wc_writer *writer, uint32_t slot);
uint64_t wc_writer_free_slots(const wc_writer *writer);   /* steps 1 to 3 */
uint64_t wc_writer_unsafe_slots(const wc_writer *writer); /* that a dead one's GPU may be writing */

/* growth.c */

/* With the writer lock and the mutex: adds a slot, or fails saying why not. Only the owner can add
 * device memory, so another writer asks it to, and waits that long for the answer. */
wcast_status wc_writer_grow(wc_writer *writer, int64_t timeout_ns);

/* Starts the thread if there is work for it. Both are harmless twice. */
wcast_status wc_slot_thread_start(wc_writer *writer);
void wc_slot_thread_stop(wc_writer *writer);

#endif
