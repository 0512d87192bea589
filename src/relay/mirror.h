/* Where a rank puts a version: in its mirror, which is an ordinary channel that takes its numbers
 * from the source, or if it keeps none in a private buffer. */
#ifndef WC_RELAY_MIRROR_H
#define WC_RELAY_MIRROR_H

#include "channel/host_mirror.h"

/* Private memory on the host or a GPU. A zeroed one is empty. */
typedef struct wc_buffer {
    void *data;
    size_t size_bytes;
    wcast_device device;
    const wc_gpu *gpu;
} wc_buffer;

/* Does nothing if it already has that size. */
wcast_status wc_buffer_reserve(wc_buffer *buffer, wcast_device device, size_t size_bytes);
void wc_buffer_free(wc_buffer *buffer);

/* Copies between the host and `device`, or within either, and waits for the end. */
wcast_status wc_copy_through(wcast_device device, void *to, const void *from, size_t size_bytes);

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_mirror {
    wc_writer writer;
    bool has_name;
    wc_claim *claim; /* the slot being filled, if any */
} wc_mirror;

typedef struct wc_mirror_plan {
    const wc_path *home;
    bool has_name;          /* else it is its GPU's companion of the channel */
    uint64_t id, inherited; /* the source's */
    const wc_layout *layout;
    wcast_device device;
    uint32_t slot_count;
} wc_mirror_plan;

static inline bool wc_mirror_is_open(const wc_mirror *mirror) {
    return mirror->writer.channel != NULL;
}

/* Keeps an open mirror that fits the plan, and replaces any other. */
wcast_status wc_mirror_open(wc_mirror *mirror, const wc_mirror_plan *plan, wc_wait *wait);

/* Makes the subscribers of `home` choose their route again, if this is its companion. */
void wc_mirror_announce(const wc_mirror *mirror, const wc_path *home);

/* Claims a slot unless one is claimed, and gives its address. */
wcast_status wc_mirror_claim(wc_mirror *mirror, wc_wait *wait, void **slot);

/* Commits the claimed slot, if any, as that version. With NULL, or a version that the mirror
 * already has, gives it back. */
void wc_mirror_finish(wc_mirror *mirror, const wcast_version *version);

/* No slot may be claimed. Subscribers take the learner for lost unless it has `finished`. */
void wc_mirror_close(wc_mirror *mirror, bool finished);

#endif
