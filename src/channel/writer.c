/* The turn, claims and commits. */
#include "channel/writer.h"

#include "base/clock.h"

#include <inttypes.h>
#include <stdio.h>

/* How long a publisher that has just had the turn stands back for one that waits. */
#define COURTESY_NS (WCAST_SECOND / 2000)

/* The caller holds the turn, so nobody else writes a counter. */
static void add(_Atomic int64_t *counter, int64_t amount) {
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount,
                          memory_order_relaxed);
}

/* A dead holder's claims are void. It may have labelled one just before it could move the head,
 * and that number will be used again. */
static void void_claims(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    uint64_t claimed = atomic_load(&control->writing);
    uint32_t head_slot = wc_head_slot(atomic_load(&control->head));
    if (head_slot < WCAST_MAX_SLOTS)
        claimed &= ~wc_bit(head_slot);
    atomic_fetch_or(&control->suspect, claimed);
    atomic_store(&control->writing, 0);
}

/* Adds a hold, taking the turn if there was none. */
static bool try_hold(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    pthread_mutex_lock(&writer->mutex);
    wc_baton_result turn = WC_BATON_TAKEN;
    if (writer->holds == 0) {
        turn = wc_baton_take(&writer->channel->segment, &control->turn);
        if (turn != WC_BATON_BUSY && atomic_load(&control->writing) != 0)
            void_claims(writer);
        writer->newest = atomic_load(&control->head);
        writer->full_due = atomic_load(&control->full_due);
    }
    writer->holds += turn != WC_BATON_BUSY;
    pthread_mutex_unlock(&writer->mutex);
    return turn != WC_BATON_BUSY;
}

/* A publisher in a tight loop would have the turn back before a sleeping one could wake. Handing
 * it over instead would give it to a process that may be stopped. */
static void stand_back(wc_control *control) {
    if (!atomic_load(&control->turn_wanted) || atomic_load(&control->turn) != 0)
        return;
    atomic_store(&control->turn_wanted, 0);
    wc_wait wait = wc_wait_for(COURTESY_NS);
    wait.firm = true; /* its status is dropped, and an interrupt must not be */
    uint64_t head = atomic_load(&control->head);
    while (atomic_load(&control->head) == head &&
           wc_wait_on(&wait, &control->freed, "another publisher") == WCAST_OK) {
    }
}

wcast_status wc_writer_begin(wc_writer *writer, wc_wait *wait) {
    wc_control *control = writer->channel->control;
    stand_back(control);
    if (try_hold(writer))
        return WCAST_OK;
    wcast_status status;
    do {
        atomic_store(&control->turn_wanted, 1);
        status = wc_wait_on(wait, &control->freed, "another publisher's turn to end");
    } while (status == WCAST_OK && !try_hold(writer));
    atomic_store(&control->turn_wanted, 0);
    if (status == WCAST_ERR_TIMEOUT)
        wc_set_message("%s (pid %d)", wcast_last_error(),
                       wc_roster_pid(&writer->channel->segment, atomic_load(&control->turn)));
    return status;
}

void wc_writer_end(wc_writer *writer) {
    wc_control *control = writer->channel->control;
    pthread_mutex_lock(&writer->mutex);
    if (--writer->holds == 0)
        wc_baton_drop(&writer->channel->segment, &control->turn);
    pthread_mutex_unlock(&writer->mutex);
    wc_bell_ring(&control->freed);
}

/* Steps 1 to 3, in that order. */
static uint64_t free_slots(const wc_writer *writer) {
    const wc_segment *segment = &writer->channel->segment;
    wc_control *control = writer->channel->control;
    uint64_t taken = atomic_load(&control->writing);
    uint32_t head_slot = wc_head_slot(atomic_load(&control->head));
    if (head_slot < WCAST_MAX_SLOTS)
        taken |= wc_bit(head_slot);
    for (size_t i = 0, count = wc_roster_size(segment); i < count; i++)
        taken |= atomic_load(&segment->header->roster[i].words[WC_WORD_PINS]);
    return ~taken & UINT64_MAX >> (WCAST_MAX_SLOTS - writer->arena.shape.slot_count);
}

static bool reap_dead_readers(const wc_segment *segment) {
    bool reaped = false;
    for (size_t i = 0; i < wc_roster_size(segment); i++) {
        wc_entry *entry = &segment->header->roster[i];
        if (atomic_load(&entry->words[WC_WORD_PINS]) != 0)
            reaped |= wc_roster_reap(segment, entry);
    }
    return reaped;
}

static void name_readers(const wc_writer *writer) {
    const wc_segment *segment = &writer->channel->segment;
    char list[400] = "";
    size_t used = 0;
    for (size_t i = 0; i < wc_roster_size(segment); i++) {
        const wc_entry *entry = &segment->header->roster[i];
        uint64_t pins = atomic_load(&entry->words[WC_WORD_PINS]);
        for (uint32_t slot = 0; slot < writer->arena.shape.slot_count && used < sizeof list; slot++)
            if (pins & wc_bit(slot))
                used += (size_t)snprintf(list + used, sizeof list - used,
                                         "%spid %d pins version %" PRIu64, used ? ", " : "",
                                         atomic_load(&entry->pid),
                                         wc_arena_label(&writer->arena, slot).number);
    }
    wc_set_message("%s: %s; release those snapshots, or create it with more than %u slots",
                   wcast_last_error(), list, writer->arena.shape.slot_count);
}

