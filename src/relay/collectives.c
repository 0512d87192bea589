/* All-reduces and broadcasts over a relay's link. */
#include "relay/collectives.h"

#include "base/clock.h"

#include <inttypes.h>

#define PROTOCOL 7 /* raise it with any change to the steps, the messages or patches */

/* How long one call of the link's broadcast should take. The link may slow down this many times
 * over before its mirrors are taken for silent. */
#define CALL_NS (WC_SILENCE_NS / 8)

/* A broadcast shorter than the least call would measure the link's latency, not its speed. */
enum { FIRST_CALL_BYTES = 1 << 20, LEAST_CALL_BYTES = 256 << 10 };

/* A link's timeout is reported as a lost rank, since WCAST_ERR_TIMEOUT tells the relay's caller
 * that it may step again. */
static wcast_status after_call(wcast_relay *relay, wcast_status status) {
    if (status == WCAST_OK) {
        wc_heartbeat_resume(&relay->heartbeat);
        return WCAST_OK;
    }
    return wc_fail(status == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : status,
                   "its link failed%s%s", *wcast_last_error() ? ": " : "", wcast_last_error());
}

/* A link that the caller provides cannot set the thread's error message. The old message is cleared
 * first, so that it is not taken for the link's. */
static void before_call(wcast_relay *relay) {
    wc_set_message("%s", "");
    wc_heartbeat_suspend(&relay->heartbeat);
}

wcast_status wc_sum(wcast_relay *relay, void *words, size_t size_bytes) {
    const wcast_link *link = &relay->session.link;
    before_call(relay);
    return after_call(relay, link->sum(link->context, words, size_bytes / sizeof(int64_t)));
}

wcast_status wc_broadcast(wcast_relay *relay, void *data, size_t size_bytes) {
    wc_session *session = &relay->session;
    if (wc_relay_is_root(relay)) {
        session->sent_bytes = size_bytes;
        session->sent_ns = wc_now_ns();
    }
    for (size_t at = 0, length; at < size_bytes; at += length) {
        length = size_bytes - at < session->call_bytes ? size_bytes - at : session->call_bytes;
        before_call(relay);
        WC_TRY(after_call(
            relay, session->link.broadcast(session->link.context, (char *)data + at, length)));
    }
    return WCAST_OK;
}

/* Rank 0's broadcast may end while the bytes are still in a buffer. The all-reduce after it ends
 * only when every rank has them, so the time is taken then.
 *
 * The link's own speed must leave out the time for patches, or they would make it look slow enough
 * to need them. The other ranks apply a patch after it has arrived, so their time can be taken off.
 * Rank 0 makes the next one while the bytes travel, and the result is then only a lower bound.
 *
 * A rank that loses its core for a moment makes one short transfer look many times slower. So the
 * speed falls by at most half at a time. */
static void measure_link(wc_session *session, const wc_message_header *sum) {
    uint64_t sent_bytes = session->sent_bytes;
    session->sent_bytes = 0;
    if (sent_bytes < LEAST_CALL_BYTES || session->link.rank_count == 1)
        return;
    int64_t took_ns = wc_now_ns() - session->sent_ns + 1;
    const int64_t call_ns = CALL_NS;
    double fitting_bytes = (double)sent_bytes * (double)call_ns / (double)took_ns;
    session->next_call_bytes = wc_round_up((uint64_t)fitting_bytes + 1, LEAST_CALL_BYTES);
    int64_t link_ns = took_ns - sum->applying_ns / (session->link.rank_count - 1);
    double bytes_per_ns = (double)sent_bytes / (double)(link_ns > 0 ? link_ns : 1);
    double least = session->coding_ns == 0 ? session->bytes_per_ns / 2 : session->bytes_per_ns;
    session->bytes_per_ns = bytes_per_ns > least ? bytes_per_ns : least;
}

wcast_status wc_all_reduce(wcast_relay *relay, wcast_status own, wc_message_header *message,
                           size_t size_bytes) {
    wc_session *session = &relay->session;
    wc_failure failure = {0};
    wc_failure_keep(&failure, own == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : own);
    int64_t serial = ((int64_t)PROTOCOL << 40) + ++session->all_reduces;
    *message = (wc_message_header){.serial = serial,
                                   .failures = own != WCAST_OK,
                                   .failed_rank = own != WCAST_OK ? session->link.rank : 0,
                                   .call_bytes = session->next_call_bytes,
                                   .applying_ns = wc_relay_is_root(relay) ? 0 : session->coding_ns};
    wc_failure_keep(&failure, wc_sum(relay, message, size_bytes));
    WC_TRY(wc_failure_take(&failure));
    if (message->serial != serial * session->link.rank_count)
        return wc_fail(WCAST_ERR_PEER_LOST,
                       "the ranks are out of step: one has given up, or runs another release");
    if (message->failures == 1)
        return wc_fail(WCAST_ERR_PEER_LOST, "rank %" PRId64 " has failed or stopped",
                       message->failed_rank);
    if (message->failures != 0)
        return wc_fail(WCAST_ERR_PEER_LOST, "%" PRId64 " ranks have failed or stopped",
                       message->failures);
    session->call_bytes = message->call_bytes ? message->call_bytes : FIRST_CALL_BYTES;
    measure_link(session, message);
    session->coding_ns = 0;
    return WCAST_OK;
}

wcast_status wc_pause(const wcast_relay *relay) {
    if (!wc_relay_is_paced(relay))
        return WCAST_OK;
    wc_wait wait = wc_wait_for(relay->session.link.pause_ns);
    wc_futex silent = 0;
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK)
        status = wc_wait_on(&wait, &silent, "the next step");
    return status == WCAST_ERR_TIMEOUT ? WCAST_OK : status;
}

wcast_status wc_fail_damaged(const char *what) {
    return wc_fail(WCAST_ERR_PEER_LOST, "%s arrived damaged; another rank may have given up", what);
}
