/* Every scan of a channel's roster. All accesses are sequentially consistent, as in control.h. */
#include "channel/protocol/participants.h"

#include <string.h>

/* NOLINTBEGIN(bugprone-macro-parentheses): `entry` is the name that it declares */
#define FOR_EACH_ENTRY(entry, channel)                                                             \
    for (wc_entry *entry = (channel)->segment.header->roster,                                      \
                  *end = entry + wc_roster_size(&(channel)->segment);                              \
         entry < end; entry++)
/* NOLINTEND(bugprone-macro-parentheses) */

static uint64_t word_of(const wc_entry *entry, int word) {
    return atomic_load(&entry->words[word]);
}

/* The last version of the channel's present run that the participant has read, or 0. It clears the
 * number before it changes the run, and they are read here in the opposite order. */
static uint64_t seen_by(const wc_channel *channel, const wc_entry *entry) {
    bool is_of_run = word_of(entry, WC_WORD_SEEN_RUN) == atomic_load(&channel->control->id);
    return is_of_run ? word_of(entry, WC_WORD_SEEN) : 0;
}

static bool is_alive(const wc_channel *channel, const wc_entry *entry) {
    return wc_roster_alive(&channel->segment, atomic_load(&entry->participant_id));
}

static bool reads_host_mirror(const wc_entry *entry) {
    return word_of(entry, WC_WORD_ROUTE) == WCAST_ROUTE_HOST_MIRROR;
}

static wc_role *shared_role(const wc_channel *channel, const wc_entry *entry) {
    return &channel->control->roles[entry - channel->segment.header->roster];
}

/* The copy ends in a NUL whatever shared memory holds. */
static wc_role role_of(const wc_channel *channel, const wc_entry *entry) {
    wc_role role = {0};
    if (word_of(entry, WC_WORD_HAS_ROLE))
        memcpy(role.text, shared_role(channel, entry)->text, WCAST_MAX_ROLE);
    return role;
}

wcast_status wc_role_of(const char *text, wc_role *role) {
    text = text ? text : "actor";
    size_t length = strnlen(text, WCAST_MAX_ROLE + 1);
    if (length == 0 || length > WCAST_MAX_ROLE)
        return wc_fail(length ? WCAST_ERR_LIMIT : WCAST_ERR_INVALID,
                       "a role must have 1 to %d bytes, not \"%.200s\"", WCAST_MAX_ROLE, text);
    *role = (wc_role){0};
    memcpy(role->text, text, length);
    return WCAST_OK;
}

void wc_channel_set_role(wc_channel *channel, const wc_role *role) {
    *shared_role(channel, channel->segment.entry) = *role;
    atomic_store(&channel->segment.entry->words[WC_WORD_HAS_ROLE], 1);
}

void wc_channel_set_route(wc_channel *channel, wcast_route route) {
    atomic_store(&channel->segment.entry->words[WC_WORD_ROUTE], route);
}

void wc_channel_clear_seen(wc_channel *channel) {
    atomic_store(&channel->segment.entry->words[WC_WORD_SEEN], 0);
}

void wc_channel_raise_seen(wc_channel *channel, const wcast_version *version) {
    wc_entry *entry = channel->segment.entry;
    uint64_t run = atomic_load(&channel->control->id);
    if (version->channel_id != 0 && version->channel_id != run)
        return;
    if (word_of(entry, WC_WORD_SEEN_RUN) != run) {
        wc_channel_clear_seen(channel);
        atomic_store(&entry->words[WC_WORD_SEEN_RUN], run);
    }
    if (version->number <= word_of(entry, WC_WORD_SEEN))
        return;
    atomic_store(&entry->words[WC_WORD_SEEN], version->number);
    wc_futex_wake(&channel->control->freed); /* a publisher may be counting readers */
}

void wc_channel_set_home(wc_channel *mirror, const wc_channel *home) {
    atomic_store(&mirror->segment.entry->words[WC_WORD_HOME_ID], home->segment.participant_id);
}

static uint64_t union_of(const wc_channel *channel, int word) {
    uint64_t slots = 0;
    FOR_EACH_ENTRY (entry, channel)
        slots |= word_of(entry, word);
    return slots;
}

uint64_t wc_channel_pins(const wc_channel *channel) {
    return union_of(channel, WC_WORD_PINS);
}

uint64_t wc_channel_revocable_pins(const wc_channel *channel) {
    return union_of(channel, WC_WORD_REVOCABLE_PINS);
}

uint64_t wc_channel_host_mirror_pins(const wc_channel *channel) {
    uint64_t slots = 0;
    FOR_EACH_ENTRY (entry, channel)
        if (reads_host_mirror(entry))
            slots |= word_of(entry, WC_WORD_PINS);
    return slots;
}

uint64_t wc_channel_in_use(const wc_channel *channel) {
    uint64_t slots = wc_head_bit(atomic_load(&channel->control->head));
    slots |= atomic_load(&channel->control->kept);
    return slots | wc_channel_pins(channel);
}

void wc_channel_revoke_pins(const wc_channel *channel, uint32_t slot) {
    FOR_EACH_ENTRY (entry, channel)
        if (word_of(entry, WC_WORD_REVOCABLE_PINS) & wc_bit(slot))
            atomic_fetch_and(&entry->words[WC_WORD_REVOCABLE_PINS], ~wc_bit(slot));
}

