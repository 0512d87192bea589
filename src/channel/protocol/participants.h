/* What a channel's participants tell each other through the roster: the slots that each pins, the
 * version that it last read, its route and its role.
 *
 * A query reads one entry after another, so its answer is not of one instant. The dead keep their
 * entries until someone reaps them, and count unless a query says that it asks who lives. That
 * costs a system call for each participant that would otherwise count. */
#ifndef WC_CHANNEL_PARTICIPANTS_H
#define WC_CHANNEL_PARTICIPANTS_H

#include "channel/protocol/channel.h"

/* What a handle says of itself. */

/* Validates a caller's role. NULL is "actor". */
wcast_status wc_role_of(const char *text, wc_role *role);

void wc_channel_set_role(wc_channel *channel, const wc_role *role);
void wc_channel_set_route(wc_channel *channel, wcast_route route);

/* Records a version that it has read. The record only rises within a run, and counts only while
 * that is the channel's run. */
void wc_channel_raise_seen(wc_channel *channel, const wcast_version *version);

/* Its last read has failed. */
void wc_channel_clear_seen(wc_channel *channel);

/* In a mirror: which participant of the channel itself this reader is. */
void wc_channel_set_home(wc_channel *mirror, const wc_channel *home);

/* Pins. Each set of slots has one bit for each. */

uint64_t wc_channel_pins(const wc_channel *channel);
uint64_t wc_channel_revocable_pins(const wc_channel *channel);

/* The slots that readers of the host mirror pin here, to have those versions mirrored. */
uint64_t wc_channel_host_mirror_pins(const wc_channel *channel);

/* Steps 2 and 3 of control.h: the head's slot, the kept slots and the pinned ones. */
uint64_t wc_channel_in_use(const wc_channel *channel);

/* Clears every revocable pin on the slot, so that a relay discards what it read from it. */
void wc_channel_revoke_pins(const wc_channel *channel, uint32_t slot);

/* Reaps dead participants until no slot is pinned only by the dead, and says whether it reaped any.
 * It costs a system call for each of those, and at most two more for each pinned slot. */
bool wc_channel_drop_dead_pins(const wc_channel *channel);

/* Readers and publishers. */

/* How many subscribers with that role have read `version` or a later one. It stops counting at
 * `enough`, and asks who lives only with `probe`. */
size_t wc_channel_count_readers(const wc_channel *channel, const wc_role *role, uint64_t version,
                                size_t enough, bool probe);

/* Whether a live subscriber or relay has yet to read the newest version, or is still reading it.
 * Readers of the host mirror do not count if the version `is_mirrored` there. */
bool wc_channel_head_is_needed(const wc_channel *channel, bool is_mirrored);

/* Whether a live publisher has arrived and not finished. */
bool wc_channel_has_unfinished_publisher(const wc_channel *channel);

/* Owners and fetchers. */

void wc_channel_set_intent(wc_channel *channel, wc_intent intent);

/* Whether a live participant has that intent. */
bool wc_channel_has_intent(const wc_channel *channel, wc_intent intent);

typedef enum wc_owner_kind { WC_OWNER_NONE, WC_OWNER_YIELDS, WC_OWNER_FIRM } wc_owner_kind;
wc_owner_kind wc_channel_owner(const wc_channel *channel);

/* Fails with WCAST_ERR_EXISTS if a learner could not become the owner. */
static inline wcast_status wc_channel_check_free(const wc_channel *channel) {
    return wc_channel_owner(channel) == WC_OWNER_FIRM ? wc_segment_fail_owned(&channel->segment)
                                                      : WCAST_OK;
}

/* For a fetcher: says which remote it reads, and returns false if a live one reads another. */
bool wc_channel_agree_on_remote(wc_channel *channel, uint64_t digest);

/* A private copy of one entry, for reports. */
typedef struct wc_participant {
    uint64_t id, home_id;
    uint32_t kind;
    int pid;
    uint64_t pins, seen;
    wcast_route route;
    wc_role role; /* empty unless it is a subscriber */
    size_t next_index;
} wc_participant;

/* Advances to the next participant, live or dead. Start from a zeroed one. */
bool wc_channel_next_participant(const wc_channel *channel, wc_participant *participant);

#endif
