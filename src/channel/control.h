/* What a channel keeps in shared memory: the control block in its segment, which lasts as long as
 * the channel, and an arena in a part, which a new owner may replace.
 *
 * The protocol, all of whose accesses are sequentially consistent:
 *
 *     publisher, holding the turn             reader
 *       1. read the slots being written         a. read the head
 *       2. read the head                        b. add its slot to the own pins
 *       3. read every reader's pins             c. read the head again; if it moved, start over
 *       4. claim and fill a slot in none        d. read the slot
 *       5. move the head to it                  e. remove the pin
 *       6. clear its writing mark
 *
 * Steps 5 and 6 may run on the completion thread while the next publish is at 1 to 3, so a slot
 * passes from "being written" to "head" to "pinned" in the order in which a claim looks for it,
 * and is always found in one of them. If 3 misses b, then c sees a head that has left the slot.
 *
 * A relay reads for as long as a network takes, so after c it trades its pin for a soft one. A
 * publisher with no other slot clears that and writes, and the relay discards what it read. */
#ifndef WC_CHANNEL_CONTROL_H
#define WC_CHANNEL_CONTROL_H

#include "backend/memory.h"

enum { WC_ROLE_PUBLISHER = 1, WC_ROLE_READER, WC_ROLE_RELAY };

/* A participant's words in the roster. */
enum {
    WC_WORD_PINS,       /* one bit for each slot */
    WC_WORD_SEEN,       /* the number of the last version that it read */
    WC_WORD_HOME_BADGE, /* in a mirror: its badge in the channel itself, for observers */
    WC_WORD_ROUTE,      /* a wcast_route */
    WC_WORD_SOFT_PINS   /* one bit for each slot; a publisher may clear one */
};
enum { WC_WORD_ARRIVED = WC_WORD_SEEN }; /* a publisher's, in place of that one; see learner.h */

/* The head is a version's number and its slot in one word. After a take-over that replaced the
 * arena it has a number but no slot. */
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

typedef struct wc_control {
    /* What readers poll. Written by the holder of the turn. */
    _Alignas(64) _Atomic uint64_t head;
    _Atomic uint64_t id;        /* random; a mirror takes its source's */
    _Atomic uint64_t arena;     /* the serial number of the part in use; 0 before the first */
    _Atomic uint64_t routes;    /* rises when subscribers should choose their route again */
    _Atomic uint64_t learner;   /* see learner.h */
    _Atomic uint64_t inherited; /* the newest version when the owner took over, an earlier run's */
    wc_bell published;

    /* The publishers' own. */
    _Alignas(64) _Atomic uint64_t turn; /* a baton, held from a first claim to a last commit */
    _Atomic uint64_t writing;           /* slots claimed and not yet committed or given back */
    _Atomic uint64_t suspect;           /* slots that a dead publisher's GPU may still write */
    _Atomic uint32_t full_due;          /* the owner is new, and the next version must be whole */
    _Atomic uint32_t turn_wanted;       /* another publisher waits for the turn */
    _Atomic uint64_t tally;             /* the badge of the last owner to form a group */

    /* Counters for observers, in relaxed order. */
    _Alignas(64) _Atomic uint64_t publishes;
    _Atomic int64_t publish_ns;   /* in all, from claim to commit */
    _Atomic int64_t slot_wait_ns; /* in all */
    _Atomic int64_t first_commit_ns, last_commit_ns;

    /* Rung when a slot or the turn may have come free, and when a reader has read. */
    _Alignas(64) wc_bell freed;

    /* Between subscribers and the owner's keeper of the host mirror. */
    _Alignas(64) _Atomic uint64_t mirror_requests;
    _Atomic uint64_t mirrored;        /* the arena for which the mirror is up, or 0 */
    _Atomic uint64_t mirror_failures; /* raised after the two fields below are written */
    wc_bell mirror_bell;
    _Atomic uint32_t mirror_status;
    char mirror_message[480];
} wc_control;
static_assert(sizeof(wc_control) == 768, "shared layout");

/* Which version a slot holds. Steady while the slot is the head or pinned. */
typedef struct wc_label {
    _Atomic uint64_t version; /* 0 from its claim on, so that half a write is never trusted */
    _Atomic uint64_t id;
    _Atomic int64_t step;
} wc_label;

/* What makes an arena's versions. Only a plain one takes further publishers. */
enum { WC_PLAIN, WC_MOVING_AVERAGE, WC_REDUCER };

/* What an arena is for, and the room that this needs. All zeros is a plain one. */
typedef struct wc_arena_use {
    uint32_t purpose;
    uint32_t settings;    /* the purpose's own */
    uint64_t notes_bytes; /* on the host, zeros at first */
    uint64_t annex_bytes; /* behind the slots, in their memory */
} wc_arena_use;

/* The fields of an arena that never change. */
typedef struct wc_arena_shape {
    uint64_t serial;
    uint64_t tensor_count;
    uint64_t table_size_bytes;
    uint32_t slot_count;
    uint32_t on_gpu;
    wc_arena_use use;
    wc_export shared; /* if on a GPU */
} wc_arena_shape;

/* The start of an arena's file. The layout's table and the notes follow the stamps, and then, from
 * the next multiple of 64 KiB, the slots if they are on the host.
 *
 * A stamp is the version in which a tensor last changed. Stamps are written before the head moves
 * and never fall, so one that is too high, as from a publish that died, only costs a copy. */
typedef struct wc_arena_header {
    wc_arena_shape shape;
    _Alignas(64) _Atomic uint64_t all_changed; /* a stamp for every tensor at once */
    wc_label labels[WCAST_MAX_SLOTS];
    _Atomic uint64_t stamps[];
} wc_arena_header;
static_assert(sizeof(wc_arena_header) == 1856, "shared layout");

#endif
