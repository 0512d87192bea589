/* The publisher's half of the protocol in control.h, for whoever fills slots: a publisher, a
 * mirror, a relay. It does not know how the bytes get there.
 *
 *     wc_writer_begin     takes the turn
 *     wc_writer_claim     takes a slot
 *     ...                 stamp it, and fill it or queue its filling
 *     wc_claim_finish     commits or gives it back; from any thread, in the order of the claims
 *     wc_writer_end       lets go of the turn, which passes on once every claim has finished
 *
 * Only one publisher has claims at a time, so claiming needs no compare-and-swap. */
#ifndef WC_CHANNEL_WRITER_H
#define WC_CHANNEL_WRITER_H

#include "channel/arena.h"

typedef struct wc_claim {
    struct wc_writer *writer;
    uint32_t slot;
    uint32_t previous_slot; /* holds the version before, or will by then; may be WC_NO_SLOT */
    wcast_version stale;    /* what the slot still holds, or number 0 */
    wcast_version version;  /* what it becomes: the next number, unless the filler sets another */
    int64_t claimed_ns;
} wc_claim;

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_writer {
    wc_channel *channel;
    wc_arena arena;
    pthread_mutex_t mutex; /* guards `holds`, and so the taking and dropping of the turn */
    size_t holds;          /* begins not ended and claims not finished */
    uint64_t newest;       /* the head as it will be when those in flight have committed */
    bool full_due;         /* the next version must set every tensor */
    wc_claim claims[WCAST_MAX_SLOTS];
} wc_writer;

/* Fails for a count of slots that wc_writer_create would refuse. */
wcast_status wc_writer_check_slots(uint32_t slot_count);

/* Creates or takes over the channel at `path`. A slot count of 0 means the default. */
wcast_status wc_writer_create(wc_writer *writer, const wc_path *path, const wc_layout *layout,
                              wcast_device memory, uint32_t slot_count, wc_wait *wait);

/* The same for an arena that need not be plain. With `resumes`, a version that has outlived the
 * last owner counts as this one's own. */
wcast_status wc_writer_create_for(wc_writer *writer, const wc_path *path, const wc_layout *layout,
                                  wcast_device memory, uint32_t slot_count, wc_arena_use use,
                                  bool resumes, wc_wait *wait);

/* Joins as a further publisher. Slots on a GPU are not yet imported. */
wcast_status wc_writer_attach(wc_writer *writer, const wc_path *path, wc_wait *wait);

/* No completion may be due. An open claim is left as a death would, and so is the channel unless
 * the writer has `finished`. Keeps the thread's message. */
void wc_writer_close(wc_writer *writer, bool finished);

/* On success wc_writer_end must follow. An attached writer must then check that its arena is
 * current and not orphaned; the owner's always is. */
wcast_status wc_writer_begin(wc_writer *writer, wc_wait *wait);
void wc_writer_end(wc_writer *writer);

/* Between begin and end. Waits for readers as `wait` allows, and for its own claims for ever. */
wcast_status wc_writer_claim(wc_writer *writer, wc_wait *wait, wc_claim **claim);

/* Says that a claim is committed or on its way, so that the next one builds on it. */
void wc_writer_advance(wc_writer *writer, const wc_claim *claim);

void wc_claim_finish(wc_claim *claim, bool commit);

/* A completion that commits, or after a failure gives the slot back. */
wc_completion wc_claim_committer(wc_claim *claim);

#endif
