/* Finding out what is new, and bringing the mirrors up to date with it. */
#include "relay/step.h"

#include <inttypes.h>
#include <stdlib.h>

/* Finds out which ranks share a folder. */
static wcast_status find_shared_hosts(wcast_relay *relay) {
    wc_session *session = &relay->session;
    size_t count = (size_t)session->link.rank_count;
    uint64_t *host_ids = calloc(count, sizeof *host_ids);
    wcast_status status = wc_agree(relay, host_ids ? WCAST_OK : wc_fail_memory());
    if (status == WCAST_OK && host_ids) {
        host_ids[session->link.rank] = relay->host_id;
        status = wc_sum(relay, host_ids, count * sizeof *host_ids);
        int32_t first = 0;
        while (first < session->link.rank && host_ids[first] != relay->host_id)
            first++;
        session->beside_root = first == 0 && status == WCAST_OK;
        session->first_on_host = first == session->link.rank;
    }
    free(host_ids);
    return status;
}

/* Describes the channel as it is now. The kept versions are read after the head, so the list lacks
 * any that was released to make room for the head's version. A mirror with as many slots as the
 * channel therefore has room for them all. */
static void describe(wcast_relay *relay, wc_step_message *news) {
    wc_session *session = &relay->session;
    const wc_relay_source *source = &relay->source;
    const wc_arena *arena = wc_relay_source_arena(source);
    news->numbering = wc_numbering_of(source->home);
    uint64_t digest = wc_mix(wc_mix(1, news->numbering.id), news->numbering.inherited);
    if (source->route.origin) /* a mirror's serial numbers start over with each new segment */
        digest = wc_mix(digest, source->route.origin->arena.info.serial);
    digest = wc_mix(wc_mix(digest, arena->info.serial), source->route.kind) | 1;
    if (digest != session->announced) {
        /* An owner that finishes moves its last version to a new arena on the host. The mirrors
         * keep their number of slots then, so that they need not be replaced. */
        uint64_t owner = wc_route_listing_arena(&source->route)->info.owner;
        if (!session->announced || owner != session->owner)
            session->slot_count = arena->info.slot_count;
        session->announced = digest;
        session->owner = owner;
        session->run = news->numbering.id;
        news->table_bytes = arena->layout.table_size_bytes;
        news->slot_count = session->slot_count;
    }
    uint64_t upcoming = wc_mirror_upcoming(arena);
    news->newest = news->table_bytes || upcoming > session->newest.number ? upcoming : 0;
    news->kept = wc_relay_source_kept(source);
}

/* A kept version is forwarded by its number only once the mirrors' head has passed it. */
static bool is_due(const wc_session *session, uint64_t kept) {
    return kept <= session->newest.number && !wc_kept_has(&session->kept, kept);
}

static bool has_kept_due(const wc_session *session, const wc_step_message *news) {
    for (size_t i = 0; i < news->kept.count; i++)
        if (is_due(session, news->kept.versions[i]))
            return true;
    return false;
}

static bool has_versions(const wc_session *session, const wc_step_message *news) {
    return news->newest != 0 || has_kept_due(session, news);
}

static bool begins_with_newest(const wc_session *session, const wc_step_message *news) {
    return news->newest != 0 && !news->table_bytes && !has_kept_due(session, news);
}

/* Those of the mirrors' kept versions that the channel still keeps. */
static wcast_kept still_kept(const wc_session *session, const wc_step_message *news) {
    wcast_kept kept = {0};
    for (size_t i = 0; i < session->kept.count; i++)
        if (wc_kept_has(&news->kept, session->kept.versions[i]))
            kept.versions[kept.count++] = session->kept.versions[i];
    return kept;
}

