/* What a channel keeps in shared memory: the control block in its segment, which lasts as long as
 * the channel, and an arena in a data file, which a new owner may replace. Each of an arena's slots
 * is an allocation of its own, a file or device memory.
 *
 * The protocol, all of whose accesses are sequentially consistent:
 *
 *     publisher, holding the writer lock        reader
 *       1. read the slots marked as writing       a. read the head
 *       2. read the head, then the kept slots     b. add its slot to the own pins
 *       3. read every reader's pins               c. read the head again; if it moved, start over
 *       4. mark a slot in none of them; read      d. read the slot
 *          the pins again, and start over if      e. remove the pin
 *          they have it
 *       5. clear the slot's header, and fill it
 *       6. write the header, and move the head
 *       7. clear the slot's mark
 *
 * Steps 1 to 4 are called claiming the slot, and step 6 committing it.
 *
 * Steps 6 and 7 may run on the completion thread while the next publish is at 1 to 3. A slot passes
 * from "writing" to "head" to "kept" or "pinned", which is the order in which a claim looks for it,
 * so the claim always finds it in one of them. If 3 misses b, then c sees a head that has left the
 * slot.
 *
 * A reader that wants a version by number pins a slot that need not be the head. At c it reads the
 * slot's mark and then its header: either it sees the mark, or step 4 sees its pin.
 *
 * An idle slot is claimed in the same way before it is freed, so it is never freed under a reader.
 * A slot in host memory is added in steps, of which the slow one needs no lock; see arena.h.
 *
 * With a single slot, the publisher takes the head off it before step 1. Readers that come then
 * wait. They hold no pin until the slot is marked, so that the publisher can claim it, and one from
 * then on, so that they get the new version before it is overwritten again. A relay or the
 * mirror thread does not wait, but pins the old version as if by number.
 *
 * A relay reads for as long as a network takes, so after c it trades its pin for a revocable one. A
 * publisher that has no other slot, and can add none, clears that pin and writes, and the relay
 * discards what it read. A remote's pusher takes the revocable pin at b already and then reads the
 * slot's mark, so no publisher waits for it even if it is stopped.
 *
 * tests/model has SPIN models of all this. */
#ifndef WC_CHANNEL_CONTROL_H
#define WC_CHANNEL_CONTROL_H

#include "base/notice.h"
#include "base/util.h"
#include "device/memory.h"
#include "shm/roster.h"

#include <weightcast/subscriber.h>

enum {
    WC_PARTICIPANT_READER = WC_PARTICIPANT_COMMONEST,
    WC_PARTICIPANT_PUBLISHER,
    WC_PARTICIPANT_RELAY,    /* or a remote's pusher */
    WC_PARTICIPANT_OBSERVER, /* a publisher that is no part of the learner until it publishes */
    WC_PARTICIPANT_FETCHER   /* it fetches from a remote, or stands by to */
};

/* A participant's words in the roster. Only this folder reads and writes them. */
enum {
    WC_WORD_PINS,    /* one bit for each slot */
    WC_WORD_SEEN,    /* the number of the last version that it read */
    WC_WORD_HOME_ID, /* in a mirror: its participant id in the channel itself, for observers */
    WC_WORD_ROUTE,   /* a wcast_route */
    WC_WORD_REVOCABLE_PINS, /* one bit for each slot; a publisher may clear one */
    WC_WORD_HAS_ROLE        /* its text in the control block's `roles` is written */
};
enum { WC_WORD_ARRIVED = WC_WORD_SEEN };     /* a publisher uses that word so; see learner.h */
enum { WC_WORD_SEEN_RUN = WC_WORD_HOME_ID }; /* in the channel itself: the run of what it read */
enum { WC_WORD_INTENT = WC_WORD_HOME_ID };   /* of a publisher or a fetcher: a wc_intent */
enum { WC_WORD_REMOTE = WC_WORD_SEEN };      /* of a fetcher: a digest of its remote's address */

/* How a fetcher's mirror gives way to a learner. The learner finds that the owner yields, says that
 * it wants the name, and waits. Fetchers close the mirror and open none while anyone says so. */
typedef enum wc_intent {
    WC_INTENT_NONE,
    WC_INTENT_YIELDS,
    WC_INTENT_OWNS,
    WC_INTENT_RESUMES /* a fetcher's learner wants the remote's last version before it starts */
} wc_intent;

