/* One participant's handle on a channel, and the reader's half of the protocol in control.h. */
#ifndef WC_CHANNEL_CHANNEL_H
#define WC_CHANNEL_CHANNEL_H

#include "base/trace.h"
#include "channel/protocol/control.h"
#include "shm/roster.h"

#include <pthread.h>
#include <string.h>

#define WC_HOST_MIRROR "host" /* the child segment's suffix; a GPU's mirror has that GPU's UUID */

extern const wc_kind wc_channel_kind;

/* It has a reference count, because a snapshot may outlive its subscriber. */
typedef struct wc_channel {
    wc_segment segment;
    wc_control *control;
    const char *name;   /* within the segment's path */
    bool is_subscriber; /* and not a publisher or a relay, which fill mirrors */
    _Atomic size_t references;
    pthread_mutex_t mutex; /* guards the counts and the pins that follow from them */
    struct wc_pin {
        struct wc_channel *channel;
        size_t count;
    } pins[WCAST_MAX_SLOTS];
} wc_channel;

/* Joins a channel, and makes its segment if there is none. It may have no arena yet. */
wcast_status wc_channel_hold(const wc_path *path, uint32_t participant_kind, wc_wait *wait,
                             wc_channel **channel);

/* Joins a channel, waiting until it has an arena. With a NULL wait it fails with
 * WCAST_ERR_NOT_FOUND instead. */
wcast_status wc_channel_open(const wc_path *path, uint32_t participant_kind, wc_wait *wait,
                             wc_channel **channel);

wc_channel *wc_channel_retain(wc_channel *channel);
void wc_channel_release(wc_channel *channel); /* NULL is allowed */

/* Whether it is a mirror that lies beside its source, and so has no mirror of its own. */
static inline bool wc_channel_is_child(const wc_channel *channel) {
    return strchr(channel->name, WC_CHILD_SEGMENT_MARK) != NULL;
}

static inline uint64_t wc_channel_version(const wc_channel *channel) {
    return wc_head_version(atomic_load(&channel->control->head));
}

static inline bool wc_channel_has_writer_lock(const wc_channel *channel) {
    return atomic_load(&channel->control->writer_lock) == channel->segment.participant_id;
}

/* Pins the head's slot and returns it, or WC_NO_SLOT. The slot belongs to whichever arena was
 * current at the time, so check afterwards that the caller's arena still is. */
uint32_t wc_channel_pin(wc_channel *channel);

/* Pins any slot. A publisher may have claimed it just before, so the caller must then check that it
 * still holds the version that is wanted. */
void wc_channel_pin_slot(wc_channel *channel, uint32_t slot);

/* Any thread may unpin. */
void wc_channel_unpin(wc_channel *channel, uint32_t slot);

/* How many pins this handle has on the slot. */
size_t wc_channel_own_pins(wc_channel *channel, uint32_t slot);

/* Step b of control.h, with a revocable pin from the start. */
void wc_channel_pin_revocable(wc_channel *channel, uint32_t slot);

/* Trades a pin for a revocable one, which never makes a publisher wait. A handle has at most one
 * revocable pin on a slot, however often it calls this. */
void wc_channel_make_revocable(wc_channel *channel, uint32_t slot);

/* False if a publisher has taken the slot, so that what was read from it must be discarded. */
bool wc_channel_holds_revocable(wc_channel *channel, uint32_t slot);

void wc_channel_unpin_revocable(wc_channel *channel, uint32_t slot);

/* A completion that unpins. */
wc_completion wc_channel_unpinner(wc_channel *channel, uint32_t slot);

/* Makes subscribers choose their route again. */
void wc_channel_reroute(wc_channel *channel);

/* The same for only those that a mirror on their GPU could serve better. The others are left alone,
 * since to unmap a slot holds up all of a process's work on the GPU. */
void wc_channel_announce_mirror(wc_channel *channel);

#endif