/* Fills in what rank 0 has to say now. */
static wcast_status look(wcast_relay *relay, wc_step_message *news) {
    wc_session *session = &relay->session;
    wc_relay_source *source = &relay->source;
    *news = (wc_step_message){0};
    WC_TRY(wc_relay_source_look(source, &relay->path, relay->options.device,
                                wc_relay_own_timeout_ns(relay)));
    if (wc_relay_source_is_readable(source))
        describe(relay, news);
    if (source->learner == WCAST_LEARNER_UNREACHABLE)
        news->learner = WCAST_LEARNER_UNREACHABLE;
    if (source->has_ended && !has_versions(session, news)) {
        *news = (wc_step_message){.ended = 1, .learner = source->learner};
        if (source->learner == WCAST_LEARNER_FINISHED) {
            news->numbering = wc_numbering_of(source->home);
            news->last = wc_learner_newest(source->home);
        }
        session->announced = 0; /* now, since a successor may appear in the same arena */
    }
    return WCAST_OK;
}

static wcast_status await_news(wcast_relay *relay, bool may_wait, wc_step_message *news) {
    const wc_session *session = &relay->session;
    for (wc_wait wait = wc_wait_for(may_wait ? WC_WAIT_SLICE_NS : 0);;) {
        WC_TRY(look(relay, news));
        if (news->table_bytes || has_versions(session, news) ||
            (news->ended && relay->source.home) ||
            still_kept(session, news).count != session->kept.count)
            return WCAST_OK;
        wcast_status status = wc_relay_source_sleep(&relay->source, &wait);
        if (status != WCAST_OK)
            return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
    }
}

/* A second rank on a host adds nothing unless it has a GPU that the slots are not on. */
static bool keeps_mirror(const wcast_relay *relay) {
    if (wc_relay_is_root(relay))
        return !wc_relay_source_is_on(&relay->source, relay->options.device);
    return relay->session.first_on_host || relay->options.device != WCAST_HOST;
}

/* Whether this rank's mirror has the channel's own name on its host. If not, the mirror is a child
 * segment of that channel, named after the rank's GPU. */
static bool owns_name(const wcast_relay *relay) {
    return relay->session.first_on_host && !wc_relay_is_root(relay);
}

static wcast_status open_mirror(wcast_relay *relay, const wc_step_message *news,
                                const wc_layout *layout) {
    wcast_device device = relay->options.device;
    uint32_t slot_count = relay->options.slots ? relay->options.slots : (uint32_t)news->slot_count;
    wc_mirror_config config = {
        .path = relay->path,
        .numbering = news->numbering,
        .arena = {.layout = layout, .memory = device, .slot_count = slot_count},
        .copier = device};
    if (!owns_name(relay)) {
        wcast_gpu_info gpu;
        WC_TRY(wcast_gpu_describe(device, &gpu));
        config.path = wc_path_child_segment(&relay->path, gpu.uuid);
    }
    wc_wait wait = wc_wait_for(wc_relay_own_timeout_ns(relay));
    wcast_status status = WCAST_OK;
    if (wc_mirror_fits(&relay->mirror, &config)) {
        wc_writer_set_numbering(&relay->mirror.writer, config.numbering);
    } else {
        wc_relay_close_mirror(relay, false);
        status = wc_mirror_open(&relay->mirror, &config, &wait);
    }
    if (status == WCAST_ERR_EXISTS)
        return wc_fail(status, "a learner or another relay already has its mirror's place; stop "
                               "that one, or make this rank 0 if the learner is here");
    WC_TRY(status);
    status = wc_mirror_thread_start(&relay->mirror.writer, &relay->mirror_thread);
    if (status == WCAST_OK)
        status = wc_heartbeat_start(&relay->heartbeat, relay->mirror.writer.channel);
    if (status != WCAST_OK)
        wc_relay_close_mirror(relay, false);
    return status;
}

static wcast_status adopt_layout(wcast_relay *relay, const wc_step_message *news,
                                 const wc_layout *layout) {
    if (relay->held.channel_id != news->numbering.id)
        relay->held = (wcast_version){0};
    WC_TRY(wc_transfer_reserve(relay, layout));
    if (keeps_mirror(relay))
        return open_mirror(relay, news, layout);
    wc_relay_close_mirror(relay, false);
    return WCAST_OK;
}

