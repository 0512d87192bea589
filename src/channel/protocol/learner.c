/* Records the arrival and the finish of publishers, and tells the learner's state from that. */
#include "channel/protocol/learner.h"

#include "base/clock.h"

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
    if (wc_channel_is_mirror(channel)) {
        if (wc_owned_by(&channel->segment, channel->segment.participant_id))
            wc_learner_report(channel, WCAST_LEARNER_FINISHED);
        return;
    }
    uint64_t word = atomic_load(&channel->control->learner);
    if (!wc_channel_has_unfinished_publisher(channel))
        atomic_compare_exchange_strong(&channel->control->learner, &word, word | FINISHED);
}

/* The clock is read after the exchange, so a reader that found the old deadline passed is never
 * overlooked. */
bool wc_learner_report(wc_channel *mirror, wcast_learner_state state) {
    bool runs = state == WCAST_LEARNER_RUNNING;
    int64_t word = runs ? wc_now_ns() + WC_SILENCE_NS : -(int64_t)state;
    int64_t before = atomic_exchange(&mirror->control->upstream, word);
    bool has_recovered = runs && before <= wc_now_ns();
    if (has_recovered || (!runs && before != word))
        wc_futex_wake(&mirror->control->published);
    return has_recovered;
}

/* If the exchange fails, another thread has just renewed the deadline or replaced it. */
bool wc_learner_renew(wc_channel *mirror) {
    _Atomic int64_t *upstream = &mirror->control->upstream;
    int64_t deadline_ns = atomic_load(upstream);
    return deadline_ns > 0 &&
           atomic_compare_exchange_strong(upstream, &deadline_ns, wc_now_ns() + WC_SILENCE_NS) &&
           deadline_ns <= wc_now_ns();
}

void wc_learner_report_local(wc_channel *mirror) {
    atomic_store(&mirror->control->upstream, INT64_MAX);
}

/* Only the owner counts here, and no publisher that is left from before the channel became a
 * mirror. An owner may report the learner's end and go between the two looks, or a successor come,
 * so silence counts only if the word has stayed the same. */
static bool read_upstream(const wc_channel *channel, wcast_learner_state *state) {
    for (int64_t word; (word = atomic_load(&channel->control->upstream)) != 0;) {
        if (word == -(int64_t)WCAST_LEARNER_FINISHED || word == -(int64_t)WCAST_LEARNER_LOST)
            *state = (wcast_learner_state)-word;
        else if (wc_now_ns() < word && wc_mirror_is_served(channel))
            *state = WCAST_LEARNER_RUNNING;
        else if (atomic_load(&channel->control->upstream) == word)
            *state = WCAST_LEARNER_UNREACHABLE;
        else
            continue;
        return true;
    }
    return false;
}

/* The word is read before and after the search for a live publisher. Otherwise one that arrived in
 * between would clear the bit, and a learner that had finished would be taken for lost. */
wcast_learner_state wc_learner_state_of(const wc_channel *channel) {
    wcast_learner_state state;
    if (read_upstream(channel, &state))
        return state;
    uint64_t arrivals = wc_learner_arrivals(channel);
    if (wc_roster_any(&channel->segment, WC_PARTICIPANT_PUBLISHER))
        return WCAST_LEARNER_RUNNING;
    uint64_t word = atomic_load(&channel->control->learner);
    if (word >> 1 != arrivals)
        return WCAST_LEARNER_RUNNING;
    return word & FINISHED ? WCAST_LEARNER_FINISHED : WCAST_LEARNER_LOST;
}
