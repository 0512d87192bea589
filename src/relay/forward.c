/* Getting the ranks ready for a version, and sending it until it has arrived whole. */
#include "relay/forward.h"

#include "base/clock.h"
#include "base/trace.h"

#include <inttypes.h>

/* Whether the mirror can be expected to take a version that builds on the base, without a wait.
 * Rank 0 would have to fill its own mirror before it knew whether the forecast holds. */
static bool looks_ready(const wcast_relay *relay) {
    const wc_writer *writer = &relay->mirror.writer;
    if (!wc_mirror_is_open(&relay->mirror))
        return true;
    wcast_version head = wc_arena_newest(&writer->arena);
    return !wc_relay_is_root(relay) && wc_same_version(&head, &relay->session.newest) &&
           wc_writer_free_slots(writer) != 0;
}

/* Rank 0 packs a chunk only if the last forecast found every rank ready, since the work may be in
 * vain. The whole model must fit in a scratch, where a rank that finds no slot discards it. */
wcast_status wc_relay_forecast(wcast_relay *relay, bool is_next, wc_forecast *forecast,
                               wc_sending *send) {
    const wc_session *session = &relay->session;
    forecast->unready = !looks_ready(relay);
    if (!is_next || forecast->unready || !session->looked_ready || session->newest.number == 0 ||
        wc_relay_source_arena(&relay->source)->layout.size_bytes > WC_RELAY_CHUNK_BYTES)
        return WCAST_OK;
    wc_readiness ranks = {.receivers = session->mirror_count, .on_gpu = session->ranks_on_gpu};
    WC_TRY(wc_transfer_prepare(relay, &ranks, 0, false, send));
    forecast->first = send->chunk;
    send->is_announced = true;
    return WCAST_OK;
}

/* If the slot that looked free cannot be had, the rank refuses the transfer. The next attempt then
 * waits for a slot, or reports what is wrong. */
static void claim_as_forecast(wc_mirror *mirror, uint64_t number) {
    wc_wait wait = wc_wait_for(0);
    if (wc_mirror_is_open(mirror) && wc_mirror_claim(mirror, number, &wait) == WCAST_OK &&
        !mirror->claim->previous)
        wc_mirror_abandon(mirror);
}

/* Claims a slot if this rank's mirror lacks the version, and fills in the rank's message. */
static wcast_status get_ready(wcast_relay *relay, uint64_t number, bool or_later,
                              wc_readiness *ready) {
    wc_mirror *mirror = &relay->mirror;
    ready->on_gpu = relay->options.device != WCAST_HOST;
    if (!wc_mirror_is_open(mirror))
        return WCAST_OK;
    ready->up_to_date =
        or_later ? wc_mirror_newest(mirror) >= number : wc_mirror_has(mirror, number);
    if (ready->up_to_date)
        return WCAST_OK;
    wc_wait wait = wc_wait_for(wc_relay_is_paced(relay) ? 0 : WC_WAIT_SLICE_NS);
    wcast_status status = wc_mirror_claim(mirror, number, &wait);
    if (status == WCAST_ERR_LIMIT)
        return wc_fail(status, "its mirror is too small: %s", wcast_last_error());
    WC_TRY(status);
    ready->receivers = !wc_relay_is_root(relay);
    ready->without_base =
        ready->receivers &&
        !(mirror->claim->previous && wc_same_version(&mirror->head, &relay->session.newest));
    return WCAST_OK;
}

static wcast_status fail_blocked(const wc_readiness *ranks, wc_failure *blockage) {
    if (wc_failure_take(blockage) != WCAST_OK)
        return wc_fail(WCAST_ERR_TIMEOUT, "its mirror holds up every rank: %s", wcast_last_error());
    if (ranks->blocked > 1)
        return wc_fail(WCAST_ERR_TIMEOUT, "readers pin every slot of %" PRId64 " mirrors",
                       ranks->blocked);
    return wc_fail(WCAST_ERR_TIMEOUT, "readers pin every slot of rank %" PRId64 "'s mirror",
                   ranks->blocked_rank);
}

