/* Loads and stores: each lane's is checked for bounds and alignment, and global ones are counted.
 */
#include "machine.h"

#include <inttypes.h>

enum { MAX_ACCESS_BYTES = 16 };

/* What one instruction touches. Inactive lanes repeat the first active one. */
typedef struct footprint {
    uint64_t addresses[LANES];
    char *bytes[LANES];
    uint64_t lowest, highest, size_bytes;
    bool write;
} footprint;

static bool holds(const ptx_window *window, uint64_t address, uint64_t size_bytes) {
    return size_bytes <= window->size_bytes &&
           address - window->address <= window->size_bytes - size_bytes;
}

static const ptx_window *window_at(warp *w, uint64_t address, uint64_t size_bytes, bool write) {
    ptx_window *recent = w->windows[write];
    for (int i = 0; i < WINDOWS; i++)
        if (holds(&recent[i], address, size_bytes))
            return &recent[i];
    ptx_window *oldest = &recent[w->misses++ % WINDOWS];
    *oldest = w->grid->reach(w->grid->context, address, size_bytes, write);
    return oldest;
}

static space space_of(const instruction *in, uint64_t address) {
    if (in->space != GENERIC)
        return in->space;
    return address >= LOCAL_BASE ? LOCAL : address >= PARAM_BASE ? PARAM : GLOBAL;
}

static char *locate(warp *w, const instruction *in, const footprint *touched, int lane) {
    const ptx_kernel *kernel = w->kernel;
    uint64_t address = touched->addresses[lane];
    space where = space_of(in, address);
    ptx_window window = {PARAM_BASE, touched->write ? 0 : kernel->parameter_bytes,
                         w->grid->parameters};
    if (where == GLOBAL)
        window = *window_at(w, address, touched->size_bytes, touched->write);
    else if (where == LOCAL)
        window = (ptx_window){LOCAL_BASE, kernel->local_bytes,
                              kernel->local + lane * kernel->local_bytes};
    else if (where == SHARED)
        window = (ptx_window){SHARED_BASE, kernel->shared_bytes, kernel->shared};
    if (!holds(&window, address, touched->size_bytes))
        gpusim_violation("%s goes out of bounds in %s", kernel->name,
                         where == LOCAL    ? "local memory"
                         : where == SHARED ? "shared memory"
                                           : "its parameters");
    if (where == SHARED && w->on[lane])
        check_shared(w, lane, address - SHARED_BASE, touched->size_bytes, touched->write);
    return window.bytes + (address - window.address);
}

/* Lanes that load one address share one transfer. */
static uint64_t transfers(const warp *w, const footprint *touched) {
    uint32_t counted = w->active;
    if (touched->write)
        return __builtin_popcount(counted);
    if (touched->lowest == touched->highest)
        return 1;
    uint64_t highest = 0;
    for (uint32_t rest = w->active; rest; rest &= rest - 1) {
        int lane = __builtin_ctz(rest);
        uint64_t address = touched->addresses[lane];
        for (int earlier = 0; address <= highest && earlier < lane; earlier++)
            if (touched->addresses[earlier] == address)
                counted &= ~(1U << lane);
        highest = address > highest ? address : highest;
    }
    return __builtin_popcount(counted);
}

static void find_addresses(const warp *w, const uint64_t *bases, int64_t offset,
                           footprint *touched) {
    uint64_t first = bases[__builtin_ctz(w->active)], lowest = UINT64_MAX, highest = 0, bits = 0;
    for (int i = 0; i < LANES; i++) {
        uint64_t address = ((bases[i] & w->on[i]) | (first & ~w->on[i])) + offset;
        touched->addresses[i] = address;
        lowest = address < lowest ? address : lowest;
        highest = address > highest ? address : highest;
        bits |= address;
    }
    if (bits & (touched->size_bytes - 1))
        gpusim_violation("%s makes a misaligned access of %" PRIu64 " bytes near %#" PRIx64,
                         w->kernel->name, touched->size_bytes, lowest);
    touched->lowest = lowest;
    touched->highest = highest;
}

