/* All-reduces and broadcasts over a relay's link. */
#include "relay/collectives.h"

#include <inttypes.h>

#define PROTOCOL 3 /* raise it with any change to the steps, the messages or patches */

/* A link's timeout is reported as a lost rank, since WCAST_ERR_TIMEOUT tells the relay's caller
 * that it may step again. */
static wcast_status from_link(wcast_status status) {
    if (status == WCAST_OK)
        return WCAST_OK;
    return wc_fail(status == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : status,
                   "its link failed%s%s", *wcast_last_error() ? ": " : "", wcast_last_error());
}

/* A link that the caller provides cannot set the thread's error message. The old message is cleared
 * first, so that it is not taken for the link's. */
wcast_status wc_sum(const wcast_relay *relay, void *words, size_t size_bytes) {
    const wcast_link *link = &relay->session.link;
    wc_set_message("%s", "");
    return from_link(link->sum(link->context, words, size_bytes / sizeof(int64_t)));
}

wcast_status wc_broadcast(const wcast_relay *relay, void *data, size_t size_bytes) {
    const wcast_link *link = &relay->session.link;
    wc_set_message("%s", "");
    return from_link(link->broadcast(link->context, data, size_bytes));
}

wcast_status wc_all_reduce(wcast_relay *relay, wcast_status own, wc_message_header *message,
                           size_t size_bytes) {
    wc_session *session = &relay->session;
    wc_failure failure = {0};
    wc_failure_keep(&failure, own == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : own);
    int64_t serial = ((int64_t)PROTOCOL << 40) + ++session->all_reduces;
    *message =
        (wc_message_header){serial, own != WCAST_OK, own != WCAST_OK ? session->link.rank : 0};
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