/* One live reader is enough to hold a slot, so the others that pin it are not checked. */
bool wc_channel_drop_dead_pins(const wc_channel *channel) {
    bool reaped = false;
    uint64_t live_pins = 0, live_revocable = 0;
    FOR_EACH_ENTRY (entry, channel) {
        uint64_t pins = word_of(entry, WC_WORD_PINS);
        uint64_t revocable = word_of(entry, WC_WORD_REVOCABLE_PINS);
        if (!((pins | (revocable & ~live_revocable)) & ~live_pins))
            continue;
        if (wc_roster_reap(&channel->segment, entry)) {
            reaped = true;
        } else {
            live_pins |= pins;
            live_revocable |= revocable;
        }
    }
    return reaped;
}

size_t wc_channel_count_readers(const wc_channel *channel, const wc_role *role, uint64_t version,
                                size_t enough, bool probe) {
    size_t count = 0;
    FOR_EACH_ENTRY (entry, channel) {
        if (count == enough)
            break;
        count += atomic_load(&entry->participant_kind) == WC_PARTICIPANT_READER &&
                 seen_by(channel, entry) >= version &&
                 strcmp(role_of(channel, entry).text, role->text) == 0 &&
                 (!probe || is_alive(channel, entry));
    }
    return count;
}

bool wc_channel_head_is_needed(const wc_channel *channel, bool is_mirrored) {
    uint64_t head = atomic_load(&channel->control->head);
    FOR_EACH_ENTRY (entry, channel) {
        uint32_t kind = atomic_load(&entry->participant_kind);
        if ((kind != WC_PARTICIPANT_READER && kind != WC_PARTICIPANT_RELAY) ||
            (is_mirrored && reads_host_mirror(entry)))
            continue;
        bool needs_head = seen_by(channel, entry) < wc_head_version(head) ||
                          word_of(entry, WC_WORD_PINS) & wc_head_bit(head);
        if (needs_head && is_alive(channel, entry))
            return true;
    }
    return false;
}

bool wc_channel_has_unfinished_publisher(const wc_channel *channel) {
    FOR_EACH_ENTRY (entry, channel)
        if (atomic_load(&entry->participant_kind) == WC_PARTICIPANT_PUBLISHER &&
            word_of(entry, WC_WORD_ARRIVED) && is_alive(channel, entry))
            return true;
    return false;
}

void wc_channel_set_intent(wc_channel *channel, wc_intent intent) {
    atomic_store(&channel->segment.entry->words[WC_WORD_INTENT], intent);
}

bool wc_channel_has_intent(const wc_channel *channel, wc_intent intent) {
    FOR_EACH_ENTRY (entry, channel) {
        uint32_t kind = atomic_load(&entry->participant_kind);
        if ((kind == WC_PARTICIPANT_PUBLISHER || kind == WC_PARTICIPANT_FETCHER) &&
            word_of(entry, WC_WORD_INTENT) == intent && is_alive(channel, entry))
            return true;
    }
    return false;
}

/* An owner says that it yields before it becomes one, and its entry is wiped only afterwards. */
wc_owner_kind wc_channel_owner(const wc_channel *channel) {
    wc_segment_header *header = channel->segment.header;
    for (;;) {
        uint64_t owner = atomic_load(&header->owner);
        uint64_t intent = word_of(&header->roster[owner % WCAST_MAX_PARTICIPANTS], WC_WORD_INTENT);
        if (!wc_roster_alive(&channel->segment, owner))
            return WC_OWNER_NONE;
        if (atomic_load(&header->owner) == owner)
            return intent == WC_INTENT_YIELDS ? WC_OWNER_YIELDS : WC_OWNER_FIRM;
    }
}

bool wc_channel_agree_on_remote(wc_channel *channel, uint64_t digest) {
    atomic_store(&channel->segment.entry->words[WC_WORD_REMOTE], digest |= 1);
    FOR_EACH_ENTRY (entry, channel) {
        uint64_t id = atomic_load(&entry->participant_id), other = word_of(entry, WC_WORD_REMOTE);
        if (atomic_load(&entry->participant_kind) == WC_PARTICIPANT_FETCHER && other != 0 &&
            other != digest && wc_roster_alive(&channel->segment, id))
            return false;
    }
    return true;
}

bool wc_channel_next_participant(const wc_channel *channel, wc_participant *participant) {
    for (size_t i = participant->next_index; i < wc_roster_size(&channel->segment); i++) {
        const wc_entry *entry = &channel->segment.header->roster[i];
        uint64_t id = atomic_load(&entry->participant_id), route = word_of(entry, WC_WORD_ROUTE);
        if (id == 0)
            continue;
        *participant = (wc_participant){
            .id = id,
            .home_id = word_of(entry, WC_WORD_HOME_ID),
            .kind = atomic_load(&entry->participant_kind),
            .pid = atomic_load(&entry->pid),
            .pins = word_of(entry, WC_WORD_PINS),
            .seen = seen_by(channel, entry),
            .route = route <= WCAST_ROUTE_CUDA_MIRROR ? (wcast_route)route : WCAST_ROUTE_NONE,
            .role = role_of(channel, entry),
            .next_index = i + 1};
        return true;
    }
    return false;
}
