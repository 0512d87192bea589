/* A mirror is a channel that repeats the versions of another, its source, under the same numbers.
 * This is the side that writes one, for the host mirror and for relays alike.
 *
 *     wc_mirror_keep_only    lets go of what the source has released
 *     wc_mirror_claim        takes a slot, once there is a version that the mirror lacks
 *     wc_mirror_copy         fills it from a slot of the source, and commits; or else
 *     wc_mirror_carry ...    fill it in some other way, and then
 *     wc_mirror_commit
 *
 * The claim comes before the source's slot is pinned, so that a slow reader of a mirror never holds
 * up the learner. A kept version may arrive after a newer one, and then leaves the head alone. */
#ifndef WC_CHANNEL_MIRROR_H
#define WC_CHANNEL_MIRROR_H

#include "channel/protocol/meta.h"
#include "channel/writer/writer.h"
#include "copy/copy_list.h"

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_mirror {
    wc_writer writer;
    wc_claim *claim;    /* the slot being filled, if any */
    wcast_version head; /* at the time of the claim; claim->previous holds it, if not NULL */
    wc_copy_list copies;
    WC_ARRAY(uint8_t) selection;
    wc_meta meta;
} wc_mirror;

typedef struct wc_mirror_config {
    wc_path path;
    wc_numbering numbering;
    wc_arena_config arena;
    /* Which device copies: the GPU of the mirror or of its source, or else the host. */
    wcast_device copier;
    /* It gives way to any other owner, and builds on the version that an earlier mirror left. */
    bool yields;
} wc_mirror_config;

static inline bool wc_mirror_is_open(const wc_mirror *mirror) {
    return mirror->writer.channel != NULL;
}

/* Whether it is open, and is the mirror that wc_mirror_open would make. */
bool wc_mirror_fits(const wc_mirror *mirror, const wc_mirror_config *config);

/* Opens a mirror that is closed. It needs wc_mirror_close even if this fails. */
wcast_status wc_mirror_open(wc_mirror *mirror, const wc_mirror_config *config, wc_wait *wait);

/* Gives back a claimed slot. Unless the learner has `finished`, or was reported lost, it is
 * unreachable from then on. Fails as wc_writer_close does. */
wcast_status wc_mirror_close(wc_mirror *mirror, bool finished);

/* The number of the mirror's newest version, or 0 if that is none of its source's. */
uint64_t wc_mirror_newest(const wc_mirror *mirror);

/* Whether that version is its newest, or kept. */
bool wc_mirror_has(const wc_mirror *mirror, uint64_t number);

/* Releases every kept version that is not listed. */
wcast_status wc_mirror_keep_only(wc_mirror *mirror, const wcast_kept *kept, wc_wait *wait);

/* Claims a slot for version `number` or a later one, unless one is claimed. Fails with
 * WCAST_ERR_LIMIT if the mirror has too few slots for it beside those that it keeps. */
wcast_status wc_mirror_claim(wc_mirror *mirror, uint64_t number, wc_wait *wait);

/* Gives back the claimed slot, if any. */
void wc_mirror_abandon(wc_mirror *mirror);

/* Gives the tensors that `changed` marks WC_SKIP the values that they have in the mirror's head.
 * claim->previous must not be NULL. */
wcast_status wc_mirror_carry(wc_mirror *mirror, const uint8_t *changed);

/* Fills the claimed slot with one of the mirror's own kept versions. */
wcast_status wc_mirror_start_from(wc_mirror *mirror, uint64_t kept);

/* `changed` marks with WC_COPY the tensors that may differ from the head's; NULL means all. */
void wc_mirror_commit(wc_mirror *mirror, wcast_version version, bool keep, const uint8_t *changed);

/* Copies what the claimed slot lacks from a pinned slot of the source, and commits it. */
wcast_status wc_mirror_copy(wc_mirror *mirror, wc_arena *source, uint32_t slot, bool keep);

/* The lowest version number that pinning the source's head could give, or 0 if it would give none.
 * A single slot that is being overwritten counts, since with a busy learner it is hardly ever in
 * another state. */
uint64_t wc_mirror_upcoming(const wc_arena *source);

static inline bool wc_kept_has(const wcast_kept *kept, uint64_t number) {
    for (size_t i = 0; i < kept->count; i++)
        if (kept->versions[i] == number)
            return true;
    return false;
}

#endif
