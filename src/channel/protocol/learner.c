/* Arriving and finishing. */
#include "channel/protocol/learner.h"

enum { FINISHED = 1 };

void wc_learner_arrive(wc_channel *channel) {
    atomic_store(&channel->segment.entry->words[WC_WORD_ARRIVED], 1);
    uint64_t word = atomic_load(&channel->control->learner);
    while (
        !atomic_compare_exchange_weak(&channel->control->learner, &word, (word | FINISHED) + 1)) {
    }
    wc_futex_wake(&channel->control->published);
}

/* Of two that finish together, each unmarks itself before it looks, so at least one sees no other.
 * A publisher that arrives after the look changes the word, and so makes the exchange fail. */
void wc_learner_finish(wc_channel *channel) {
    atomic_store(&channel->segment.entry->words[WC_WORD_ARRIVED], 0);
    uint64_t word = atomic_load(&channel->control->learner);
    if (!wc_channel_has_unfinished_publisher(channel))
        atomic_compare_exchange_strong(&channel->control->learner, &word, word | FINISHED);
}

/* The word is read on both sides of the look, so that an arrival in between is not taken for the
 * loss of the learner before it. */
wc_learner_state wc_learner_state_of(const wc_channel *channel) {
    uint64_t arrivals = wc_learner_arrivals(channel);
    if (wc_roster_any(&channel->segment, WC_PARTICIPANT_PUBLISHER))
        return WC_LEARNER_RUNNING;
    uint64_t word = atomic_load(&channel->control->learner);
    if (word >> 1 != arrivals)
        return WC_LEARNER_RUNNING;
    return word & FINISHED ? WC_LEARNER_FINISHED : WC_LEARNER_LOST;
}