/* The head is a version's number and its slot in one word. After a take-over that replaced the
 * arena, and while a single slot is overwritten, it has a number but no slot. */
#define WC_NO_SLOT UINT32_MAX
#define WC_MAX_VERSION (UINT64_MAX >> 8)

static inline uint64_t wc_head(uint64_t version, uint32_t slot) {
    return version << 8 | (uint8_t)(slot + 1);
}

static inline uint64_t wc_head_version(uint64_t head) {
    return head >> 8;
}

static inline uint32_t wc_head_slot(uint64_t head) {
    return (uint32_t)(head & 0xff) - 1;
}

/* The head's slot as a set of slots, which is empty if it has none. */
static inline uint64_t wc_head_bit(uint64_t head) {
    return wc_head_slot(head) < WCAST_MAX_SLOTS ? wc_bit(wc_head_slot(head)) : 0;
}

typedef struct wc_role {
    char text[WCAST_MAX_ROLE + 1];
} wc_role;

/* What the last look at a remote has found. */
typedef enum wc_fetch_outcome {
    WC_FETCH_PENDING,
    WC_FETCH_CURRENT,  /* this host has all that it should */
    WC_FETCH_NO_LOG,   /* no learner has come yet */
    WC_FETCH_RETRYING, /* a failure that may pass */
    WC_FETCH_FAILED
} wc_fetch_outcome;

/* Between a host's fetchers. The holder of the robust lock fetches, and answers the others. */
typedef struct wc_fetch_state {
    _Atomic uint64_t lock;
    _Atomic uint64_t requests; /* for a look at the remote */
    _Atomic uint64_t answered; /* their count when the last look began; written after `outcome` */
    _Atomic uint32_t outcome;
    _Atomic uint32_t has_version; /* the mirror has one of the log's run */
    _Atomic uint32_t is_kept_due; /* some kept version is still to come */
    wc_futex asked;
    wc_notice notice;
} wc_fetch_state;

typedef struct wc_control {
    /* What readers poll. Written by the holder of the writer lock. */
    _Alignas(64) _Atomic uint64_t head;
    _Atomic uint64_t id;        /* of the run: random, or a mirror's source's */
    _Atomic uint64_t arena;     /* the serial number of the data file in use; 0 before the first */
    _Atomic uint64_t routes;    /* rises when subscribers should choose their route again */
    _Atomic uint64_t mirrors;   /* rises when a relay announces a mirror on one of the GPUs */
    _Atomic uint64_t learner;   /* see learner.h */
    _Atomic uint64_t inherited; /* the last version of the learner before the present one */
    wc_futex published;

    /* Shared among the publishers. The writer lock is a robust lock, which one of them holds from
     * its first claim until it has no more claims in flight. */
    _Alignas(64) _Atomic uint64_t writer_lock;
    _Atomic uint64_t writing;            /* slots claimed and not yet committed or given back */
    _Atomic uint64_t kept;               /* slots whose versions stay until they are released */
    _Atomic uint64_t suspect;            /* slots that a dead publisher's GPU may have written */
    _Atomic uint32_t needs_full_version; /* the owner is new, and the next version must be whole */
    _Atomic uint32_t lock_wanted;        /* another publisher waits for the writer lock */
    _Atomic uint64_t group_owner;        /* the participant id of the last owner to form a group */
    _Atomic int64_t upstream;            /* 0 unless it is a mirror; see learner.h */

    /* For each suspect slot, the time until which that GPU may still be writing it. */
    _Alignas(64) _Atomic int64_t unsafe_until_ns[WCAST_MAX_SLOTS];

    /* Counters for observers, in relaxed order. */
    _Alignas(64) _Atomic uint64_t publishes;
    _Atomic int64_t publish_ns;   /* in all, from claim to commit */
    _Atomic int64_t slot_wait_ns; /* in all */
    _Atomic int64_t first_commit_ns;
    /* This one is written before the head moves. So whoever reads it after a head gets the time of
     * that commit or of a later one. */
    _Atomic int64_t last_commit_ns;
    _Atomic uint64_t coming; /* see early_wake.h */

    /* Woken when a slot or the writer lock may have come free, and when a reader has read. */
    _Alignas(64) wc_futex freed;

    /* From a further publisher to the owner of device memory, who alone can add a slot. */
    _Atomic uint32_t slot_wanted;
    wc_futex slot_thread_futex;
    _Atomic uint32_t was_pinned; /* some process has had CUDA pin one of the arena's host slots */

    /* Between subscribers and the owner's thread that fills the host mirror. */
    _Alignas(64) _Atomic uint64_t mirror_requests;
    _Atomic uint64_t mirrored;        /* the arena for which the mirror is up, or 0 */
    _Atomic uint64_t mirror_failures; /* raised after the two fields below are written */
    wc_futex mirror_futex;
    _Atomic uint32_t mirror_status; /* of the last attempt */
    char mirror_message[480];

    /* For remotes. */
    _Alignas(64) _Atomic uint64_t remote_number; /* a new learner numbers its versions after this */
    _Atomic uint64_t silent_head; /* a digest of a log's head whose writer was found to be gone */
    _Atomic uint64_t was_pushed;  /* there may be a table of other hosts */
    wc_fetch_state fetch;

    /* What each subscriber is to the learner, at the index of its entry in the roster. */
    wc_role roles[WCAST_MAX_PARTICIPANTS];
} wc_control;
static_assert(sizeof(wc_control) == 1856 + 32 * WCAST_MAX_PARTICIPANTS, "shared layout");