/* Waits until every mirror has a slot. The ranks keep exchanging messages meanwhile, so that one
 * whose readers are slow is not taken for dead. */
static wcast_status await_readiness(wcast_relay *relay, uint64_t number, bool or_later,
                                    wc_readiness *ranks) {
    int64_t started_ns = wc_now_ns(), timeout_ns = relay->options.timeout_ns;
    for (wcast_status status = WCAST_OK;; status = wc_pause(relay)) {
        wc_failure blockage = {0};
        *ranks = (wc_readiness){0};
        if (status == WCAST_OK)
            status = get_ready(relay, number, or_later, ranks);
        if (status == WCAST_ERR_TIMEOUT) {
            wc_failure_keep(&blockage, status);
            ranks->blocked = 1;
            ranks->blocked_rank = relay->session.link.rank;
            ranks->out_of_time = timeout_ns >= 0 && wc_now_ns() - started_ns >= timeout_ns;
        }
        WC_TRY(WC_ALL_REDUCE(relay, ranks->blocked ? WCAST_OK : status, ranks));
        if (!ranks->blocked)
            return WCAST_OK;
        if (ranks->out_of_time)
            return fail_blocked(ranks, &blockage);
    }
}

static void note_arrival(wcast_relay *relay, const wc_chunk_message *outcome) {
    wc_session *session = &relay->session;
    wcast_kept *kept = &session->kept;
    uint64_t number = outcome->version.number;
    if (outcome->is_kept && !wc_kept_has(kept, number) && kept->count < WCAST_MAX_SLOTS)
        kept->versions[kept->count++] = number;
    if (number <= session->newest.number)
        return;
    relay->held = session->newest = outcome->version;
    session->distrusts_base = false;
    if (wc_relay_is_root(relay))
        wc_channel_raise_seen(relay->source.home, &outcome->version);
}

static wcast_status transfer_as_forecast(wcast_relay *relay, uint64_t number, const wc_chunk *first,
                                         wc_sending *send, wc_chunk_message *outcome) {
    if (wc_relay_is_root(relay))
        return wc_transfer_send(send, WCAST_OK, outcome);
    claim_as_forecast(&relay->mirror, number);
    return wc_transfer_receive(relay, first, outcome);
}

/* Rank 0 may send a later version than `number` only if every mirror has claimed a slot. */
static wcast_status transfer_when_ready(wcast_relay *relay, uint64_t number, bool or_later,
                                        bool irrevocable, wc_sending *send,
                                        wc_chunk_message *outcome) {
    wc_readiness ranks;
    WC_TRY(await_readiness(relay, number, or_later, &ranks));
    relay->session.mirror_count = ranks.receivers + ranks.up_to_date;
    relay->session.ranks_on_gpu = ranks.on_gpu;
    if (!wc_relay_is_root(relay))
        return wc_transfer_receive(relay, NULL, outcome);
    number = or_later && !ranks.up_to_date ? 0 : number;
    return wc_transfer_send(send, wc_transfer_prepare(relay, &ranks, number, irrevocable, send),
                            outcome);
}

/* The first attempt reads under a revocable pin. A learner that never pauses would revoke that
 * every time, so the second attempt pins the slot as a reader does. After a refusal, a mirror's
 * base may be damaged, so the ranks go on as if it were missing. */
wcast_status wc_relay_forward(wcast_relay *relay, uint64_t number, bool or_later,
                              const wc_chunk *first, wc_sending *send) {
    WC_RANGE("relay", wc_path_name(&relay->path), number);
    wc_chunk_message outcome = {0};
    bool irrevocable = false;
    do {
        WC_TRY(first ? transfer_as_forecast(relay, number, first, send, &outcome)
                     : transfer_when_ready(relay, number, or_later, irrevocable, send, &outcome));
        first = NULL;
        wc_mirror_abandon(&relay->mirror);
        irrevocable |= outcome.was_overwritten != 0;
        relay->session.distrusts_base |= outcome.refusals && !outcome.was_overwritten;
    } while (outcome.was_overwritten || outcome.refusals);
    note_arrival(relay, &outcome);
    return WCAST_OK;
}
