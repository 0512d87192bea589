/* The versions of steps.h. */
#include "steps.h"

#include "kernels/host/patch.h"
#include "kernels/host/vectors.h"
#include "support/check.h"

static uint32_t special_value(wc_value_format format, uint64_t dice) {
    uint32_t sign = 1U << (8 * format.width - 1), infinity = sign - (sign >> format.exponent_bits);
    const uint32_t values[] = {0, 1, infinity, infinity + 1, sign - 1, infinity - 1, 2, sign / 2};
    return values[dice % 8] ^ (dice & 8 ? sign : 0);
}

void fill_versions(char *base, char *result, size_t size_bytes, wcast_dtype dtype, step_kind kind,
                   uint64_t one_in, uint64_t *random) {
    wc_value_format format = wc_value_format_of(dtype);
    uint32_t sign = 1U << (8 * format.width - 1), unit = sign >> format.exponent_bits;
    for (size_t i = 0; i < size_bytes / format.width; i++) {
        uint64_t dice = next_random(random), other = next_random(random);
        /* Half of the weights have the top exponent, a quarter the next, and so on. */
        uint32_t depth = (uint32_t)__builtin_ctzll(dice >> 40 | 1 << 12);
        uint32_t old =
            ((uint32_t)dice & (sign | (unit - 1))) | ((sign / 2 - depth * unit) & (sign - unit));
        uint64_t reach = one_in ? (other >> 32) % ((UINT64_C(1) << depth) + one_in) / one_in : 0;
        uint32_t now = other & 1 ? old + (uint32_t)reach : old - (uint32_t)reach;
        if (kind == SPECIAL_STEPS || kind == RANDOM_STEPS) {
            old = kind == RANDOM_STEPS ? (uint32_t)dice : special_value(format, dice);
            now = kind == RANDOM_STEPS ? (uint32_t)other : special_value(format, other);
            now = one_in && (other >> 32) % one_in == 0 ? now : old;
        }
        wc_store_value(base, i, old, format.width);
        wc_store_value(result, i, kind == CLUSTERED_STEPS && i / 700 % 9 ? old : now, format.width);
    }
}
