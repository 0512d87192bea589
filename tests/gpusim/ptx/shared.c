/* Finds races in shared memory. Lanes run in lockstep here and need not on a GPU, so one may use
 * what another has touched only after a barrier of their warp. No barrier joins two warps. */
#include "machine.h"

static const char *race_in(const warp *w, const shared_byte *byte, uint32_t lane, bool write) {
    if (byte->period < w->kernel->block_period)
        return write ? NULL : "reads shared memory that was never written";
    if (byte->period < w->kernel->warp_period)
        return "uses another warp's shared memory";
    uint32_t others = (byte->writer | (write ? byte->readers : 0)) & ~lane;
    return byte->period == w->kernel->period && others
               ? "races in shared memory: a barrier of the warp is missing"
               : NULL;
}

void check_shared(const warp *w, int lane, uint64_t offset, uint64_t size_bytes, bool write) {
    for (uint64_t i = 0; i < size_bytes; i++) {
        shared_byte *byte = &w->kernel->shared_uses[offset + i];
        const char *race = race_in(w, byte, 1U << lane, write);
        if (race)
            gpusim_violation("%s %s", w->kernel->name, race);
        if (byte->period != w->kernel->period)
            *byte = (shared_byte){.period = w->kernel->period};
        *(write ? &byte->writer : &byte->readers) |= 1U << lane;
    }
}

static void warp_barrier(warp *w, const instruction *in) {
    if ((uint32_t)w->rows[in->operands[0]][0] != UINT32_MAX || w->active != UINT32_MAX)
        gpusim_violation("%s has a barrier that not all 32 lanes reach together", w->kernel->name);
    w->kernel->period++;
}

const opcode barrier_opcodes[] = {
    {"bar.warp.sync", 0, 0, 1, warp_barrier, 0},
    {0},
};
