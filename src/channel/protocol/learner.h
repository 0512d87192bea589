/* Whether a channel's learner, meaning all its publishers together, runs, has finished or was lost.
 *
 * The control block's `learner` word counts the publishers that ever arrived, and its lowest bit
 * says that the last one to leave had finished. An arrival clears the bit. A death sets nothing, so
 * no publisher and no bit means lost.
 *
 * A mirror's learner is elsewhere, so its owner passes on what it knows, in the `upstream` word.
 * That holds either a deadline on this host's clock, until which the learner counts as running, or
 * the negative of another state. Once the deadline has passed, or its owner has gone without
 * replacing it, nobody here knows what the learner does, and it is unreachable. The word stays set
 * until a learner takes the mirror over. */
#ifndef WC_CHANNEL_LEARNER_H
#define WC_CHANNEL_LEARNER_H

#include "channel/protocol/participants.h"

/* How far ahead a mirror's deadline is set. */
#define WC_SILENCE_NS (3 * WCAST_SECOND)

/* For a publisher, as the last step of opening. */
void wc_learner_arrive(wc_channel *channel);

/* For a publisher whose last version is visible, before it retires from the roster. */
void wc_learner_finish(wc_channel *channel);

/* Costs one system call. It writes nothing, so the segment may be one that is only observed. */
wcast_learner_state wc_learner_state_of(const wc_channel *channel);

static inline bool wc_channel_is_mirror(const wc_channel *channel) {
    return atomic_load(&channel->control->upstream) != 0;
}

/* Whether a mirror has an owner, or a fetcher that would take an owner's place. */
static inline bool wc_mirror_is_served(const wc_channel *mirror) {
    return wc_owner_alive(&mirror->segment) ||
           wc_roster_any(&mirror->segment, WC_PARTICIPANT_FETCHER);
}

/* For an owner: marks its channel as a mirror whose learner is in that state. Returns whether the
 * learner now runs, and readers may have seen otherwise. */
bool wc_learner_report(wc_channel *mirror, wcast_learner_state state);

/* Moves the deadline on, if the last report was of a running learner. Any of the owner's threads
 * may call it. Returns whether the deadline had passed. */
bool wc_learner_renew(wc_channel *mirror);

/* Reports a running learner with no deadline, for a mirror that its source's owner fills. */
void wc_learner_report_local(wc_channel *mirror);

/* The number of the newest version, or 0 if an earlier learner published that. */
static inline uint64_t wc_learner_newest(const wc_channel *channel) {
    uint64_t version = wc_channel_version(channel);
    return version == atomic_load(&channel->control->inherited) ? 0 : version;
}

static inline uint64_t wc_learner_arrivals(const wc_channel *channel) {
    return atomic_load(&channel->control->learner) >> 1;
}

#endif
