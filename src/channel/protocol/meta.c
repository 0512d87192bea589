/* Writing and reading a slot's meta. */
#include "channel/protocol/meta.h"

#include "base/json_scanner.h"

#include <stdlib.h>
#include <string.h>

wcast_status wc_meta_check(const char *text) {
    if (text && strnlen(text, WCAST_MAX_META + 1) > WCAST_MAX_META)
        return wc_fail(WCAST_ERR_LIMIT, "meta is past the limit of %d bytes", WCAST_MAX_META);
    if (text && wc_json_check(text) != WCAST_OK)
        return wc_fail(WCAST_ERR_INVALID, "meta: %s", wcast_last_error());
    return WCAST_OK;
}

wcast_status wc_meta_write(wc_arena *arena, uint32_t slot, const char *text) {
    if (!text)
        return WCAST_OK;
    size_t size_bytes = strnlen(text, WCAST_MAX_META);
    WC_TRY(wc_arena_map_meta(arena, slot));
    memcpy(arena->metas[slot].base, text, size_bytes);
    atomic_store(&arena->header->slot_headers[slot].meta_bytes, size_bytes);
    return WCAST_OK;
}

wcast_status wc_meta_read(wc_arena *arena, uint32_t slot, wc_meta *meta) {
    uint64_t size_bytes = atomic_load(&arena->header->slot_headers[slot].meta_bytes);
    if (size_bytes > WCAST_MAX_META)
        return wc_fail(WCAST_ERR_REFUSED, "a version's meta is damaged");
    if (size_bytes == 0) {
        meta->text = NULL;
        return WCAST_OK;
    }
    WC_TRY(wc_arena_map_meta(arena, slot));
    WC_TRY(wc_reserve(meta->buffer, size_bytes + 1));
    memcpy(meta->buffer.at, arena->metas[slot].base, size_bytes);
    meta->buffer.at[size_bytes] = '\0';
    meta->text = meta->buffer.at;
    return WCAST_OK;
}

void wc_meta_free(wc_meta *meta) {
    free(meta->buffer.at);
    *meta = (wc_meta){0};
}
