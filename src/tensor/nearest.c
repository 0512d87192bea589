/* Finds the stored name that a wrong one was probably meant to be, for an error's message. */
#include "tensor/layout.h"

#include <stdio.h>
#include <string.h>

enum { COMPARED_BYTES = 200 }; /* of each name: as many as a message shows */

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* How many bytes must be inserted, removed or changed to turn one into the other. It gives up, and
 * returns at least `limit`, as soon as that many are needed. */
static size_t edit_distance(const char *from, const char *to, size_t limit) {
    size_t to_length = strnlen(to, COMPARED_BYTES);
    size_t edits[COMPARED_BYTES + 1]; /* from what has been read of `from` to each start of `to` */
    for (size_t j = 0; j <= to_length; j++)
        edits[j] = j;
    for (size_t i = 0; i < COMPARED_BYTES && from[i]; i++) {
        size_t diagonal = edits[0]++, fewest = edits[0];
        for (size_t j = 1; j <= to_length; j++) {
            size_t changed = diagonal + (from[i] != to[j - 1]);
            diagonal = edits[j];
            edits[j] = smaller(changed, smaller(edits[j], edits[j - 1]) + 1);
            fewest = smaller(fewest, edits[j]);
        }
        if (fewest >= limit)
            return fewest;
    }
    return edits[to_length];
}

wc_layout_hint wc_layout_nearest(const wc_layout *layout, const char *prefix, const char *name) {
    const char *nearest = NULL;
    size_t prefix_length = strlen(prefix), least = SIZE_MAX;
    for (uint32_t i = 0; i < layout->count; i++) {
        const char *stored = layout->tensors[i].name;
        if (strncmp(stored, prefix, prefix_length) != 0)
            continue;
        size_t distance = edit_distance(stored + prefix_length, name, least);
        if (distance < least) {
            least = distance;
            nearest = stored;
        }
    }
    wc_layout_hint hint = {""};
    if (nearest)
        snprintf(hint.text, sizeof hint.text, "; the nearest name is \"%.200s\"", nearest);
    return hint;
}
