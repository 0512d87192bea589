/* Integer arithmetic, logic and moves. */
#include "machine.h"

__extension__ typedef __int128 wide;

static inline bool is_less(type t, uint64_t a, uint64_t b) {
    return ((a & t.mask) ^ t.sign) < ((b & t.mask) ^ t.sign);
}

static inline uint64_t order(type t, uint64_t a, uint64_t b) {
    return is_less(t, a, b) * LESS + (((a ^ b) & t.mask) == 0) * EQUAL + is_less(t, b, a) * GREATER;
}

static inline wide value_of(type t, uint64_t a) {
    return t.sign ? (wide)(int64_t)extend(t, a) : (wide)(a & t.mask);
}

static inline uint64_t high_product(type t, uint64_t a, uint64_t b) {
    if (t.bits < 64)
        return extend(t, a) * extend(t, b) >> t.bits;
    return (uint64_t)((__uint128_t)value_of(t, a) * (__uint128_t)value_of(t, b) >> 64);
}

/* PTX leaves division by zero unspecified. */
static inline uint64_t quotient(type t, uint64_t a, uint64_t b) {
    if ((b & t.mask) == 0)
        return UINT64_MAX;
    return t.sign ? (uint64_t)(value_of(t, a) / value_of(t, b)) : (a & t.mask) / (b & t.mask);
}

static inline uint64_t low_bits(uint64_t count) {
    return count < 64 ? (UINT64_C(1) << count) - 1 : UINT64_MAX;
}

static inline uint64_t shifted_left(uint64_t a, uint32_t count) {
    return count < 64 ? a << count : 0;
}

static inline uint64_t shifted_right(type t, uint64_t a, uint32_t count) {
    uint64_t fill = a & t.sign ? UINT64_MAX : 0;
    return (count < 64 ? (extend(t, a) ^ fill) >> count : 0) ^ fill;
}

static inline uint64_t field(type t, uint64_t a, uint8_t start, uint8_t length) {
    uint64_t bits = shifted_right(t, a, start) & low_bits(length);
    bool negative = t.sign && length && shifted_right(t, a, start + length - 1) & 1;
    return negative ? bits | ~low_bits(length) : bits;
}

static inline uint64_t inserted(uint64_t a, uint64_t b, uint8_t start, uint8_t length) {
    uint64_t place = shifted_left(low_bits(length), start);
    return (b & ~place) | (shifted_left(a, start) & place);
}

static inline uint64_t pair(uint64_t low, uint64_t high) {
    return high << 32 | (low & UINT32_MAX);
}

/* The top bit of a selector replicates the byte's sign. */
static inline uint64_t picked(uint64_t bytes, uint64_t selector) {
    uint64_t byte = bytes >> (selector & 7) * 8 & 0xff;
    return selector & 8 ? (byte >> 7) * 0xff : byte;
}

static inline uint64_t permuted(uint64_t bytes, uint64_t selectors) {
    return picked(bytes, selectors) | picked(bytes, selectors >> 4) << 8 |
           picked(bytes, selectors >> 8) << 16 | picked(bytes, selectors >> 12) << 24;
}

enum { WRAP, CLAMP };

static inline uint64_t funnel_count(uint32_t count, uint64_t mode) {
    return mode == WRAP ? count & 31 : count < 32 ? count : 32;
}

static inline uint64_t bit_length(uint64_t a) {
    return a ? 64 - __builtin_clzll(a) : 0;
}

static inline uint64_t reversed(type t, uint64_t a) {
    uint64_t result = 0;
    for (uint64_t bit = 0; bit < t.bits; bit++)
        result = result << 1 | (a >> bit & 1);
    return result;
}

/* The last of `count` parts of a register fall off its top, so c and d may be absent. */
static inline uint64_t packed(uint64_t bits, uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    uint64_t part = low_bits(bits);
    return (a & part) | (b & part) << bits | shifted_left(c & part, 2 * bits) |
           shifted_left(d & part, 3 * bits);
}

/* clang-format off */
LANEWISE(move, a)
LANEWISE(choose, c & 1 ? a : b)
LANEWISE(convert, extend(t, extend(from, a)))
LANEWISE(add, a + b)
LANEWISE(subtract, a - b)
LANEWISE(negate, -a)
LANEWISE(absolute, a & t.sign ? -a : a)
LANEWISE(minimum, is_less(t, a, b) ? a : b)
LANEWISE(maximum, is_less(t, a, b) ? b : a)
LANEWISE(multiply_add, extend(t, a) * extend(t, b) + c)
LANEWISE(multiply_high, high_product(t, a, b) + c)
LANEWISE(quotients, quotient(t, a, b))
LANEWISE(remainders, a - quotient(t, a, b) * b)
LANEWISE(compare, (order(t, a, b) & variant) != 0)
LANEWISE(bit_and, a & b)
LANEWISE(bit_or, a | b)
LANEWISE(bit_xor, a ^ b)
LANEWISE(bit_not, ~a)
LANEWISE(shift_left, shifted_left(a, b))
LANEWISE(shift_right, shifted_right(t, a, b))
LANEWISE(funnel_left, pair(a, b) << funnel_count(c, variant) >> 32)
LANEWISE(funnel_right, pair(a, b) >> funnel_count(c, variant))
LANEWISE(extract, field(t, a, b, c))
LANEWISE(insert, inserted(a, b, c, d))
LANEWISE(permute, permuted(pair(a, b), c))
LANEWISE(leading_zeros, t.bits - bit_length(a & t.mask))
LANEWISE(top_bit, bit_length((a & t.sign ? ~a : a) & t.mask) - 1)
LANEWISE(population, __builtin_popcountll(a & t.mask))
LANEWISE(reverse, reversed(t, a))
LANEWISE(pack, packed(t.bits >> variant, a, b, c, d))
/* clang-format on */

