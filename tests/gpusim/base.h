/* Allocation for the simulator, which gives up when the host has no memory. */
#ifndef GPUSIM_BASE_H
#define GPUSIM_BASE_H

#include "gpusim.h"

#include <stdlib.h>
#include <string.h>

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* A growing array. APPEND evaluates to a pointer to a new last item, zeroed. */
#define LIST(type)                                                                                 \
    struct {                                                                                       \
        type *items;                                                                               \
        size_t count;                                                                              \
    }
#define APPEND(list)                                                                               \
    ((list).items = make_room((list).items, (list).count, sizeof *(list).items),                   \
     &(list).items[(list).count++])

static inline void *present(void *memory) {
    if (!memory)
        gpusim_violation("the host is out of memory");
    return memory;
}

static inline void *zeroed(size_t size_bytes) {
    return present(calloc(1, size_bytes ? size_bytes : 1));
}

/* The capacity is implied: it doubles whenever the count reaches a power of two. */
static inline void *make_room(void *items, size_t count, size_t item_bytes) {
    if ((count & (count - 1)) == 0)
        items = present(realloc(items, (count ? 2 * count : 1) * item_bytes));
    memset((char *)items + count * item_bytes, 0, item_bytes);
    return items;
}

/* Simulated addresses and handles are numbers, which the API passes as pointers. */
static inline void *as_pointer(uint64_t number) {
    return (void *)(uintptr_t)number;
}

#endif
