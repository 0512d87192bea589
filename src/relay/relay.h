/* The inside of a relay. step.c finds out what is new, forward.c gets the ranks ready for one
 * version, and send.c and receive.c move it. */
#ifndef WC_RELAY_RELAY_H
#define WC_RELAY_RELAY_H

#include "channel/mirror/host_mirror.h"
#include "channel/route/relay_source.h"
#include "patch/patch.h"
#include "relay/heartbeat.h"
#include "relay/scratch.h"

#include <sys/types.h>
#include <weightcast/relay.h>

/* What a rank knows while one link lasts. A new link starts it afresh. */
typedef struct wc_session {
    wcast_link link;     /* without functions while there is none */
    int64_t all_reduces; /* so far */
    bool beside_root;    /* the channel itself is in this rank's folder */
    bool first_on_host;  /* no lower rank has this folder */
    bool idle;           /* the last step forwarded nothing */
    uint64_t call_bytes; /* the most that one call of the link's broadcast carries */
    int64_t coding_ns;   /* spent on making or applying patches since the last all-reduce */
    bool distrusts_base; /* a transfer has been refused since `newest` arrived */

    /* What the next forecast goes by. */
    bool looked_ready;                  /* every rank did, in the last one */
    int64_t mirror_count, ranks_on_gpu; /* when the ranks last got ready for a version */

    /* Only on rank 0. */
    double bytes_per_ns; /* the link's speed without the time for patches, or 0 until measured */
    uint64_t next_call_bytes; /* as last measured, or 0; the next all-reduce announces it */
    uint64_t sent_bytes;      /* by a broadcast since the last all-reduce */
    int64_t sent_ns;          /* when that broadcast began */
    uint64_t run;             /* that the mirrors repeat */
    uint64_t announced;  /* a digest of the arena whose table was sent last; 0 without mirrors */
    uint64_t owner;      /* the participant id of that arena's owner */
    uint32_t slot_count; /* of that owner's first arena, and so of the mirrors */

    /* What every rank has received since that table. */
    wcast_version newest;
    wcast_kept kept; /* in any order */
} wc_session;

struct wcast_relay {
    wc_path path;
    wcast_relay_options options;
    pid_t process;
    uint64_t host_id; /* equal on ranks whose channel names lead to the same file */
    wc_session session;
    wcast_version held;
    bool stuck;             /* a link may still use this memory, so none is reused or freed */
    wcast_nccl_id spent_id; /* the last one read from a file */

    wc_relay_source source;
    wc_mirror mirror;
    wc_mirror_thread *mirror_thread; /* for readers on the host, if `mirror` is on a GPU */
    wc_heartbeat heartbeat;          /* runs while `mirror` is open */
    wc_failure lost_version;         /* why a finished learner's last version was lost, if it was */

    /* For the version on its way. Only the lists of pieces grow with the size of the tensors. */
    wc_scratch scratch;
    wc_copy_list copies;
    wc_meta meta;
    WC_ARRAY(char) preamble;
    WC_ARRAY(uint8_t) changed;
    WC_ARRAY(wc_piece) pieces;
    wc_patcher patcher;
};

static inline bool wc_relay_is_root(const wcast_relay *relay) {
    return relay->session.link.rank == 0;
}

static inline bool wc_relay_is_paced(const wcast_relay *relay) {
    return relay->session.link.pause_ns > 0;
}

/* The timeout for a rank's own work. The other ranks wait for it meanwhile, so it is half of
 * theirs. */
static inline int64_t wc_relay_own_timeout_ns(const wcast_relay *relay) {
    int64_t timeout_ns = relay->options.timeout_ns;
    return timeout_ns < 0 ? timeout_ns : timeout_ns / 2;
}

/* As wc_mirror_close. */
static inline wcast_status wc_relay_close_mirror(wcast_relay *relay, bool finished) {
    wc_mirror_abandon(&relay->mirror);
    wc_mirror_thread_stop(&relay->mirror_thread);
    wc_heartbeat_stop(&relay->heartbeat);
    return wc_mirror_close(&relay->mirror, finished);
}

/* Builds a communicator and describes it as a link, which must be closed even after a failure. */
wcast_status wc_nccl_connect(wcast_relay *relay, const wcast_nccl_options *options,
                             wcast_link *link);

#endif
