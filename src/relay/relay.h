/* The inside of a relay. */
#ifndef WC_RELAY_RELAY_H
#define WC_RELAY_RELAY_H

#include "relay/feed.h"
#include "relay/mirror.h"

#include <sys/types.h>
#include <weightcast/relay.h>

/* What a rank knows under one link. */
typedef struct wc_session {
    wcast_link link;     /* without functions while there is none */
    int64_t votes;       /* so far */
    bool beside_source;  /* the channel itself is in this rank's folder */
    bool first_on_host;  /* no lower rank has this folder */
    bool idle;           /* the last step forwarded nothing */
    uint64_t slot_bytes; /* by the last table */

    /* Rank 0's. */
    uint64_t announced; /* a digest of what the last table described; 0 if no mirror is open */
    wcast_version sent;
} wc_session;

struct wcast_relay {
    wc_path path;
    wcast_relay_options options;
    pid_t process;
    uint64_t site; /* equal among ranks whose names are the same file */
    wc_session session;
    wcast_version held;

    wc_feed feed;
    wc_mirror mirror;
    wc_buffer table; /* on its way */
    wc_buffer spare; /* a slot's worth, for a rank that needs one and has no mirror */
    bool staging;    /* a publisher has once needed a slot back, so rank 0 now sends copies */
    bool stuck;      /* a link may still use this memory, so none is reused or freed */

    wcast_nccl_id spent_id; /* the last one read from a file */
};

/* One step of the protocol in step.c. It may leave a slot claimed when it fails. */
wcast_status wc_relay_step(wcast_relay *relay, bool wait);

/* Builds a communicator and describes it as a link, which must be closed even after a failure. */
wcast_status wc_nccl_connect(wcast_relay *relay, const wcast_nccl_options *options,
                             wcast_link *link);

#endif
