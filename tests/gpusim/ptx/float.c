/* Floating-point arithmetic and conversions, rounded to nearest even. Values pass through double,
 * which holds every narrower one exactly, and is wide enough that a float sum, product, quotient or
 * root rounded twice equals the one rounded once. As on a GPU, a narrow NaN loses its payload. */
#include "machine.h"

#include <math.h>

static inline double double_of(uint64_t bits) {
    return (union {
               uint64_t bits;
               double value;
           }){bits}
        .value;
}

static inline float float_of(uint32_t bits) {
    return (union {
               uint32_t bits;
               float value;
           }){bits}
        .value;
}

static inline uint64_t double_bits(double value) {
    return (union {
               double value;
               uint64_t bits;
           }){value}
        .bits;
}

static inline uint64_t float_bits(float value) {
    return value != value ? INT32_MAX
                          : (union {
                                float value;
                                uint32_t bits;
                            }){value}
                                .bits;
}

static inline double half_of(uint64_t bits) {
    uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    float magnitude =
        exponent == 0 ? (float)fraction * 0x1p-24F
                      : float_of((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return bits & 0x8000 ? -magnitude : magnitude;
}

/* Adding a power of two whose last place is the result's makes the host do the rounding, and
 * leaves the significand in the low bits. A carry out of it lands in the exponent. */
static inline uint64_t short_bits(double value, int64_t fraction_bits, int64_t bias) {
    const int64_t lowest = 1024 - bias, highest = 1024 + bias;
    const uint64_t infinity = (2 * bias + 1) << fraction_bits;
    int64_t exponent = (int64_t)(double_bits(fabs(value)) >> 52);
    exponent = exponent < lowest ? lowest : exponent > highest ? highest : exponent;
    uint64_t anchor = (uint64_t)(exponent + 52 - fraction_bits) << 52;
    uint64_t bits = double_bits(fabs(value) + double_of(anchor)) - anchor +
                    ((exponent - lowest) << fraction_bits);
    return value != value ? INT16_MAX
                          : (bits < infinity ? bits : infinity) | double_bits(value) >> 63 << 15;
}

static inline double get(type t, uint64_t bits) {
    if (t.family == F16)
        return half_of(bits);
    return t.family == F64 ? double_of(bits) : float_of(t.family == BF16 ? bits << 16 : bits);
}

static inline uint64_t put(type t, double value) {
    if (t.family & REAL)
        return t.family == F64 ? double_bits(value) : float_bits((float)value);
    bool half = t.family & (F16 | F16X2);
    return short_bits(value, half ? 10 : 7, half ? 15 : 127);
}

static inline uint64_t fused(type t, uint64_t a, uint64_t b, uint64_t c) {
    if (t.family == F32)
        return float_bits(fmaf(float_of(a), float_of(b), float_of(c)));
    return double_bits(fma(double_of(a), double_of(b), double_of(c)));
}

static inline uint64_t order(double a, double b) {
    return a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
}

/* A NaN gives way to a number, and -0 is below +0. */
static inline double lesser(double a, double b) {
    return b != b || a < b || (a == b && signbit(a)) ? a : b;
}

static inline uint64_t of_integer(type t, type from, uint64_t a) {
    long double exact =
        from.sign ? (long double)(int64_t)extend(from, a) : (long double)(a & from.mask);
    return t.family == F32 ? float_bits((float)exact) : double_bits((double)exact);
}

enum { NEAREST, TO_ZERO, DOWN, UP };

static inline double whole(double value, uint64_t mode) {
    return mode == NEAREST   ? rint(value)
           : mode == TO_ZERO ? trunc(value)
           : mode == DOWN    ? floor(value)
                             : ceil(value);
}

/* A NaN gives 0, except the top bit alone where either type has 64 bits. */
static inline uint64_t saturated(type t, type from, double value) {
    const uint64_t most = t.mask ^ t.sign, least = -t.sign;
    if (value != value)
        return t.bits == 64 || from.bits == 64 ? extend(t, UINT64_C(1) << (t.bits - 1)) : 0;
    if (value >= (double)most || value <= (double)(int64_t)least)
        return value > 0 ? most : least;
    return value < 0 ? (uint64_t)(int64_t)value : (uint64_t)value;
}

static inline uint64_t sign_bit(type t) {
    return UINT64_C(1) << (t.bits - 1);
}

/* clang-format off */
LANEWISE(convert, put(t, get(from, a)))
LANEWISE(convert_pair, put(t, get(from, a)) << 16 | put(t, get(from, b)))
LANEWISE(from_integer, of_integer(t, from, a))
LANEWISE(to_integer, saturated(t, from, whole(get(from, a), variant)))
LANEWISE(to_whole, put(t, whole(get(from, a), variant)))
LANEWISE(add, put(t, get(t, a) + get(t, b)))
LANEWISE(subtract, put(t, get(t, a) - get(t, b)))
LANEWISE(multiply, put(t, get(t, a) * get(t, b)))
LANEWISE(divide, put(t, get(t, a) / get(t, b)))
LANEWISE(reciprocal, put(t, 1 / get(t, a)))
LANEWISE(root, put(t, sqrt(get(t, a))))
LANEWISE(multiply_add, fused(t, a, b, c))
LANEWISE(negate, a ^ sign_bit(t))
LANEWISE(absolute, a & ~sign_bit(t))
LANEWISE(copy_sign, (a & sign_bit(t)) | (b & ~sign_bit(t)))
LANEWISE(minimum, put(t, lesser(get(t, a), get(t, b))))
LANEWISE(maximum, put(t, -lesser(-get(t, a), -get(t, b))))
LANEWISE(compare, (order(get(t, a), get(t, b)) & variant) != 0)

/* Approximate and flushing forms are left out on purpose: the host could not match their bits. */
const opcode float_opcodes[] = {
    /* clang-format on */
    {"cvt", FLOAT, FLOAT, 2, convert, 0},
    {"cvt.rn", FLOAT, FLOAT, 2, convert, 0},
    {"cvt.rn", F16X2 | BF16X2, F32, 3, convert_pair, 0},
    {"cvt.rn", REAL, INTEGER, 2, from_integer, 0},
    {"cvt.rni", INTEGER, FLOAT, 2, to_integer, NEAREST},
    {"cvt.rzi", INTEGER, FLOAT, 2, to_integer, TO_ZERO},
    {"cvt.rmi", INTEGER, FLOAT, 2, to_integer, DOWN},
    {"cvt.rpi", INTEGER, FLOAT, 2, to_integer, UP},
    {"cvt.rni", REAL, REAL, 2, to_whole, NEAREST},
    {"cvt.rzi", REAL, REAL, 2, to_whole, TO_ZERO},
    {"cvt.rmi", REAL, REAL, 2, to_whole, DOWN},
    {"cvt.rpi", REAL, REAL, 2, to_whole, UP},
    {"add", REAL, 0, 3, add, FUSIBLE_SUM},
    {"sub", REAL, 0, 3, subtract, FUSIBLE_SUM},
    {"mul", REAL, 0, 3, multiply, FUSIBLE_PRODUCT},
    {"add.rn", REAL, 0, 3, add, 0},
    {"sub.rn", REAL, 0, 3, subtract, 0},
    {"mul.rn", REAL, 0, 3, multiply, 0},
    {"div.rn", REAL, 0, 3, divide, 0},
    {"rcp.rn", REAL, 0, 2, reciprocal, 0},
    {"sqrt.rn", REAL, 0, 2, root, 0},
    {"fma.rn", REAL, 0, 4, multiply_add, 0},
    {"neg", REAL, 0, 2, negate, 0},
    {"abs", REAL, 0, 2, absolute, 0},
    {"copysign", REAL, 0, 3, copy_sign, 0},
    {"min", REAL, 0, 3, minimum, 0},
    {"max", REAL, 0, 3, maximum, 0},
    {"setp.eq", FLOAT, 0, 3, compare, EQUAL},
    {"setp.ne", FLOAT, 0, 3, compare, LESS | GREATER},
    {"setp.lt", FLOAT, 0, 3, compare, LESS},
    {"setp.le", FLOAT, 0, 3, compare, LESS | EQUAL},
    {"setp.gt", FLOAT, 0, 3, compare, GREATER},
    {"setp.ge", FLOAT, 0, 3, compare, GREATER | EQUAL},
    {"setp.equ", FLOAT, 0, 3, compare, UNORDERED | EQUAL},
    {"setp.neu", FLOAT, 0, 3, compare, UNORDERED | LESS | GREATER},
    {"setp.ltu", FLOAT, 0, 3, compare, UNORDERED | LESS},
    {"setp.leu", FLOAT, 0, 3, compare, UNORDERED | LESS | EQUAL},
    {"setp.gtu", FLOAT, 0, 3, compare, UNORDERED | GREATER},
    {"setp.geu", FLOAT, 0, 3, compare, UNORDERED | GREATER | EQUAL},
    {"setp.num", FLOAT, 0, 3, compare, LESS | EQUAL | GREATER},
    {"setp.nan", FLOAT, 0, 3, compare, UNORDERED},
    {0},
};
