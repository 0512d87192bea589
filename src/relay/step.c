/* What the ranks say to each other, whatever the link. A step is
 *
 *     vote        rank 0 offers: a table, a version, the channel's end, or nothing
 *     broadcast   the table, if the channel is new; each rank opens its mirror
 *     vote        until every rank has claimed a slot, unless all had one by the first vote
 *     broadcast   the slot
 *     vote        rank 0 names the version, and each rank commits it
 *
 * A vote sums one small struct. Every rank takes the same branches, because each depends on a vote
 * alone; a rank's own failure goes into its next vote, and so ends the step for all. No broadcast
 * is trusted before the vote after it: a rank that gave up may have passed on garbage. */
#include "relay/relay.h"

#include "base/clock.h"
#include "base/trace.h"

#include <inttypes.h>
#include <stdlib.h>

#define PROTOCOL 2 /* raise it with any change to the steps or the ballot */

typedef struct ballot {
    /* From every rank. */
    int64_t turnout; /* the vote's serial number, so that its sum shows that all took part */
    int64_t failures, failed_rank;
    int64_t blocked, blocked_rank, out_of_time;

    /* From rank 0. */
    int64_t ended, finished, table_bytes, slot_count, has_version, again;
    int64_t number, step, channel, inherited;
} ballot;

static bool is_source(const wcast_relay *relay) {
    return relay->session.link.rank == 0;
}

static bool is_paced(const wcast_relay *relay) {
    return relay->session.link.pause_ns > 0;
}

/* The other ranks wait meanwhile, so work of one's own gets half their time. */
static int64_t own_timeout_ns(const wcast_relay *relay) {
    int64_t timeout_ns = relay->options.timeout_ns;
    return timeout_ns < 0 ? timeout_ns : timeout_ns / 2;
}

/* To the caller, a timeout would mean that the link is still good. */
static wcast_status from_link(wcast_status status) {
    if (status == WCAST_OK)
        return WCAST_OK;
    return wc_fail(status == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : status,
                   "its link failed%s%s", *wcast_last_error() ? ": " : "", wcast_last_error());
}

/* A caller's link cannot set the thread's message, so no earlier one must pass for its own. */
static wcast_status sum(const wcast_relay *relay, void *words, size_t size_bytes) {
    const wcast_link *link = &relay->session.link;
    wc_set_message("%s", "");
    return from_link(link->sum(link->context, words, size_bytes / sizeof(int64_t)));
}

static wcast_status broadcast(const wcast_relay *relay, void *data, size_t size_bytes) {
    const wcast_link *link = &relay->session.link;
    wc_set_message("%s", "");
    return from_link(link->broadcast(link->context, data, size_bytes));
}

/* `own` is how this rank has fared since the last vote. */
static wcast_status vote(wcast_relay *relay, wcast_status own, ballot *votes) {
    wc_session *session = &relay->session;
    wc_failure failure = {0};
    wc_failure_keep(&failure, own == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : own);
    int64_t serial = ((int64_t)PROTOCOL << 40) + ++session->votes;
    votes->turnout = serial;
    votes->failures = own != WCAST_OK;
    votes->failed_rank = own != WCAST_OK ? session->link.rank : 0;
    wc_failure_keep(&failure, sum(relay, votes, sizeof *votes));
    WC_TRY(wc_failure_take(&failure));
    if (votes->turnout != serial * session->link.rank_count)
        return wc_fail(WCAST_ERR_PEER_LOST,
                       "the ranks are out of step: one has given up, or runs another release");
    if (votes->failures == 1)
        return wc_fail(WCAST_ERR_PEER_LOST, "rank %" PRId64 " has failed or stopped",
                       votes->failed_rank);
    if (votes->failures != 0)
        return wc_fail(WCAST_ERR_PEER_LOST, "%" PRId64 " ranks have failed or stopped",
                       votes->failures);
    return WCAST_OK;
}

