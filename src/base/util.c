/* Random ids and growing arrays. */
#include "base/util.h"

#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

wcast_status wc_random_id(uint64_t *id) {
    if (getrandom(id, sizeof *id, 0) != sizeof *id)
        return wc_fail_errno("cannot draw a random id");
    *id |= 1;
    return WCAST_OK;
}

wcast_status wc_reserve_items(void *items, size_t *room, size_t count, size_t item_size) {
    if (count <= *room && *room > 0)
        return WCAST_OK;
    size_t wanted = count > 2 * *room ? count : 2 * *room + 1;
    void *memory;
    memcpy(&memory, items, sizeof memory);
    memory = reallocarray(memory, wanted, item_size);
    if (!memory)
        return wc_fail_memory();
    memcpy(items, &memory, sizeof memory);
    *room = wanted;
    return WCAST_OK;
}