/* Which version a slot holds. It does not change while the slot is the head, kept or pinned. */
typedef struct wc_slot_header {
    _Atomic uint64_t version; /* 0 from its claim on, so that half a write is never trusted */
    _Atomic uint64_t id;
    _Atomic int64_t step;
    _Atomic uint64_t meta_bytes; /* see meta.h */
    _Atomic int64_t used_ns;     /* when it was last claimed or seen in use; in relaxed order */
} wc_slot_header;

/* The number is written last, so whoever reads it also sees the other fields. */
static inline void wc_slot_header_write(wc_slot_header *slot_header, wcast_version version) {
    atomic_store_explicit(&slot_header->step, version.step, memory_order_release);
    atomic_store_explicit(&slot_header->id, version.channel_id, memory_order_release);
    atomic_store_explicit(&slot_header->version, version.number, memory_order_release);
}

/* Marks an arena whose versions only its owner's kind can make, such as a reducer's or a moving
 * average's. All zeros means that any publisher can. */
typedef struct wc_purpose {
    uint64_t tag;     /* a successor reuses the arena only if it has the same tag */
    char refusal[96]; /* unless the tag is 0: why a plain publisher cannot attach */
} wc_purpose;

/* WC_GROWING is the slot_count of an arena that adds slots as they are needed. Such an arena
 * shrinks to WC_SLOTS_AT_REST when it is idle: the head, and one to write. */
enum { WC_GROWING = 0, WC_SLOTS_AT_REST = 2 };

/* The fields of an arena that never change. */
typedef struct wc_arena_info {
    uint64_t serial;
    uint64_t owner; /* the participant id of the one who made it */
    uint64_t tensor_count;
    uint64_t table_size_bytes;
    uint32_t slot_count; /* or WC_GROWING */
    uint16_t on_gpu;
    uint16_t gpu_was_full; /* why it is on the host */
    char uuid[48];         /* of its GPU */
    wc_purpose purpose;
} wc_arena_info;

/* The start of an arena's file. The layout's table follows `modified_versions`.
 *
 * A tensor's modified version is the version in which it last changed. It is written before the
 * head moves, and never falls. So it can only be too high, as after a publish that died, and that
 * merely costs a needless copy. */
typedef struct wc_arena_header {
    wc_arena_info info;
    _Alignas(64) _Atomic uint64_t present;     /* one bit for each slot that exists */
    _Atomic uint64_t removals;                 /* of slots, so far */
    _Atomic uint32_t changing;                 /* 1 + the slot being added or removed, or 0 */
    _Alignas(64) _Atomic uint64_t all_changed; /* the last version that modified every tensor */
    wc_slot_header slot_headers[WCAST_MAX_SLOTS];
    wc_export_descriptor descriptors[WCAST_MAX_SLOTS];
    _Atomic uint64_t modified_versions[];
} wc_arena_header;
static_assert(sizeof(wc_arena_header) == 8512, "shared layout");

#endif