/* Finds out which ranks share a folder. */
static wcast_status introduce(wcast_relay *relay) {
    wc_session *session = &relay->session;
    size_t count = (size_t)session->link.rank_count;
    uint64_t *sites = calloc(count, sizeof *sites);
    wcast_status status = vote(relay, sites ? WCAST_OK : wc_fail_memory(), &(ballot){0});
    if (status == WCAST_OK && sites) {
        sites[session->link.rank] = relay->site;
        status = sum(relay, sites, count * sizeof *sites);
        int32_t first = 0;
        while (first < session->link.rank && sites[first] != relay->site)
            first++;
        session->beside_source = first == 0 && status == WCAST_OK;
        session->first_on_host = first == session->link.rank;
    }
    free(sites);
    return status;
}

/* Fills in what rank 0 has to say now, and leaves the offer empty if that is nothing. */
static wcast_status look(wcast_relay *relay, ballot *offer) {
    wc_session *session = &relay->session;
    wc_feed *feed = &relay->feed;
    WC_TRY(wc_feed_look(feed, &relay->path, relay->options.device, own_timeout_ns(relay)));
    if (wc_feed_is_readable(feed)) {
        const wc_arena *arena = wc_feed_arena(feed);
        uint64_t id = atomic_load(&feed->home->control->id);
        uint64_t inherited = atomic_load(&feed->home->control->inherited);
        uint64_t digest =
            wc_mix(wc_mix(wc_mix(id, inherited), arena->shape.serial), feed->route.kind) | 1;
        if (digest != session->announced) {
            session->announced = digest;
            session->sent = (wcast_version){0};
            offer->table_bytes = (int64_t)arena->layout.table_size_bytes;
            offer->slot_count = arena->shape.slot_count;
            offer->channel = (int64_t)id;
            offer->inherited = (int64_t)inherited;
        }
        wcast_version newest = wc_arena_newest(arena);
        offer->number = (int64_t)newest.number;
        offer->has_version = newest.number != 0 && newest.channel_id == id &&
                             !wc_same_version(&newest, &session->sent);
    }
    if (feed->learner != WC_LEARNER_RUNNING && !offer->has_version) {
        bool sent_last = feed->home && wc_learner_newest(feed->home) <= session->sent.number;
        *offer =
            (ballot){.ended = 1, .finished = feed->learner == WC_LEARNER_FINISHED && sent_last};
        session->announced = 0; /* at once: this wait may yet find a successor in the same arena */
        wc_feed_close(feed);
    }
    return WCAST_OK;
}

static wcast_status make_offer(wcast_relay *relay, bool may_wait, ballot *offer) {
    bool had_mirrors = relay->session.announced != 0;
    for (wc_wait wait = wc_wait_for(may_wait ? WC_WAIT_SLICE_NS : 0);;) {
        *offer = (ballot){0};
        WC_TRY(look(relay, offer));
        if (offer->table_bytes || offer->has_version || (offer->ended && had_mirrors))
            return WCAST_OK;
        wcast_status status = wc_feed_sleep(&relay->feed, &wait);
        if (status != WCAST_OK)
            return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
    }
}

/* All ranks left the last vote together, so they come to the next one together. */
static wcast_status pause_link(const wcast_relay *relay) {
    if (!is_paced(relay))
        return WCAST_OK;
    wc_wait wait = wc_wait_for(relay->session.link.pause_ns);
    wc_bell silent = 0;
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK)
        status = wc_wait_on(&wait, &silent, "the next step");
    return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
}

/* A second rank on a host adds nothing unless it has a GPU that the slots are not on. */
static bool keeps_mirror(const wcast_relay *relay) {
    if (is_source(relay))
        return !wc_feed_is_on(&relay->feed, relay->options.device);
    return relay->session.first_on_host || relay->options.device != WCAST_HOST;
}

static wcast_status open_mirror(wcast_relay *relay, const ballot *offer, const wc_layout *layout) {
    wc_mirror_plan plan = {
        .home = &relay->path,
        .has_name = relay->session.first_on_host && !is_source(relay),
        .id = (uint64_t)offer->channel,
        .inherited = (uint64_t)offer->inherited,
        .layout = layout,
        .device = relay->options.device,
        .slot_count = wc_mirror_slot_count(relay->options.slots ? relay->options.slots
                                                                : (uint32_t)offer->slot_count),
    };
    relay->session.slot_bytes = layout->size_bytes;
    if (relay->held.channel_id != plan.id)
        relay->held = (wcast_version){0};
    wc_wait wait = wc_wait_for(own_timeout_ns(relay));
    if (keeps_mirror(relay))
        return wc_mirror_open(&relay->mirror, &plan, &wait);
    wc_mirror_close(&relay->mirror, false);
    return WCAST_OK;
}

