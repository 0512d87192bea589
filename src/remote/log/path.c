/* Finds the keyframe and the patches that make a version. The entries of one version lie together,
 * and after those of its base, so one walk towards the oldest finds them all. */
#include "remote/log/head.h"

/* A patch's base is the version before it in the log. Only tables, and kept versions that were
 * stored late, can lie between the two. */
enum { MOST_BETWEEN = 256 };

/* The newest keyframe and patch of one version that are not avoided. Either may be NULL. */
typedef struct ways {
    wc_log_entry *keyframe, *patch;
} ways;

/* Looks before the index *end, and moves that to where it has stopped. */
static ways ways_to(const wc_log_head *head, uint64_t run, uint64_t number, uint32_t *end) {
    ways found = {0};
    uint32_t first = *end > MOST_BETWEEN ? *end - MOST_BETWEEN : 0;
    while (*end > first && !wc_entry_is_of(&head->entries.at[*end - 1], run, number))
        --*end;
    for (; *end > 0 && wc_entry_is_of(&head->entries.at[*end - 1], run, number); --*end) {
        wc_log_entry *entry = &head->entries.at[*end - 1];
        wc_log_entry **way = entry->base ? &found.patch : &found.keyframe;
        if (!*way && !(entry->flags & WC_ENTRY_AVOIDED))
            *way = entry;
    }
    return found;
}

bool wc_head_find_path(const wc_log_head *head, const wc_log_entry *target,
                       const wcast_version *held, wc_log_path *path) {
    uint64_t run = target->run, number = target->number, bytes = 0, best_bytes = UINT64_MAX;
    uint32_t end = (uint32_t)(target - head->entries.at);
    while (end < head->is.entry_count && wc_entry_is_of(&head->entries.at[end], run, number))
        end++;
    for (uint32_t count = 0; bytes < best_bytes; count++) {
        bool is_held = held && held->channel_id == run && held->number == number;
        ways found = is_held ? (ways){0} : ways_to(head, run, number, &end);
        if (is_held || (found.keyframe && bytes + found.keyframe->size_bytes < best_bytes)) {
            best_bytes = bytes + (is_held ? 0 : found.keyframe->size_bytes);
            path->keyframe = found.keyframe;
            path->patch_count = count;
            path->patch_bytes = bytes;
        }
        if (!found.patch || count == WC_MAX_PATH_PATCHES)
            break;
        path->patches[count] = found.patch;
        bytes += found.patch->size_bytes;
        number = found.patch->base;
    }
    return best_bytes != UINT64_MAX;
}
