/* Arithmetic and memory helpers that every layer uses. */
#ifndef WC_BASE_UTIL_H
#define WC_BASE_UTIL_H

#include "base/status.h"

static inline uint64_t wc_round_up(uint64_t value, uint64_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
}

static inline uint64_t wc_bit(unsigned index) {
    return UINT64_C(1) << index;
}

/* The index of the lowest bit that is set. One must be. */
static inline uint32_t wc_lowest_bit(uint64_t bits) {
    return (uint32_t)__builtin_ctzll(bits);
}

static inline uint32_t wc_bit_count(uint64_t bits) {
    return (uint32_t)__builtin_popcountll(bits);
}

/* Folds a value into a running digest. Not for use against an adversary. */
static inline uint64_t wc_mix(uint64_t digest, uint64_t value) {
    digest = (digest ^ value) * 0x9e3779b97f4a7c15U;
    return digest ^ digest >> 32;
}

static inline uint64_t wc_mix_text(uint64_t digest, const char *text) {
    for (; *text; text++)
        digest = wc_mix(digest, (unsigned char)*text);
    return digest;
}

/* A random number other than 0. */
wcast_status wc_random_id(uint64_t *id);

/* An array that keeps its room, so that refilling it allocates nothing. */
#define WC_ARRAY(type)                                                                             \
    struct {                                                                                       \
        type *at;                                                                                  \
        size_t room;                                                                               \
    }

/* Makes room for `count` items, keeping those present. Afterwards `at` is not NULL. */
#define wc_reserve(array, count)                                                                   \
    wc_reserve_items(&(array).at, &(array).room, count, sizeof *(array).at)
wcast_status wc_reserve_items(void *items, size_t *room, size_t count, size_t item_size);

#endif
