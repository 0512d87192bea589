/* Joining and leaving a channel, and pinning its slots. */
#include "channel/protocol/channel.h"

#include <stdlib.h>

const wc_kind wc_channel_kind = {"channel", sizeof(wc_control)};

static wcast_status join(const wc_path *path, uint32_t participant_kind, bool create, wc_wait *wait,
                         wc_channel **out) {
    wc_channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return wc_fail_memory();
    wcast_status status = (create ? wc_segment_hold : wc_segment_open)(
        &channel->segment, path, &wc_channel_kind, participant_kind, wait);
    if (status != WCAST_OK) {
        free(channel);
        return status;
    }
    channel->control = channel->segment.body;
    channel->name = wc_path_name(&channel->segment.path);
    channel->is_subscriber = participant_kind == WC_PARTICIPANT_READER;
    atomic_init(&channel->references, 1);
    pthread_mutex_init(&channel->mutex, NULL);
    for (int slot = 0; slot < WCAST_MAX_SLOTS; slot++)
        channel->pins[slot].channel = channel;
    *out = channel;
    return WCAST_OK;
}

wcast_status wc_channel_hold(const wc_path *path, uint32_t participant_kind, wc_wait *wait,
                             wc_channel **channel) {
    return join(path, participant_kind, true, wait, channel);
}

wcast_status wc_channel_open(const wc_path *path, uint32_t participant_kind, wc_wait *wait,
                             wc_channel **out) {
    wc_channel *channel;
    WC_TRY(join(path, participant_kind, false, wait, &channel));
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK && atomic_load(&channel->control->arena) == 0)
        status = wait ? wc_wait_on(wait, &channel->control->published, "it to be created")
                      : wc_fail(WCAST_ERR_NOT_FOUND, "it is still being created");
    if (status == WCAST_OK)
        *out = channel;
    else
        wc_channel_release(channel);
    return status;
}

wc_channel *wc_channel_retain(wc_channel *channel) {
    atomic_fetch_add(&channel->references, 1);
    return channel;
}

void wc_channel_release(wc_channel *channel) {
    if (!channel || atomic_fetch_sub(&channel->references, 1) > 1)
        return;
    wc_segment_close(&channel->segment);
    pthread_mutex_destroy(&channel->mutex);
    free(channel);
}

void wc_channel_pin_slot(wc_channel *channel, uint32_t slot) {
    pthread_mutex_lock(&channel->mutex);
    if (channel->pins[slot].count++ == 0)
        atomic_fetch_or(&channel->segment.entry->words[WC_WORD_PINS], wc_bit(slot));
    pthread_mutex_unlock(&channel->mutex);
}

uint32_t wc_channel_pin(wc_channel *channel) {
    for (;;) {
        uint64_t head = atomic_load(&channel->control->head);
        uint32_t slot = wc_head_slot(head);
        if (slot >= WCAST_MAX_SLOTS)
            return WC_NO_SLOT;
        wc_channel_pin_slot(channel, slot);
        if (atomic_load(&channel->control->head) == head)
            return slot;
        wc_channel_unpin(channel, slot);
    }
}

void wc_channel_unpin(wc_channel *channel, uint32_t slot) {
    pthread_mutex_lock(&channel->mutex);
    if (--channel->pins[slot].count == 0)
        atomic_fetch_and(&channel->segment.entry->words[WC_WORD_PINS], ~wc_bit(slot));
    pthread_mutex_unlock(&channel->mutex);
    wc_futex_wake(&channel->control->freed);
}

size_t wc_channel_own_pins(wc_channel *channel, uint32_t slot) {
    pthread_mutex_lock(&channel->mutex);
    size_t count = channel->pins[slot].count;
    pthread_mutex_unlock(&channel->mutex);
    return count;
}

void wc_channel_pin_revocable(wc_channel *channel, uint32_t slot) {
    atomic_fetch_or(&channel->segment.entry->words[WC_WORD_REVOCABLE_PINS], wc_bit(slot));
}

/* A claim reads the pins and then the revocable pins, so it finds the slot in one of them. */
void wc_channel_make_revocable(wc_channel *channel, uint32_t slot) {
    wc_channel_pin_revocable(channel, slot);
    wc_channel_unpin(channel, slot);
}

/* This is a write and not a load, so that it is ordered with the write by which a claim clears the
 * pin. If this comes first, so did every read of the slot. */
bool wc_channel_holds_revocable(wc_channel *channel, uint32_t slot) {
    return atomic_fetch_or(&channel->segment.entry->words[WC_WORD_REVOCABLE_PINS], 0) &
           wc_bit(slot);
}

void wc_channel_unpin_revocable(wc_channel *channel, uint32_t slot) {
    atomic_fetch_and(&channel->segment.entry->words[WC_WORD_REVOCABLE_PINS], ~wc_bit(slot));
}

static void unpin_when_done(void *context, bool ok) {
    (void)ok;
    struct wc_pin *pin = context;
    wc_channel_unpin(pin->channel, (uint32_t)(pin - pin->channel->pins));
}

wc_completion wc_channel_unpinner(wc_channel *channel, uint32_t slot) {
    return (wc_completion){unpin_when_done, &channel->pins[slot]};
}

void wc_channel_announce_mirror(wc_channel *channel) {
    atomic_fetch_add(&channel->control->mirrors, 1);
    wc_futex_wake(&channel->control->published);
}

void wc_channel_reroute(wc_channel *channel) {
    atomic_fetch_add(&channel->control->routes, 1);
    wc_futex_wake(&channel->control->published);
}