/* Usually one window holds the lowest and the highest address, and so all of them. */
static bool locate_together(warp *w, const instruction *in, footprint *touched) {
    ptx_window window = {PARAM_BASE, touched->write ? 0 : w->kernel->parameter_bytes,
                         w->grid->parameters};
    space where = space_of(in, touched->lowest);
    if (where == GLOBAL)
        window = *window_at(w, touched->lowest, touched->size_bytes, touched->write);
    if (where == LOCAL || where == SHARED ||
        !holds(&window, touched->lowest, touched->size_bytes) ||
        !holds(&window, touched->highest, touched->size_bytes))
        return false;
    for (int i = 0; i < LANES; i++)
        touched->bytes[i] = window.bytes + (touched->addresses[i] - window.address);
    return true;
}

static void trace(warp *w, const instruction *in, bool write, footprint *touched) {
    touched->write = write;
    touched->size_bytes = in->to->bits / 8 * in->elements;
    if (touched->size_bytes > MAX_ACCESS_BYTES)
        gpusim_violation("%s makes an access of more than 16 bytes", w->kernel->name);
    find_addresses(w, w->rows[in->operands[write ? 0 : in->elements]], in->offset, touched);
    if (!locate_together(w, in, touched))
        for (int i = 0; i < LANES; i++)
            touched->bytes[i] = locate(w, in, touched, i);
    if (space_of(in, touched->lowest) == GLOBAL) {
        gpusim_counters *counters = w->grid->counters;
        uint64_t *by_width = write ? counters->stored_by_width : counters->loaded_by_width;
        by_width[__builtin_ctzll(touched->size_bytes)] +=
            transfers(w, touched) * touched->size_bytes;
    }
}

/* With a constant size, each memcpy in these two is one move. The host is little-endian. */
static inline void gather(const footprint *touched, size_t offset, size_t size_bytes, row values) {
    for (int i = 0; i < LANES; i++) {
        uint64_t value = 0;
        memcpy(&value, touched->bytes[i] + offset, size_bytes);
        values[i] = value;
    }
}

static inline void scatter(const footprint *touched, size_t offset, size_t size_bytes,
                           const row values, uint32_t active) {
    for (; active; active &= active - 1)
        memcpy(touched->bytes[__builtin_ctz(active)] + offset, &values[__builtin_ctz(active)],
               size_bytes);
}

#define WITH_CONSTANT_SIZE(function, touched, part, size_bytes, ...)                               \
    ((size_bytes) == 4   ? function(touched, (part)*4, 4, __VA_ARGS__)                             \
     : (size_bytes) == 8 ? function(touched, (part)*8, 8, __VA_ARGS__)                             \
     : (size_bytes) == 2 ? function(touched, (part)*2, 2, __VA_ARGS__)                             \
                         : function(touched, part, 1, __VA_ARGS__))

static void load(warp *w, const instruction *in) {
    const type t = *in->to;
    const uint64_t keep = in->keep;
    footprint touched;
    trace(w, in, false, &touched);
    for (size_t part = 0; part < in->elements; part++) {
        uint64_t *out = w->rows[in->operands[part]];
        row values;
        WITH_CONSTANT_SIZE(gather, &touched, part, t.bits / 8, values);
#pragma omp simd
        for (int i = 0; i < LANES; i++)
            out[i] = (extend(t, values[i]) & keep & w->on[i]) | (out[i] & ~w->on[i]);
    }
}

static void store(warp *w, const instruction *in) {
    footprint touched;
    trace(w, in, true, &touched);
    for (size_t part = 0; part < in->elements; part++)
        WITH_CONSTANT_SIZE(scatter, &touched, part, in->to->bits / 8,
                           w->rows[in->operands[1 + part]], w->active);
}

const opcode access_opcodes[] = {
    {"ld", INTEGER | REAL, 0, 2, load, 0},
    {"ld.v2", INTEGER | REAL, 0, 3, load, 0},
    {"ld.v4", INTEGER | REAL, 0, 5, load, 0},
    {"st", INTEGER | REAL, 0, 2, store, 0},
    {"st.v2", INTEGER | REAL, 0, 3, store, 0},
    {"st.v4", INTEGER | REAL, 0, 5, store, 0},
    {0},
};
