/* One process's view of a channel's arena: its layout, its slots with their headers, and the
 * version in which each tensor was last modified. arena.c makes and maps it, and versions.c reads
 * what the slots hold. */
#ifndef WC_CHANNEL_ARENA_H
#define WC_CHANNEL_ARENA_H

#include "channel/protocol/participants.h"
#include "device/cleanup.h"

#include <weightcast/subscriber.h>

/* Must not move while open. A zeroed one is closed. */
typedef struct wc_arena {
    wc_channel *channel; /* borrowed */
    wc_arena_info info;  /* a private copy, validated */
    wc_arena_header *header;
    wc_layout layout;
    wc_mapping mapping;
    bool writable;

    bool is_mapped;         /* `device` is settled, so slots can be mapped as they are met */
    wcast_device device;    /* the host, or the GPU in whose context the slots are mapped */
    uint64_t removals_seen; /* the header's count, when mappings were last dropped */
    wc_memory slots[WCAST_MAX_SLOTS];
    wc_mapping metas[WCAST_MAX_SLOTS]; /* see meta.h */

    /* The cleanup thread unmaps imported device memory that its owner has given up, unless this
     * handle pins the slot or has the writer lock. So take one of those before mapping a slot. */
    wc_cleanup cleanup;
    pthread_mutex_t mutex; /* guards the mapping and unmapping of slots */
} wc_arena;

/* What an owner asks of its arena. */
typedef struct wc_arena_config {
    const wc_layout *layout;
    wcast_device memory;
    uint32_t slot_count; /* or WC_GROWING */
    bool no_spare;       /* a growing arena begins with one slot */
    bool gpu_was_full;   /* the reason why `memory` is the host */
    wc_purpose purpose;
} wc_arena_config;

/* For the owner: makes the channel's next arena, without slots and not yet in use. */
wcast_status wc_arena_create(wc_arena *arena, wc_channel *channel, const wc_arena_config *config);

/* Maps the header of the arena in use, and no slot. Makes no CUDA call. */
wcast_status wc_arena_open(wc_arena *arena, wc_channel *channel, bool writable);

/* Maps every slot that exists now. Device memory is mapped for the GPU `device`. After a failure no
 * slot is mapped. */
wcast_status wc_arena_map(wc_arena *arena, wcast_device device);

/* Maps the slots unless they are mapped already: for `device` if that GPU can reach them, and
 * otherwise for the GPU that they are on. */
wcast_status wc_arena_map_near(wc_arena *arena, wcast_device device);

/* Maps a pinned or claimed slot, unless it is mapped already. It may have been added since the
 * others were mapped. */
wcast_status wc_arena_map_slot(wc_arena *arena, uint32_t slot);

/* Maps the file for a slot's meta, as arena->metas[slot]. It is unmapped with the slot. */
wcast_status wc_arena_map_meta(wc_arena *arena, uint32_t slot);

/* Unmaps the slots that have been removed. It costs one load if there are none. */
void wc_arena_drop_removed(wc_arena *arena);

static inline bool wc_arena_has_removed(const wc_arena *arena) {
    return atomic_load(&arena->header->removals) != arena->removals_seen;
}

/* To add or remove a slot in host memory takes the writer lock. Only the owner can add or remove
 * one on a GPU. `remedy` is the advice for the message if there is no room, or NULL. */
wcast_status wc_arena_add_slot(wc_arena *arena, uint32_t slot, const char *remedy);

/* The same in steps, so that the slow one needs no lock:
 *
 *     wc_new_slot_begin      with the writer lock: names the slot in `changing`, and makes its file
 *     wc_new_slot_allocate   gives the file its pages, and maps them
 *     wc_new_slot_finish     with the lock again, if wc_new_slot_stands: makes the slot present
 *     wc_new_slot_close      follows every successful begin, and frees what was not used
 *
 * Another publisher that looks for a slot in between cannot tell the adder from one that died, and
 * removes the file, which cuts the allocation short. So nobody ever waits for an adder that has let
 * go of the lock. */
typedef struct wc_new_slot {
    uint32_t slot;
    int fd; /* of its file, or -1 on a GPU */
    wc_memory memory;
    bool is_present;
} wc_new_slot;

wcast_status wc_new_slot_begin(wc_new_slot *added, wc_arena *arena, uint32_t slot);
wcast_status wc_new_slot_allocate(wc_new_slot *added, const wc_arena *arena, const char *remedy);

/* With the writer lock: whether the slot is still this adder's to finish. */
bool wc_new_slot_stands(const wc_new_slot *added, const wc_arena *arena);

/* `status` is the allocation's. After any failure the slot's files are removed. */
wcast_status wc_new_slot_finish(wc_new_slot *added, wc_arena *arena, wcast_status status);
void wc_new_slot_close(wc_new_slot *added);

