/* Brings on the giving back of slots, which otherwise takes seconds of idleness. */
#ifndef TESTS_CHANNEL_IDLE_H
#define TESTS_CHANNEL_IDLE_H

#include "channel/publisher/publisher.h"

#include <unistd.h>

static inline uint32_t slot_count(const wcast_publisher *publisher) {
    return wc_bit_count(wc_arena_slots(&publisher->writer.arena));
}

/* Makes every slot look as if it had last been used long ago. */
static inline void backdate_slots(const wcast_publisher *publisher) {
    for (int slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        atomic_store_explicit(&publisher->writer.arena.header->imprints[slot].used_ns, INT64_MIN,
                              memory_order_relaxed);
}

static inline void wake_suppliers(const wcast_publisher *publisher) {
    wc_futex_wake(&publisher->writer.channel->control->supply_futex);
}

/* Waits until all but `remaining` have been given back, and the last giver has left the turn. */
static inline void await_slot_count(const wcast_publisher *publisher, uint32_t remaining) {
    backdate_slots(publisher);
    wake_suppliers(publisher);
    while (slot_count(publisher) > remaining ||
           atomic_load(&publisher->writer.channel->control->turn) != 0) {
        usleep(200);
        backdate_slots(publisher);
    }
}

#endif