/* A GPU has no divider, and spends tens of instructions on each of these. */
static void count_divisions(const warp *w, const instruction *in) {
    const uint64_t *dividends = w->rows[in->operands[1]];
    bool is_uniform = true;
    for (int i = 0; i < LANES; i++)
        is_uniform &= !w->on[i] || dividends[i] == dividends[__builtin_ctz(w->active)];
    w->grid->counters->divisions += is_uniform ? 1 : __builtin_popcount(w->active);
}

static void divide(warp *w, const instruction *in) {
    count_divisions(w, in);
    quotients(w, in);
}

static void modulo(warp *w, const instruction *in) {
    count_divisions(w, in);
    remainders(w, in);
}

static void unpack(warp *w, const instruction *in) {
    const uint64_t bits = in->to->bits / in->elements, mask = low_bits(bits);
    const uint64_t *whole = w->rows[in->operands[in->elements]];
    for (int part = 0; part < in->elements; part++) {
        uint64_t *out = w->rows[in->operands[part]];
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            out[i] = (whole[i] >> part * bits & mask & w->on[i]) | (out[i] & ~w->on[i]);
    }
}

/* An operand that a row lacks reads as 0, so mul shares the handlers of mad. */
const opcode integer_opcodes[] = {
    {"mov", ANY, 0, 2, move, 0},
    {"mov.pack", INTEGER, 0, 3, pack, 1},
    {"mov.pack", INTEGER, 0, 5, pack, 2},
    {"mov.unpack", INTEGER, 0, 3, unpack, 0},
    {"mov.unpack", INTEGER, 0, 5, unpack, 0},
    {"cvta", INTEGER, 0, 2, move, 0},
    {"cvta.to", INTEGER, 0, 2, move, 0},
    {"selp", ANY, 0, 4, choose, 0},
    {"cvt", INTEGER, INTEGER, 2, convert, 0},
    {"add", INTEGER, 0, 3, add, 0},
    {"sub", INTEGER, 0, 3, subtract, 0},
    {"neg", INTEGER, 0, 2, negate, 0},
    {"abs", INTEGER, 0, 2, absolute, 0},
    {"min", INTEGER, 0, 3, minimum, 0},
    {"max", INTEGER, 0, 3, maximum, 0},
    {"mul.lo", INTEGER, 0, 3, multiply_add, 0},
    {"mul.wide", INTEGER, 0, 3, multiply_add, 0},
    {"mul.hi", INTEGER, 0, 3, multiply_high, 0},
    {"mad.lo", INTEGER, 0, 4, multiply_add, 0},
    {"mad.wide", INTEGER, 0, 4, multiply_add, 0},
    {"mad.hi", INTEGER, 0, 4, multiply_high, 0},
    {"div", INTEGER, 0, 3, divide, 0},
    {"rem", INTEGER, 0, 3, modulo, 0},
    {"setp.eq", INTEGER, 0, 3, compare, EQUAL},
    {"setp.ne", INTEGER, 0, 3, compare, LESS | GREATER},
    {"setp.lt", INTEGER, 0, 3, compare, LESS},
    {"setp.le", INTEGER, 0, 3, compare, LESS | EQUAL},
    {"setp.gt", INTEGER, 0, 3, compare, GREATER},
    {"setp.ge", INTEGER, 0, 3, compare, GREATER | EQUAL},
    {"and", INTEGER | PREDICATE, 0, 3, bit_and, 0},
    {"or", INTEGER | PREDICATE, 0, 3, bit_or, 0},
    {"xor", INTEGER | PREDICATE, 0, 3, bit_xor, 0},
    {"not", INTEGER | PREDICATE, 0, 2, bit_not, 0},
    {"shl", INTEGER, 0, 3, shift_left, 0},
    {"shr", INTEGER, 0, 3, shift_right, 0},
    {"shf.l.wrap", INTEGER, 0, 4, funnel_left, WRAP},
    {"shf.l.clamp", INTEGER, 0, 4, funnel_left, CLAMP},
    {"shf.r.wrap", INTEGER, 0, 4, funnel_right, WRAP},
    {"shf.r.clamp", INTEGER, 0, 4, funnel_right, CLAMP},
    {"bfe", INTEGER, 0, 4, extract, 0},
    {"bfi", INTEGER, 0, 5, insert, 0},
    {"prmt", INTEGER, 0, 4, permute, 0},
    {"clz", INTEGER, 0, 2, leading_zeros, 0},
    {"bfind", INTEGER, 0, 2, top_bit, 0},
    {"popc", INTEGER, 0, 2, population, 0},
    {"brev", INTEGER, 0, 2, reverse, 0},
    {0},
};
