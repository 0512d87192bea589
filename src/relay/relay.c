/* A relay's life: opening, changing links, and closing. */
#include "relay/step.h"

#include <stdlib.h>
#include <unistd.h>

static wcast_status report(const wcast_relay *relay, wcast_status status) {
    return relay ? wc_about(status, "relay", wc_path_name(&relay->path)) : status;
}

static wcast_status open_named(const char *name, const wcast_relay_options *given,
                               wcast_relay **out) {
    WC_REQUIRE(out);
    *out = NULL;
    wcast_relay fresh = {.options = WCAST_RELAY_OPTIONS_INIT, .process = getpid()};
    WC_TRY(wc_read_options(&fresh.options, given));
    WC_TRY(wc_path_of(name, &fresh.path));
    WC_TRY(wc_writer_check_slots(fresh.options.slots));
    if (fresh.options.timeout_ns == 0)
        return wc_fail(WCAST_ERR_INVALID, "a timeout of 0 leaves the other ranks no time");
    const wc_gpu *gpu;
    if (fresh.options.device != WCAST_HOST)
        WC_TRY(wc_gpu_for(fresh.options.device, &gpu));
    WC_TRY(wc_host_id(&fresh.path, &fresh.host_id));
    *out = malloc(sizeof fresh);
    if (!*out)
        return wc_fail_memory();
    **out = fresh;
    return WCAST_OK;
}

wcast_status wcast_relay_open(const char *name, const wcast_relay_options *options,
                              wcast_relay **relay) {
    return wc_about(open_named(name, options, relay), "relay", name);
}

static wcast_status usable(const wcast_relay *relay) {
    if (!relay)
        return wc_fail(WCAST_ERR_INVALID, "the relay is NULL");
    if (relay->process != getpid())
        return wc_fail(WCAST_ERR_FORKED, "the handle was opened before a fork; open a new one");
    if (relay->stuck)
        return wc_fail(WCAST_ERR_DEVICE, "its link could not be stopped; restart this process");
    return WCAST_OK;
}

static wcast_status check_ranks(int32_t rank, int32_t rank_count) {
    if (rank_count > WCAST_MAX_RANKS)
        return wc_fail(WCAST_ERR_LIMIT, "%d ranks are past the limit of %d", rank_count,
                       WCAST_MAX_RANKS);
    if (rank < 0 || rank >= rank_count)
        return wc_fail(WCAST_ERR_INVALID, "there is no rank %d among %d", rank, rank_count);
    return WCAST_OK;
}

/* Closes the link, if any, and lets go of all that depends on it. Keeps the thread's message. */
static void disconnect(wcast_relay *relay) {
    wc_failure earlier = {0};
    wc_failure_keep(&earlier, WCAST_ERR_SYSTEM);
    wc_heartbeat_report(&relay->heartbeat, WCAST_LEARNER_UNREACHABLE);
    const wcast_link *link = &relay->session.link;
    relay->stuck |= link->close && !link->close(link->context);
    if (!relay->stuck) {
        wc_mirror_abandon(&relay->mirror);
        wc_relay_source_suspend(&relay->source);
        wc_transfer_free(relay);
        /* The mirror would go stale, and its readers can get newer versions from the channel. */
        if (relay->session.beside_root)
            wc_relay_close_mirror(relay, false);
    }
    relay->session = (wc_session){0};
    wc_failure_take(&earlier);
}

static wcast_status connect_to(wcast_relay *relay, const wcast_link *given) {
    WC_TRY(usable(relay));
    wcast_link link = WCAST_LINK_INIT;
    WC_TRY(wc_read_options(&link, given));
    WC_REQUIRE(link.broadcast && link.sum);
    WC_TRY(check_ranks(link.rank, link.rank_count));
    disconnect(relay);
    WC_TRY(usable(relay));
    relay->session.link = link;
    return WCAST_OK;
}

wcast_status wcast_relay_connect(wcast_relay *relay, const wcast_link *link) {
    return report(relay, connect_to(relay, link));
}

static wcast_status connect_nccl(wcast_relay *relay, const wcast_nccl_options *given) {
    WC_TRY(usable(relay));
    wcast_nccl_options options = WCAST_NCCL_OPTIONS_INIT;
    WC_TRY(wc_read_options(&options, given));
    WC_TRY(check_ranks(options.rank, options.rank_count));
    if (!options.id == !options.id_file)
        return wc_fail(WCAST_ERR_INVALID, "give one of an id and an id file");
    if (relay->options.device == WCAST_HOST)
        return wc_fail(WCAST_ERR_INVALID, "NCCL needs a relay whose device is a GPU");
    disconnect(relay);
    WC_TRY(usable(relay));
    wcast_status status = wc_nccl_connect(relay, &options, &relay->session.link);
    if (status != WCAST_OK)
        disconnect(relay);
    return status;
}

wcast_status wcast_relay_connect_nccl(wcast_relay *relay, const wcast_nccl_options *options) {
    return report(relay, connect_nccl(relay, options));
}

static wcast_status step(wcast_relay *relay, bool wait, wcast_version *version) {
    WC_TRY(usable(relay));
    if (!relay->session.link.sum)
        return wc_fail(WCAST_ERR_INVALID, "it has no link, or its link has failed");
    wcast_status status = wc_relay_step(relay, wait);
    if (status == WCAST_ERR_TIMEOUT)
        wc_mirror_abandon(&relay->mirror);
    else if (status != WCAST_OK)
        disconnect(relay);
    if (version)
        *version = relay->held;
    return status;
}

wcast_status wcast_relay_step(wcast_relay *relay, bool wait, wcast_version *version) {
    return report(relay, step(relay, wait, version));
}

wcast_status wcast_relay_close(wcast_relay *relay) {
    if (!relay || relay->process != getpid())
        return WCAST_OK;
    disconnect(relay);
    if (relay->stuck) /* the slot must stay claimed, or a successor would publish it */
        return report(relay, usable(relay));
    wc_relay_source_close(&relay->source);
    wc_relay_close_mirror(relay, false);
    wc_meta_free(&relay->meta);
    free(relay->preamble.at);
    free(relay->changed.at);
    free(relay->pieces.at);
    wcast_status status = report(relay, wc_failure_take(&relay->lost_version));
    free(relay);
    return status;
}