/* Decodes the table that has arrived in the scratch, and opens the mirror for it. */
static wcast_status adopt_table(wcast_relay *relay, const wc_step_message *news) {
    wc_layout layout = {0};
    WC_TRY(wc_reserve(relay->preamble, news->table_bytes));
    WC_TRY(wc_scratch_copy(&relay->scratch, relay->preamble.at, relay->scratch.data,
                           news->table_bytes));
    wcast_status status = wc_layout_decode(&layout, relay->preamble.at, news->table_bytes);
    if (status == WCAST_OK)
        status = adopt_layout(relay, news, &layout);
    wc_layout_free(&layout);
    return status;
}

/* Makes the subscribers on this host look for this mirror. */
static void announce_mirror(const wcast_relay *relay) {
    wc_channel *channel;
    if (!wc_mirror_is_open(&relay->mirror) || owns_name(relay) ||
        wc_channel_open(&relay->path, WC_PARTICIPANT_RELAY, NULL, &channel) != WCAST_OK)
        return;
    wc_channel_announce_mirror(channel);
    wc_channel_release(channel);
}

static wcast_status share_table(wcast_relay *relay, const wc_step_message *news) {
    wc_scratch *scratch = &relay->scratch;
    size_t room_bytes = WC_RELAY_CHUNK_BYTES; /* so that it need not grow */
    if (relay->options.device == WCAST_HOST || room_bytes < news->table_bytes)
        room_bytes = news->table_bytes;
    wcast_status status = wc_scratch_reserve(scratch, relay->options.device, room_bytes);
    if (status == WCAST_OK && wc_relay_is_root(relay))
        status =
            wc_scratch_copy(scratch, scratch->data,
                            wc_relay_source_arena(&relay->source)->layout.table, news->table_bytes);
    WC_TRY(wc_agree(relay, status));
    WC_TRY(wc_broadcast(relay, scratch->data, news->table_bytes));
    WC_TRY(wc_agree(relay, WCAST_OK));
    WC_TRY(wc_agree(relay, adopt_table(relay, news)));
    announce_mirror(relay); /* the channel's name exists on this host by now */
    return WCAST_OK;
}

/* Releases the versions that the channel no longer keeps. That fails only while a publisher that is
 * about to be refused holds the mirror's writer lock, and is then tried again at the next step. */
static void release_unkept(wcast_relay *relay, const wc_step_message *news) {
    wc_wait wait = wc_wait_for(0);
    relay->session.kept = still_kept(&relay->session, news);
    if (wc_mirror_is_open(&relay->mirror))
        wc_mirror_keep_only(&relay->mirror, &news->kept, &wait);
}

static wcast_status forward_kept(wcast_relay *relay, const wc_step_message *news,
                                 wc_sending *send) {
    for (size_t i = 0; i < news->kept.count; i++)
        if (is_due(&relay->session, news->kept.versions[i]))
            WC_TRY(wc_relay_forward(relay, news->kept.versions[i], false, NULL, send));
    return WCAST_OK;
}

/* If rank 0 sent a later version than it announced, the list of kept versions is out of date, and
 * they might not fit in the mirrors. They then go first in the next step, so that a busy learner
 * cannot put them off for ever. */
static wcast_status forward_all(wcast_relay *relay, const wc_step_message *news, wc_sending *send) {
    WC_TRY(forward_kept(relay, news, send));
    if (!news->newest)
        return WCAST_OK;
    const wc_chunk *first = wc_forecast_holds(&news->forecast) ? &news->forecast.first : NULL;
    WC_TRY(wc_relay_forward(relay, news->newest, true, first, send));
    return relay->session.newest.number == news->newest ? forward_kept(relay, news, send)
                                                        : WCAST_OK;
}

/* A rank whose mirror is open owns the name on its host, so no learner can be there. */
static void look_for_learner(const wcast_relay *relay, wc_step_message *news) {
    if (!owns_name(relay) || wc_mirror_is_open(&relay->mirror) ||
        !wc_relay_finds_learner(&relay->path))
        return;
    news->learners_elsewhere = 1;
    news->learner_rank = relay->session.link.rank;
}