static wcast_status await_free_slots(wc_writer *writer, wc_wait *wait, uint64_t *slots) {
    wc_control *control = writer->channel->control;
    wc_wait own = wc_wait_for(WCAST_FOREVER);
    int64_t started_ns = 0;
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK) {
        bool in_flight = atomic_load(&control->writing) != 0;
        *slots = free_slots(writer);
        if (*slots)
            break;
        if (reap_dead_readers(&writer->channel->segment))
            continue;
        started_ns = started_ns ? started_ns : wc_now_ns();
        status = wc_wait_on(in_flight ? &own : wait, &control->freed, "a free slot");
    }
    if (started_ns)
        add(&control->slot_wait_ns, wc_now_ns() - started_ns);
    if (status == WCAST_ERR_TIMEOUT)
        name_readers(writer);
    return status;
}

/* The slot with the newest contents is likeliest to be in cache, and has least to catch up on. A
 * dead publisher's GPU work may outlive its locks, so its slots come last of all. */
static uint32_t choose(const wc_arena *arena, uint64_t slots, uint64_t suspect) {
    if (slots & ~suspect)
        slots &= ~suspect;
    uint32_t best = (uint32_t)__builtin_ctzll(slots);
    for (uint32_t slot = best + 1; slot < arena->shape.slot_count; slot++)
        if (slots & wc_bit(slot) && atomic_load(&arena->header->labels[slot].version) >
                                        atomic_load(&arena->header->labels[best].version))
            best = slot;
    return best;
}

/* Leaves relays their slots while there is another to be had. */
static uint32_t choose_past_relays(const wc_writer *writer, uint64_t slots, uint64_t suspect) {
    wc_entry *roster = writer->channel->segment.header->roster;
    size_t count = wc_roster_size(&writer->channel->segment);
    uint64_t soft = 0;
    for (size_t i = 0; i < count; i++)
        soft |= atomic_load(&roster[i].words[WC_WORD_SOFT_PINS]);
    uint32_t slot =
        choose(&writer->arena, slots, slots & ~(suspect | soft) ? suspect | soft : suspect);
    for (size_t i = 0; soft & wc_bit(slot) && i < count; i++)
        atomic_fetch_and(&roster[i].words[WC_WORD_SOFT_PINS], ~wc_bit(slot));
    return slot;
}

wcast_status wc_writer_claim(wc_writer *writer, wc_wait *wait, wc_claim **out) {
    wc_control *control = writer->channel->control;
    uint64_t slots, suspect = atomic_load(&control->suspect);
    uint32_t previous_slot = wc_head_slot(writer->newest);
    if (previous_slot >= writer->arena.shape.slot_count && !writer->full_due)
        return wc_fail(WCAST_ERR_REFUSED, "its head is damaged");
    WC_TRY(await_free_slots(writer, wait, &slots));
    uint32_t slot = choose_past_relays(writer, slots, suspect);
    wc_claim *claim = *out = &writer->claims[slot];
    *claim = (wc_claim){.writer = writer,
                        .slot = slot,
                        .previous_slot = writer->full_due ? WC_NO_SLOT : previous_slot,
                        .stale = wc_arena_label(&writer->arena, slot),
                        .version = {.number = wc_head_version(writer->newest) + 1,
                                    .channel_id = atomic_load(&control->id)},
                        .claimed_ns = wc_now_ns()};
    atomic_fetch_or(&control->writing, wc_bit(slot));
    atomic_store(&writer->arena.header->labels[slot].version, 0);
    if (suspect & wc_bit(slot)) {
        claim->stale.number = 0;
        atomic_fetch_and(&control->suspect, ~wc_bit(slot));
    }
    pthread_mutex_lock(&writer->mutex);
    writer->holds++;
    pthread_mutex_unlock(&writer->mutex);
    return WCAST_OK;
}

void wc_writer_advance(wc_writer *writer, const wc_claim *claim) {
    writer->newest = wc_head(claim->version.number, claim->slot);
    writer->full_due = false;
}

static void count_commit(wc_control *control, int64_t claimed_ns) {
    int64_t now_ns = wc_now_ns();
    if (atomic_fetch_add_explicit(&control->publishes, 1, memory_order_relaxed) == 0)
        atomic_store_explicit(&control->first_commit_ns, now_ns, memory_order_relaxed);
    atomic_store_explicit(&control->last_commit_ns, now_ns, memory_order_relaxed);
    add(&control->publish_ns, now_ns - claimed_ns);
}

static void move_head(const wc_claim *claim) {
    wc_control *control = claim->writer->channel->control;
    WC_RANGE("commit", claim->writer->channel->name, claim->version.number);
    wc_label *label = &claim->writer->arena.header->labels[claim->slot];
    /* The head's store releases these to whoever reads the head. */
    atomic_store_explicit(&label->step, claim->version.step, memory_order_release);
    atomic_store_explicit(&label->id, claim->version.channel_id, memory_order_release);
    atomic_store_explicit(&label->version, claim->version.number, memory_order_release);
    atomic_store_explicit(&control->id, claim->version.channel_id, memory_order_release);
    atomic_store(&control->head, wc_head(claim->version.number, claim->slot));
    wc_bell_ring(&control->published);
    atomic_store_explicit(&control->full_due, 0, memory_order_release);
    count_commit(control, claim->claimed_ns);
}

void wc_claim_finish(wc_claim *claim, bool commit) {
    wc_writer *writer = claim->writer;
    if (commit)
        move_head(claim);
    atomic_fetch_and(&writer->channel->control->writing, ~wc_bit(claim->slot));
    wc_writer_end(writer);
}

static void finish_when_done(void *claim, bool ok) {
    wc_claim_finish(claim, ok);
}

wc_completion wc_claim_committer(wc_claim *claim) {
    return (wc_completion){finish_when_done, claim};
}
