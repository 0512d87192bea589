/* Records the arrival and the finish of publishers, and tells the learner's state from that. */
#include "channel/protocol/learner.h"

enum { FINISHED = 1 };

const char *wcast_learner_state_name(wcast_learner_state state) {
    static const char *const names[] = {"running", "finished", "lost", "unreachable"};
    return (size_t)state < sizeof names / sizeof *names ? names[state] : NULL;
}

void wc_learner_arrive(wc_channel *channel) {
    atomic_store(&channel->segment.entry->words[WC_WORD_ARRIVED], 1);
    uint64_t word = atomic_load(&channel->control->learner);
    while (
        !atomic_compare_exchange_weak(&channel->control->learner, &word, (word | FINISHED) + 1)) {
    }
    wc_futex_wake(&channel->control->published);
}

/* If two publishers finish together, each clears its own flag before it looks for others, so at
 * least one of them finds none. A publisher that arrives after the look changes the word, and so
 * makes the exchange fail. */
void wc_learner_finish(wc_channel *channel) {
    atomic_store(&channel->segment.entry->words[WC_WORD_ARRIVED], 0);
    uint64_t word = atomic_load(&channel->control->learner);
    if (!wc_channel_has_unfinished_publisher(channel))
        atomic_compare_exchange_strong(&channel->control->learner, &word, word | FINISHED);
}

/* The word is read before and after the search for a live publisher. Otherwise one that arrived in
 * between would clear the bit, and a learner that had finished would be taken for lost. */
wcast_learner_state wc_learner_state_of(const wc_channel *channel) {
    uint64_t arrivals = wc_learner_arrivals(channel);
    if (wc_roster_any(&channel->segment, WC_PARTICIPANT_PUBLISHER))
        return WCAST_LEARNER_RUNNING;
    uint64_t word = atomic_load(&channel->control->learner);
    if (word >> 1 != arrivals)
        return WCAST_LEARNER_RUNNING;
    return word & FINISHED ? WCAST_LEARNER_FINISHED : WCAST_LEARNER_LOST;
}
