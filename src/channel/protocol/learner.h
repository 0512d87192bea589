/* Whether a channel's learner, meaning all its publishers together, runs, has finished or was lost.
 *
 * The control block's `learner` word counts the publishers that ever arrived, and its lowest bit
 * says that the last one to leave had finished. An arrival clears the bit. A death sets nothing, so
 * no publisher and no bit means lost. */
#ifndef WC_CHANNEL_LEARNER_H
#define WC_CHANNEL_LEARNER_H

#include "channel/protocol/participants.h"

/* For a publisher, as the last step of opening. */
void wc_learner_arrive(wc_channel *channel);

/* For a publisher whose last version is visible, before it retires from the roster. */
void wc_learner_finish(wc_channel *channel);

/* Costs one system call. */
wcast_learner_state wc_learner_state_of(const wc_channel *channel);

/* The number of the newest version, or 0 if an earlier learner published that. */
static inline uint64_t wc_learner_newest(const wc_channel *channel) {
    uint64_t version = wc_channel_version(channel);
    return version == atomic_load(&channel->control->inherited) ? 0 : version;
}

static inline uint64_t wc_learner_arrivals(const wc_channel *channel) {
    return atomic_load(&channel->control->learner) >> 1;
}

#endif