static wcast_status adopt_table(wcast_relay *relay, const ballot *offer) {
    const wc_buffer *table = &relay->table;
    wc_buffer copy = {0};
    wc_layout layout = {0};
    WC_TRY(wc_buffer_reserve(&copy, WCAST_HOST, table->size_bytes));
    wcast_status status = wc_copy_through(table->device, copy.data, table->data, copy.size_bytes);
    if (status == WCAST_OK)
        status = wc_layout_decode(&layout, copy.data, copy.size_bytes);
    if (status == WCAST_OK)
        status = open_mirror(relay, offer, &layout);
    wc_layout_free(&layout);
    wc_buffer_free(&copy);
    return status;
}

static wcast_status share_table(wcast_relay *relay, const ballot *offer) {
    wc_buffer *table = &relay->table;
    wcast_status status =
        wc_buffer_reserve(table, relay->options.device, (size_t)offer->table_bytes);
    if (status == WCAST_OK && is_source(relay))
        status = wc_copy_through(table->device, table->data,
                                 wc_feed_arena(&relay->feed)->layout.table, table->size_bytes);
    WC_TRY(vote(relay, status, &(ballot){0}));
    WC_TRY(broadcast(relay, table->data, table->size_bytes));
    WC_TRY(vote(relay, WCAST_OK, &(ballot){0}));
    status = adopt_table(relay, offer);
    wc_buffer_free(table);
    WC_TRY(vote(relay, status, &(ballot){0}));
    wc_mirror_announce(&relay->mirror, &relay->path); /* by now its host's name has an owner */
    return WCAST_OK;
}

/* The memory that this rank gives to the broadcast, or NULL for the channel's own slot. */
static wcast_status find_room(wcast_relay *relay, int64_t timeout_ns, void **room) {
    *room = NULL;
    if (wc_mirror_is_open(&relay->mirror)) {
        wc_wait wait = wc_wait_for(timeout_ns);
        return wc_mirror_claim(&relay->mirror, &wait, room);
    }
    if (is_source(relay) && !relay->staging)
        return WCAST_OK;
    WC_TRY(wc_buffer_reserve(&relay->spare, relay->options.device, relay->session.slot_bytes));
    *room = relay->spare.data;
    return WCAST_OK;
}

/* Votes as it waits, so that a rank whose readers are slow is not taken for dead. */
static wcast_status await_room(wcast_relay *relay, void **room) {
    int64_t started_ns = wc_now_ns(), timeout_ns = relay->options.timeout_ns;
    for (wcast_status status = WCAST_OK;; status = pause_link(relay)) {
        wc_failure blockage = {0};
        ballot votes = {0};
        if (status == WCAST_OK)
            status = find_room(relay, is_paced(relay) ? 0 : WC_WAIT_SLICE_NS, room);
        if (status == WCAST_ERR_TIMEOUT) {
            wc_failure_keep(&blockage, status);
            votes.blocked = 1;
            votes.blocked_rank = relay->session.link.rank;
            votes.out_of_time = timeout_ns >= 0 && wc_now_ns() - started_ns >= timeout_ns;
        }
        WC_TRY(vote(relay, votes.blocked ? WCAST_OK : status, &votes));
        if (!votes.blocked)
            return WCAST_OK;
        if (!votes.out_of_time)
            continue;
        if (wc_failure_take(&blockage) != WCAST_OK)
            return wc_fail(WCAST_ERR_TIMEOUT, "its mirror holds up every rank: %s",
                           wcast_last_error());
        if (votes.blocked > 1)
            return wc_fail(WCAST_ERR_TIMEOUT, "readers pin every slot of %" PRId64 " mirrors",
                           votes.blocked);
        return wc_fail(WCAST_ERR_TIMEOUT, "readers pin every slot of rank %" PRId64 "'s mirror",
                       votes.blocked_rank);
    }
}

/* Rank 0's share of a transfer. It pins only now, with every rank ready, and holds no pin that
 * could stop a publisher while the link works: it sends a copy, or the slot under a soft pin. */