static wcast_status fail_misplaced(const wc_step_message *news) {
    if (news->learners_elsewhere == 1)
        return wc_fail(WCAST_ERR_INVALID,
                       "the learner is on the host of rank %" PRId64
                       ", and rank 0's host has none; "
                       "start the relay again with rank 0 on the learner's host",
                       news->learner_rank);
    return wc_fail(WCAST_ERR_INVALID,
                   "the hosts of %" PRId64
                   " ranks have a learner, and rank 0's host has none; keep "
                   "one learner, and start the relay again with rank 0 on its host",
                   news->learners_elsewhere);
}

/* Each rank judges this by its own mirror, which may have got the version over an earlier link. */
static bool lacks_last(const wc_mirror *mirror, const wc_step_message *news) {
    return news->last != 0 && wc_mirror_is_open(mirror) &&
           (wc_numbering_of(mirror->writer.channel).id != news->numbering.id ||
            wc_mirror_newest(mirror) < news->last);
}

/* A finish is reported by the close, which must first save the last version of a mirror on a GPU.
 */
static void end_mirror(wcast_relay *relay, const wc_step_message *news) {
    wcast_learner_state learner =
        lacks_last(&relay->mirror, news) ? WCAST_LEARNER_LOST : (wcast_learner_state)news->learner;
    bool finished = learner == WCAST_LEARNER_FINISHED;
    if (!finished)
        wc_heartbeat_report(&relay->heartbeat, learner);
    wc_failure_keep(&relay->lost_version, wc_relay_close_mirror(relay, finished));
    wc_transfer_free(relay);
}

/* The step's first all-reduce. */
static wcast_status share_news(wcast_relay *relay, bool wait, wc_step_message *news,
                               wc_sending *send) {
    wc_session *session = &relay->session;
    wcast_status status = wait && session->idle ? wc_pause(relay) : WCAST_OK;
    if (status == WCAST_OK && wc_relay_is_root(relay))
        status = await_news(relay, wait && !wc_relay_is_paced(relay), news);
    if (status == WCAST_OK) {
        look_for_learner(relay, news);
        status = wc_relay_forecast(relay, begins_with_newest(session, news), &news->forecast, send);
    }
    WC_TRY(WC_ALL_REDUCE(relay, status, news));
    if (news->learner > WCAST_LEARNER_UNREACHABLE)
        return wc_fail_damaged("the learner's state");
    if (news->kept.count > WCAST_MAX_SLOTS)
        return wc_fail_damaged("the list of kept versions");
    session->looked_ready = news->forecast.unready == 0;
    if (!wc_forecast_holds(&news->forecast))
        wc_transfer_unpin(send);
    return WCAST_OK;
}

static wcast_status take_step(wcast_relay *relay, bool wait, wc_sending *send) {
    wc_session *session = &relay->session;
    if (session->all_reduces == 0)
        WC_TRY(find_shared_hosts(relay));
    wc_step_message news = {0};
    WC_TRY(share_news(relay, wait, &news, send));
    if (news.ended || news.table_bytes) {
        session->newest = (wcast_version){0};
        session->kept.count = 0;
    }
    if (news.ended || !wc_relay_is_root(relay)) /* it may have been rank 0 over an earlier link */
        wc_relay_source_close(&relay->source);
    if (news.ended)
        end_mirror(relay, &news);
    if (news.ended && news.learners_elsewhere)
        return fail_misplaced(&news);
    if (news.table_bytes)
        WC_TRY(share_table(relay, &news));
    wc_heartbeat_report(&relay->heartbeat, (wcast_learner_state)news.learner);
    if (wc_heartbeat_has_recovered(&relay->heartbeat))
        announce_mirror(relay); /* its readers may have left it meanwhile */
    release_unkept(relay, &news);
    session->idle = !has_versions(session, &news);
    return forward_all(relay, &news, send);
}

wcast_status wc_relay_step(wcast_relay *relay, bool wait) {
    wc_sending send = {0};
    wcast_status status = take_step(relay, wait, &send);
    wc_transfer_unpin(&send);
    return status;
}
