/* Making and applying one piece's patch, for whichever instruction set's header was included. */
#ifndef WC_KERNELS_HOST_PATCH_LOOPS_H
#define WC_KERNELS_HOST_PATCH_LOOPS_H

#include "kernels/host/patch.h"
#include "kernels/host/vectors.h"

/* The processor's own prefetcher stops at the end of each page. */
enum { PATCH_FETCH_AHEAD_BYTES = 2048 };

WC_VECTOR uint8_t *make_block(uint8_t *patch, const char *now, const char *base,
                              size_t size_bytes) {
    uint64_t changes[WC_PATCH_BLOCK_BYTES / WC_PATCH_UNIT_BYTES / 64] = {0};
    size_t count = 0;
#pragma GCC unroll 8
    for (size_t line = 0; line < size_bytes / WC_LINE; line++) {
        __builtin_prefetch(now + line * WC_LINE + PATCH_FETCH_AHEAD_BYTES);
        __builtin_prefetch(base + line * WC_LINE + PATCH_FETCH_AHEAD_BYTES);
        uint64_t bits = wc_line_changes(now + line * WC_LINE, base + line * WC_LINE);
        changes[line / 2] |= bits << line % 2 * 32;
    }
    for (size_t word = 0; word < sizeof changes / sizeof *changes; word++)
        count += (size_t)__builtin_popcountll(changes[word]);
    if (count * WC_PATCH_ENTRY_BYTES >= size_bytes) {
        *patch = WC_PATCH_WHOLE_BLOCK;
        memcpy(patch + 1, now, size_bytes);
        return patch + 1 + size_bytes;
    }
    *patch++ = (uint8_t)count;
    for (size_t word = 0; word < sizeof changes / sizeof *changes; word++) {
        for (uint64_t bits = changes[word]; bits; bits &= bits - 1) {
            size_t index = word * 64 + (size_t)__builtin_ctzll(bits);
            *patch = (uint8_t)index;
            memcpy(patch + 1, now + index * WC_PATCH_UNIT_BYTES, WC_PATCH_UNIT_BYTES);
            patch += WC_PATCH_ENTRY_BYTES;
        }
    }
    return patch;
}

WC_TARGET static size_t make_patch(uint8_t *patch, const char *now, const char *base,
                                   size_t size_bytes) {
    uint8_t *end = patch;
    size_t at = 0, blocks = 0;
    for (; at + WC_PATCH_BLOCK_BYTES <= size_bytes; at += WC_PATCH_BLOCK_BYTES, blocks++)
        end = make_block(end, now + at, base + at, WC_PATCH_BLOCK_BYTES);
    if (at < size_bytes) {
        end = make_block(end, now + at, base + at, size_bytes - at);
        blocks++;
    }
    return (size_t)(end - patch) == blocks ? 0 : (size_t)(end - patch);
}

WC_VECTOR void copy_block(char *to, const void *from, size_t size_bytes, bool stream) {
#pragma GCC unroll 8
    for (size_t at = 0; at < size_bytes; at += WC_LINE)
        wc_copy_line(to + at, (const char *)from + at, stream);
}

/* Returns where the next block's part of the patch begins, or NULL if this one's is damaged. The
 * block is put together in the cache, since a streamed line can only be written whole. */
WC_VECTOR const uint8_t *apply_block(char *now, const char *base, size_t size_bytes,
                                     const uint8_t *patch, const uint8_t *end, bool stream) {
    if (patch == end)
        return NULL;
    size_t count = *patch++;
    size_t length = count == WC_PATCH_WHOLE_BLOCK ? size_bytes : count * WC_PATCH_ENTRY_BYTES;
    if (length > (size_t)(end - patch))
        return NULL;
    if (count == WC_PATCH_WHOLE_BLOCK) {
        copy_block(now, patch, size_bytes, stream);
        return patch + length;
    }
    _Alignas(WC_LINE) char own[WC_PATCH_BLOCK_BYTES];
    char *block = now == base ? now : own;
    for (size_t at = 0; block == own && at < size_bytes; at += WC_LINE) {
        __builtin_prefetch(base + at + PATCH_FETCH_AHEAD_BYTES);
        wc_copy_line(own + at, base + at, false);
    }
    for (const uint8_t *entry = patch; entry < patch + length; entry += WC_PATCH_ENTRY_BYTES) {
        size_t at = (size_t)*entry * WC_PATCH_UNIT_BYTES;
        if (at >= size_bytes)
            return NULL;
        memcpy(block + at, entry + 1, WC_PATCH_UNIT_BYTES);
    }
    if (block == own)
        copy_block(now, own, size_bytes, stream);
    return patch + length;
}

WC_VECTOR bool apply_blocks(char *now, const char *base, size_t size_bytes, const uint8_t *patch,
                            size_t patch_bytes, bool stream) {
    if (patch_bytes == 0) {
        copy_block(now, base, now == base ? 0 : size_bytes, stream);
        return true;
    }
    const uint8_t *end = patch + patch_bytes;
    size_t at = 0;
    for (; patch && at + WC_PATCH_BLOCK_BYTES <= size_bytes; at += WC_PATCH_BLOCK_BYTES)
        patch = apply_block(now + at, base + at, WC_PATCH_BLOCK_BYTES, patch, end, stream);
    if (patch && at < size_bytes)
        patch = apply_block(now + at, base + at, size_bytes - at, patch, end, stream);
    return patch == end;
}

WC_TARGET static bool apply_patch(char *now, const char *base, size_t size_bytes,
                                  const uint8_t *patch, size_t patch_bytes, bool stream) {
    if (!stream)
        return apply_blocks(now, base, size_bytes, patch, patch_bytes, false);
    bool is_sound = apply_blocks(now, base, size_bytes, patch, patch_bytes, true);
    wc_stream_fence();
    return is_sound;
}

#endif