/* Removes a claimed slot. The caller passes the result to wc_memory_destroy, which is slow, once it
 * has let go of its locks. */
wc_memory wc_arena_remove_slot(wc_arena *arena, uint32_t slot);

/* Removes the files of a slot that is half added or half removed, as by a process that died. */
void wc_arena_repair(wc_arena *arena);

/* Leaves the thread's error message as it is. */
void wc_arena_close(wc_arena *arena);

/* The path of a file that lasts as long as the arena does. */
wc_path wc_arena_path(const wc_arena *arena, const char *suffix);

static inline uint64_t wc_arena_slots(const wc_arena *arena) {
    return atomic_load(&arena->header->present);
}

static inline bool wc_arena_is_current(const wc_arena *arena) {
    return atomic_load(&arena->channel->control->arena) == arena->info.serial;
}

/* Whether its slots are device memory that another handle has made. */
static inline bool wc_arena_is_imported(const wc_arena *arena) {
    return arena->info.on_gpu && arena->info.owner != arena->channel->segment.participant_id;
}

/* Whether its slots ended with their owner. One system call if they are on a GPU. */
static inline bool wc_arena_is_orphaned(const wc_arena *arena) {
    return arena->info.on_gpu && !wc_owned_by(&arena->channel->segment, arena->info.owner);
}

/* Whether what has been read from a mapped slot may be undefined, because its owner has gone. */
static inline bool wc_arena_has_lost(const wc_arena *arena, uint32_t slot) {
    return wc_arena_is_orphaned(arena) || wc_memory_check(&arena->slots[slot]) != WCAST_OK;
}

/* Whether a GPU may be using the slots. Making and freeing one can then stall a GPU. */
static inline bool wc_arena_is_used_by_gpu(const wc_arena *arena) {
    return arena->info.on_gpu || atomic_load(&arena->channel->control->was_pinned);
}

/* The version that a slot holds. Rely on it only while the slot is the head, kept or pinned. */
wcast_version wc_arena_version_in(const wc_arena *arena, uint32_t slot);

/* The version that the head's slot holds, or all zeros. It takes no pin, so check afterwards that
 * the arena is still current. */
wcast_version wc_arena_newest(const wc_arena *arena);

static inline bool wc_same_version(const wcast_version *a, const wcast_version *b) {
    return a->number == b->number && a->channel_id == b->channel_id;
}

/* Pins and maps the slot of version `number`, or with 0 of the head. Gives WC_NO_SLOT if this arena
 * has no such version to be had. It waits only for a publisher that wants that very slot. */
wcast_status wc_arena_pin(wc_arena *arena, uint64_t number, wc_wait *wait, uint32_t *slot);

/* The slot of the kept version `number`, or with 0 the head's; WC_NO_SLOT if there is none. */
uint32_t wc_arena_find_slot(const wc_arena *arena, uint64_t number);

/* Pins and maps a slot without ever holding a pin that a publisher would wait for, and waits for
 * none itself. Gives the slot's version, or all zeros and no pin if it is being written. That and
 * all else that is read from the slot count only while wc_channel_holds_revocable says so. */
wcast_status wc_arena_pin_revocable(wc_arena *arena, uint32_t slot, wcast_version *version);

/* List the versions in those slots, or the kept ones, in rising order, and return how many. */
size_t wc_arena_list(const wc_arena *arena, uint64_t slots, uint64_t numbers[WCAST_MAX_SLOTS]);
size_t wc_arena_kept(const wc_arena *arena, uint64_t numbers[WCAST_MAX_SLOTS]);

/* Fails with WCAST_ERR_NOT_FOUND, listing the versions that can be had. */
wcast_status wc_arena_fail_missing(const wc_arena *arena, uint64_t number);

/* Gives a version `since` such that a tensor which has not been modified after it is the same in
 * `held` and `wanted`. Gives 0 if there is none, so that everything must be copied. */
uint64_t wc_arena_common_ancestor(const wc_arena *arena, const wcast_version *held,
                                  const wcast_version *wanted);

/* Marks with `action` the tensors that changed after version `since`, and the rest WC_SKIP. */
void wc_arena_select_changed(const wc_arena *arena, uint64_t since, uint8_t action,
                             uint8_t *selection);

/* Whether every tensor changed after version `since`. This is quicker than a selection. */
static inline bool wc_arena_all_changed(const wc_arena *arena, uint64_t since) {
    return since == 0 || atomic_load(&arena->header->all_changed) > since;
}

/* Records that `version` modifies the tensors marked WC_COPY, or all of them if `selection` is
 * NULL. The caller holds the writer lock. */
void wc_arena_note_modified(wc_arena *arena, uint64_t version, const uint8_t *selection);

#endif
