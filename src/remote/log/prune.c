/* Decides which entries stay in the head: the two newest keyframes with the patches since the
 * older, and whatever makes the newest version or a kept one.
 *
 * A host on a slow link may need longer for a keyframe than the learner needs to write two more. So
 * until the learner has finished, the two newest lasting keyframes stay as well, and so do the
 * patches after them for as long as those are the cheaper way to catch up. */
#include "remote/log/head.h"

enum { KEYFRAMES = 2, MOST_PATCHES_FOR_SLOW_HOSTS = 256 };

static void mark_path(wc_log_head *head, const wc_log_entry *target) {
    wc_log_path path;
    if (!wc_head_find_path(head, target, NULL, &path))
        return;
    path.keyframe->flags |= WC_ENTRY_NEEDED;
    for (uint32_t i = 0; i < path.patch_count; i++)
        path.patches[i]->flags |= WC_ENTRY_NEEDED;
}

/* Marks the newest keyframes that have all of `flags`, and gives the index of the oldest. */
static uint32_t mark_keyframes(wc_log_head *head, uint32_t flags) {
    uint32_t oldest = head->is.entry_count;
    for (uint32_t i = oldest, count = 0; count < KEYFRAMES && i-- > 0;) {
        wc_log_entry *entry = &head->entries.at[i];
        if (entry->base == 0 && entry->number != 0 && (entry->flags & flags) == flags) {
            entry->flags |= WC_ENTRY_NEEDED;
            oldest = i;
            count++;
        }
    }
    return oldest;
}

/* Marks the patches after an index, from the newest, while they stay within both limits. */
static void mark_patches(wc_log_head *head, uint32_t after, uint32_t count, uint64_t bytes) {
    for (uint32_t i = head->is.entry_count; count > 0 && i-- > after + 1;) {
        wc_log_entry *entry = &head->entries.at[i];
        if (entry->base == 0)
            continue;
        if (entry->size_bytes > bytes)
            return;
        entry->flags |= WC_ENTRY_NEEDED;
        bytes -= entry->size_bytes;
        count--;
    }
}

/* Nobody can release what an earlier learner kept, so only the newest of those stay. */
static void mark_kept(wc_log_head *head) {
    const wc_log_entry *last = NULL;
    for (uint32_t i = head->is.entry_count, earlier = 0; i-- > 0;) {
        const wc_log_entry *entry = &head->entries.at[i];
        if (last && wc_entry_is_of(last, entry->run, entry->number))
            continue;
        if (entry->flags & WC_ENTRY_KEPT ||
            (entry->flags & WC_ENTRY_WAS_KEPT && earlier++ < WCAST_MAX_SLOTS)) {
            mark_path(head, entry);
            last = entry;
        }
    }
}

void wc_head_mark_needed(wc_log_head *head) {
    uint32_t count = head->is.entry_count;
    if (count == 0)
        return;
    for (uint32_t i = 0; i < count; i++)
        head->entries.at[i].flags &= ~(uint32_t)WC_ENTRY_NEEDED;
    mark_path(head, wc_head_last(head)); /* which may be only a new run's table */
    if (wc_head_newest(head))
        mark_path(head, wc_head_newest(head));
    mark_patches(head, mark_keyframes(head, 0), UINT32_MAX, UINT64_MAX);
    mark_kept(head);
    if (head->is.learner == WCAST_LEARNER_FINISHED)
        return;
    uint32_t lasting = mark_keyframes(head, WC_ENTRY_LASTING);
    if (lasting < count)
        mark_patches(head, lasting, MOST_PATCHES_FOR_SLOW_HOSTS,
                     head->entries.at[lasting].size_bytes);
}