static wcast_status send_newest(wcast_relay *relay, void *room, ballot *outcome) {
    wc_arena *arena = wc_feed_arena(&relay->feed);
    size_t size_bytes = relay->session.slot_bytes;
    wc_wait wait = wc_wait_for(own_timeout_ns(relay));
    wc_failure copying = {0};
    uint32_t slot;
    wc_failure_keep(&copying, wc_arena_pin(arena, 0, &wait, &slot));
    bool whole = slot != WC_NO_SLOT; /* else a take-over came between, but the ranks are waiting */
    if (!whole && !room) {
        WC_TRY(wc_buffer_reserve(&relay->spare, relay->options.device, size_bytes));
        room = relay->spare.data;
    }
    char *data = whole ? arena->slots[slot].base : NULL;
    wcast_version version = whole ? wc_arena_label(arena, slot) : (wcast_version){0};
    if (whole && room) {
        wc_memory_reach(&arena->slots[slot],
                        relay->options.device); /* pins host slots, if it can */
        wc_failure_keep(&copying, wc_copy_through(relay->options.device, room, data, size_bytes));
        wc_channel_unpin(arena->channel, slot);
    } else if (whole) {
        wc_channel_soften(arena->channel, slot);
    }
    WC_TRY(broadcast(relay, room ? room : data, size_bytes));
    bool overwritten = whole && !room && !wc_channel_unpin_soft(arena->channel);
    relay->staging |= overwritten;
    *outcome = (ballot){.has_version = whole && !overwritten && !wc_arena_is_orphaned(arena),
                        .again = overwritten,
                        .number = (int64_t)version.number,
                        .step = version.step,
                        .channel = (int64_t)version.channel_id};
    return vote(relay, wc_failure_take(&copying), outcome);
}

/* A later version than the one offered may be what goes. */
static wcast_status forward(wcast_relay *relay, const ballot *offer, void *room) {
    WC_RANGE("relay", wc_path_name(&relay->path), (uint64_t)offer->number);
    ballot outcome = {0};
    do {
        if (offer->blocked || offer->table_bytes || outcome.again)
            WC_TRY(await_room(relay, &room));
        outcome = (ballot){0};
        if (is_source(relay)) {
            WC_TRY(send_newest(relay, room, &outcome));
        } else {
            WC_TRY(broadcast(relay, room, relay->session.slot_bytes));
            WC_TRY(vote(relay, WCAST_OK, &outcome));
        }
    } while (outcome.again);
    if (outcome.has_version)
        relay->held = relay->session.sent =
            (wcast_version){.number = (uint64_t)outcome.number,
                            .step = outcome.step,
                            .channel_id = (uint64_t)outcome.channel};
    if (outcome.has_version && is_source(relay))
        atomic_store(&relay->feed.home->segment.entry->words[WC_WORD_SEEN], relay->held.number);
    wc_mirror_finish(&relay->mirror, outcome.has_version ? &relay->held : NULL);
    return WCAST_OK;
}

wcast_status wc_relay_step(wcast_relay *relay, bool wait) {
    wc_session *session = &relay->session;
    if (session->votes == 0)
        WC_TRY(introduce(relay));
    ballot offer = {0};
    wcast_status status = wait && session->idle ? pause_link(relay) : WCAST_OK;
    if (status == WCAST_OK && is_source(relay))
        status = make_offer(relay, wait && !is_paced(relay), &offer);
    void *room = NULL; /* if there is none at once, await_room tries again and says why */
    offer.blocked =
        status != WCAST_OK || session->slot_bytes == 0 || find_room(relay, 0, &room) != WCAST_OK;
    WC_TRY(vote(relay, status, &offer));
    session->idle = !offer.has_version;
    if (!offer.has_version || offer.table_bytes)
        wc_mirror_finish(&relay->mirror, NULL);
    if (offer.ended) {
        wc_mirror_close(&relay->mirror, offer.finished);
        wc_buffer_free(&relay->spare);
        session->slot_bytes = 0;
        relay->staging = false;
    }
    if (offer.table_bytes)
        WC_TRY(share_table(relay, &offer));
    return offer.has_version ? forward(relay, &offer, room) : WCAST_OK;
}
