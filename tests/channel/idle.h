/* Brings on the adding and giving back of slots, which otherwise wait for a pause. */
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
        atomic_store_explicit(&publisher->writer.arena.header->slot_headers[slot].used_ns,
                              INT64_MIN, memory_order_relaxed);
}

static inline void wake_slot_threads(const wcast_publisher *publisher) {
    wc_futex_wake(&publisher->writer.channel->control->slot_thread_futex);
}

static inline wc_growth growth_of(wcast_publisher *publisher) {
    pthread_mutex_lock(&publisher->writer.mutex);
    wc_growth growth = publisher->writer.growth;
    pthread_mutex_unlock(&publisher->writer.mutex);
    return growth;
}

/* If the last publish has planned a slot, makes that due now. */
static inline void hasten_planned_slot(wcast_publisher *publisher) {
    pthread_mutex_lock(&publisher->writer.mutex);
    publisher->writer.growth.due_ns = publisher->writer.growth.due_ns != 0;
    pthread_mutex_unlock(&publisher->writer.mutex);
    wake_slot_threads(publisher);
}

/* The same, and waits until the slot thread has added it or decided not to. */
static inline void await_planned_slot(wcast_publisher *publisher) {
    hasten_planned_slot(publisher);
    for (wc_growth now; (now = growth_of(publisher)).due_ns || now.is_adding;)
        usleep(100);
}

/* Waits until only `remaining` slots are left, and the slot thread has let go of the writer
 * lock. */
static inline void await_slot_count(wcast_publisher *publisher, uint32_t remaining) {
    await_planned_slot(publisher);
    backdate_slots(publisher);
    wake_slot_threads(publisher);
    while (slot_count(publisher) > remaining ||
           atomic_load(&publisher->writer.channel->control->writer_lock) != 0) {
        usleep(200);
        backdate_slots(publisher);
    }
}

#endif
