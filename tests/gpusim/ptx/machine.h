/* Decoded kernels and the warp that runs them. Every operand is a row of 32 lanes, whether it is a
 * register, a constant or a thread index, so an instruction is one loop over its rows. A lane holds
 * its register's bits, zero-extended. */
#ifndef GPUSIM_MACHINE_H
#define GPUSIM_MACHINE_H

#include "ptx.h"

enum { LANES = 32, MAX_OPERANDS = 5, WINDOWS = 4 };
typedef uint64_t row[LANES];

/* Where the other state spaces lie among generic addresses, clear of host and device memory. */
#define PARAM_BASE (UINT64_C(0x71) << 56)
#define LOCAL_BASE (UINT64_C(0x72) << 56)
#define SHARED_BASE (UINT64_C(1) << 24) /* in 32 bits, and never generic */
typedef enum space { GENERIC, GLOBAL, PARAM, LOCAL, SHARED } space;

/* Rows with a fixed meaning. The first four are followed by their y and z. */
enum { TID = 0, NTID = 3, CTAID = 6, NCTAID = 9, LANEID = 12, ZERO, SINK, FIXED_ROWS };

enum family {
    PREDICATE = 1,
    INTEGER = 2,
    F16 = 4,
    BF16 = 8,
    F32 = 16,
    F64 = 32,
    F16X2 = 64,
    BF16X2 = 128,
    REAL = F32 | F64,
    FLOAT = F16 | BF16 | REAL,
    ANY = PREDICATE | INTEGER | REAL,
};

typedef struct type {
    const char *name;
    enum family family;
    uint64_t bits, mask;
    uint64_t sign; /* the top bit of a signed integer, else 0 */
} type;

typedef struct instruction instruction;
typedef struct warp warp;
typedef void handler(warp *w, const instruction *in);

/* One row of an instruction table. The name has every modifier but the types. */
typedef struct opcode {
    const char *name;
    int families, source_families; /* of the first type and of the second; 0 for none */
    int operands;
    handler *run;
    int variant; /* for a handler that serves several rows */
} opcode;

/* Each ends with an empty row. */
extern const opcode integer_opcodes[], float_opcodes[], access_opcodes[], barrier_opcodes[];

enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 }; /* a comparison's variant */
enum { FUSIBLE_PRODUCT = 16, FUSIBLE_SUM };               /* arithmetic that names no rounding */

struct instruction {
    handler *run; /* NULL for a branch */
    const type *to, *from;
    uint64_t keep;  /* the bits that the destination register has */
    int64_t offset; /* of an address */
    uint32_t operands[MAX_OPERANDS];
    uint32_t guard; /* a row: lanes run where it differs from `negated` */
    bool negated;
    uint8_t space, elements, variant;
    uint32_t target; /* of a branch; the length of the code means the end */
    uint32_t join;   /* where lanes that part here meet again; 0 until first needed */
};

typedef struct parameter {
    size_t offset, size_bytes;
} parameter;

/* The lanes that used a byte of shared memory in the last period in which any did. */
typedef struct shared_byte {
    uint64_t period;
    uint32_t writer, readers;
} shared_byte;

struct ptx_kernel {
    const char *name;
    LIST(instruction) code;
    LIST(parameter) parameters;
    size_t parameter_bytes, local_bytes, shared_bytes;
    row *rows;
    char *local; /* each lane's, end to end */
    char *shared;
    shared_byte *shared_uses;
    /* A period ends at each barrier and with each warp. The running block and warp began these. */
    uint64_t period, block_period, warp_period;
};

struct warp {
    row on; /* all ones in the active lanes */
    uint32_t active;
    row *rows;
    ptx_kernel *kernel;
    const ptx_grid *grid;
    ptx_window windows[2][WINDOWS]; /* recently read, and written */
    unsigned misses;
};

/* The first instruction that every path from the branch at `from` passes through. */
uint32_t find_join(const ptx_kernel *kernel, uint32_t from);

/* Notes a lane's access to shared memory, which is a violation if it races. */
void check_shared(const warp *w, int lane, uint64_t offset, uint64_t size_bytes, bool write);

/* The value as its type means it, in 64 bits. */
static inline uint64_t extend(type t, uint64_t value) {
    return ((value & t.mask) ^ t.sign) - t.sign;
}

/* Defines a handler that sets its first operand to `result`: an expression of the further operands
 * a, b, c and d, the instruction's types t and from, and its row's variant. Inactive lanes evaluate
 * it too, so it must be defined for any input. */
#define LANEWISE(name, result)                                                                     \
    static void name(warp *w, const instruction *in) {                                             \
        __attribute__((unused)) const type t = *in->to, from = *in->from;                          \
        __attribute__((unused)) const uint64_t variant = in->variant, keep = in->keep;             \
        uint64_t *out = w->rows[in->operands[0]];                                                  \
        const uint64_t *as = w->rows[in->operands[1]], *bs = w->rows[in->operands[2]];             \
        const uint64_t *cs = w->rows[in->operands[3]], *ds = w->rows[in->operands[4]];             \
        _Pragma("omp simd") for (int i = 0; i < LANES; i++) {                                      \
            __attribute__((unused)) const uint64_t a = as[i], b = bs[i], c = cs[i], d = ds[i];     \
            out[i] = ((uint64_t)(result)&keep & w->on[i]) | (out[i] & ~w->on[i]);                  \
        }                                                                                          \
    }

#endif
