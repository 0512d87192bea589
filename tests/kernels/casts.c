/* Casts give the reference's bits for every 16-bit value, and at every rounding edge of the wider
 * types, in vectors and one element at a time. */
#include "kernels/host/float_mode.h"
#include "reference.h"
#include "scene.h"

#include <math.h>
#include <stdlib.h>

enum { HALVES = 1 << 16, MAX_VALUES = 8 * HALVES };

typedef struct values {
    wcast_dtype dtype;
    size_t count;
    char bytes[MAX_VALUES * sizeof(double)];
} values;

static values list;

static void begin_values(wcast_dtype dtype) {
    list.dtype = dtype;
    list.count = 0;
}

static void add(uint64_t bits) {
    size_t size = wcast_dtype_size(list.dtype);
    CHECK(list.count < MAX_VALUES);
    memcpy(list.bytes + list.count++ * size, &bits, size);
}

static void add_with_neighbours(uint64_t bits) {
    add(bits - 1);
    add(bits);
    add(bits + 1);
}

static uint64_t double_bits(double value) {
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* Halfway from a finite value to the next one away from zero, or to where that would be. */
static double tie_after(uint64_t bits, wcast_dtype dtype) {
    double value = reference_value(bits, dtype), next = reference_value(bits + 1, dtype);
    return value + (isinf(next) ? value - reference_value(bits - 1, dtype) : next - value) / 2;
}

static bool is_finite_half(uint64_t bits, wcast_dtype dtype) {
    return (bits & 0x7fff) < (dtype == WCAST_FLOAT16 ? 0x7c00 : 0x7f80);
}

static void (*around_copy)(bool is_before);

static void check_cast_to(wcast_dtype to) {
    scene *s = scene_create(list.dtype);
    s->values = list.bytes;
    s->around_copy = around_copy;
    scene_add(s, (placement){list.dtype, 0}, (placement){to, 0}, list.count, NULL);
    scene_finish(s);
}

static void check_every_cast(void) {
    for (wcast_dtype to = WCAST_FLOAT64; to <= WCAST_BFLOAT16; to++)
        if (to != list.dtype)
            check_cast_to(to);
}

TEST(the_reference_gives_known_values) {
    if (test_device() != WCAST_HOST)
        skip("it is the same for a GPU");
    CHECK_EQ(reference_cast(0x3f800000, WCAST_FLOAT32, WCAST_FLOAT16), 0x3c00);
    CHECK_EQ(reference_cast(0x477fefff, WCAST_FLOAT32, WCAST_FLOAT16), 0x7bff); /* under 65520 */
    CHECK_EQ(reference_cast(0x477ff000, WCAST_FLOAT32, WCAST_FLOAT16), 0x7c00);
    CHECK_EQ(reference_cast(0xb3000001, WCAST_FLOAT32, WCAST_FLOAT16), 0x8001); /* past -2^-25 */
    CHECK_EQ(reference_cast(0x3f808000, WCAST_FLOAT32, WCAST_BFLOAT16), 0x3f80);
    CHECK_EQ(reference_cast(0x3f818000, WCAST_FLOAT32, WCAST_BFLOAT16), 0x3f82);
    CHECK_EQ(reference_cast(0x7f800001, WCAST_FLOAT32, WCAST_BFLOAT16), 0x7fc0);
    CHECK_EQ(reference_cast(double_bits(0.1), WCAST_FLOAT64, WCAST_FLOAT32), 0x3dcccccd);
    CHECK_EQ(reference_cast(1, WCAST_FLOAT16, WCAST_FLOAT64), double_bits(0x1p-24));
    /* Just above a tie, which the way through float32 makes exact. */
    CHECK_EQ(reference_cast(double_bits(1 + 0x1p-8) + 1, WCAST_FLOAT64, WCAST_BFLOAT16), 0x3f80);
}

TEST(every_16_bit_value_is_cast_exactly) {
    for (wcast_dtype from = WCAST_FLOAT16; from <= WCAST_BFLOAT16; from++) {
        begin_values(from);
        for (uint64_t bits = 0; bits < HALVES; bits++)
            add(bits);
        check_every_cast();
    }
}

TEST(float32_rounds_to_nearest_even_at_every_tie) {
    for (wcast_dtype to = WCAST_FLOAT16; to <= WCAST_BFLOAT16; to++) {
        begin_values(WCAST_FLOAT32);
        for (uint64_t bits = 0; bits < HALVES; bits++) {
            add(reference_cast(bits, to, WCAST_FLOAT32));
            if (is_finite_half(bits, to))
                add_with_neighbours(
                    reference_cast(double_bits(tie_after(bits, to)), WCAST_FLOAT64, WCAST_FLOAT32));
        }
        check_cast_to(to);
    }
}

TEST(float64_reaches_the_16_bit_types_by_way_of_float32) {
    for (wcast_dtype to = WCAST_FLOAT16; to <= WCAST_BFLOAT16; to++) {
        begin_values(WCAST_FLOAT64);
        for (uint64_t bits = 0; bits < HALVES; bits += 7) {
            if (!is_finite_half(bits, to))
                continue;
            uint64_t tie = double_bits(tie_after(bits, to));
            add_with_neighbours(tie);
            add_with_neighbours(tie + (1 << 28)); /* where float32 stops rounding back to it */
        }
        check_cast_to(to);
    }
}

/* Both signs and ends of every exponent: zeros, subnormals, overflow, infinities and NaNs. */
static void check_every_exponent(void) {
    begin_values(WCAST_FLOAT32);
    for (uint64_t top = 0; top < 1 << 10; top++)
        add_with_neighbours(top << 22);
    check_every_cast();
    begin_values(WCAST_FLOAT64);
    for (uint64_t top = 0; top < 1 << 13; top++)
        add_with_neighbours(top << 51);
    for (uint64_t top = 0; top < 1 << 9; top++)
        for (uint64_t bits = top << 23; top % 256 != 255 && bits < (top + 1) << 23;
             bits += 0x7fffff / 7)
            add_with_neighbours(double_bits(tie_after(bits, WCAST_FLOAT32)));
    check_every_cast();
}

TEST(the_wide_types_are_cast_exactly_at_every_exponent) {
    check_every_exponent();
}

#ifdef __x86_64__
enum { ODD_MODE = 0x8000 | 0x6000 | 0x40 }; /* flush, round to zero, and every trap on */
#else
enum { ODD_MODE = 1 << 25 | 1 << 24 | 3 << 22 }; /* one NaN for all, flush, round to zero */
#endif

static void switch_float_mode(bool is_before) {
    if (!is_before)
        CHECK_EQ(wc_float_mode() & ~(uint64_t)WC_FLOAT_MODE_STICKY_FLAGS, ODD_MODE);
    wc_float_mode_set(is_before ? ODD_MODE : WC_FLOAT_MODE_DEFAULT);
}

TEST(the_callers_float_mode_is_ignored_and_kept) {
    if (test_device() != WCAST_HOST)
        skip("a GPU has no such mode");
    around_copy = switch_float_mode;
    check_every_exponent();
}
