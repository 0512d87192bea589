/* Casts by exact arithmetic on doubles. */
#include "reference.h"

#include <math.h>

typedef struct format {
    int exponent_bits, fraction_bits;
} format;

static const format formats[] = {[WCAST_FLOAT64] = {11, 52},
                                 [WCAST_FLOAT32] = {8, 23},
                                 [WCAST_FLOAT16] = {5, 10},
                                 [WCAST_BFLOAT16] = {8, 7}};

static uint64_t bit(int position) {
    return UINT64_C(1) << position;
}

static uint64_t sign_bit(format f) {
    return bit(f.exponent_bits + f.fraction_bits);
}

static uint64_t infinity(format f) {
    return sign_bit(f) - bit(f.fraction_bits);
}

/* The power of two that a subnormal's last bit is worth. */
static int least_power(format f) {
    return 2 - (1 << (f.exponent_bits - 1)) - f.fraction_bits;
}

static double decode(uint64_t magnitude, format f) {
    uint64_t fraction = magnitude % bit(f.fraction_bits);
    int exponent = (int)(magnitude >> f.fraction_bits);
    if (magnitude == infinity(f))
        return INFINITY;
    if (exponent == 0)
        return ldexp((double)fraction, least_power(f));
    return ldexp((double)(fraction + bit(f.fraction_bits)), least_power(f) + exponent - 1);
}

static uint64_t encode(double value, format f) {
    if (value == 0 || isinf(value))
        return value == 0 ? 0 : infinity(f);
    int power = ilogb(value) - f.fraction_bits;
    if (power < least_power(f))
        power = least_power(f);
    double units = ldexp(value, -power), rest = units - floor(units);
    uint64_t whole = (uint64_t)units;
    whole += rest > 0.5 || (rest == 0.5 && whole % 2 == 1);
    uint64_t magnitude = (uint64_t)(power - least_power(f)) * bit(f.fraction_bits) + whole;
    return magnitude < infinity(f) ? magnitude : infinity(f);
}

static uint64_t cast_directly(uint64_t bits, wcast_dtype from, wcast_dtype to) {
    format a = formats[from], b = formats[to];
    uint64_t magnitude = bits % sign_bit(a), sign = bits == magnitude ? 0 : sign_bit(b);
    if (from == to)
        return bits;
    if (magnitude <= infinity(a))
        return sign | encode(decode(magnitude, a), b);
    uint64_t payload = magnitude << (64 - a.fraction_bits) >> (64 - b.fraction_bits);
    uint64_t quiet = from == WCAST_BFLOAT16 ? 0 : bit(b.fraction_bits - 1);
    return sign | infinity(b) | quiet | payload;
}

uint64_t reference_cast(uint64_t bits, wcast_dtype from, wcast_dtype to) {
    return cast_directly(cast_directly(bits, from, WCAST_FLOAT32), WCAST_FLOAT32, to);
}

double reference_value(uint64_t bits, wcast_dtype dtype) {
    format f = formats[dtype];
    return (bits & sign_bit(f) ? -1 : 1) * decode(bits % sign_bit(f), f);
}
