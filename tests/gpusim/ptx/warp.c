/* Runs a thread block, one warp after another and each warp's lanes in lockstep. */
#include "machine.h"

static void activate(warp *w, uint32_t lanes) {
    if (w->active == lanes)
        return;
    w->active = lanes;
    for (uint64_t i = 0; i < LANES; i++)
        w->on[i] = -((uint64_t)lanes >> i & 1);
}

static uint32_t passing_guard(const warp *w, const instruction *in) {
    if (in->guard == ZERO)
        return UINT32_MAX;
    uint64_t lanes = 0;
    for (uint64_t i = 0; i < LANES; i++)
        lanes |= w->rows[in->guard][i] << i;
    return in->negated ? ~lanes : lanes;
}

/* Takes the lanes from `at` to `stop`. Where they part, each side runs alone up to the join. */
static void run(warp *w, uint32_t lanes, uint32_t at, uint32_t stop) {
    while (at != stop) {
        instruction *in = &w->kernel->code.items[at];
        uint32_t passing = lanes & passing_guard(w, in);
        if (passing == 0) {
            at++;
        } else if (in->run) {
            activate(w, passing);
            in->run(w, in);
            at++;
        } else if (passing == lanes) {
            at = in->target;
        } else {
            if (!in->join)
                in->join = find_join(w->kernel, at);
            run(w, passing, in->target, in->join);
            run(w, lanes & ~passing, at + 1, in->join);
            at = in->join;
        }
    }
}

static void set_lane(row *xyz, int lane, uint64_t number, const uint32_t extent[3]) {
    xyz[0][lane] = number < extent[0] ? number : number % extent[0];
    xyz[1][lane] = number < extent[0] ? 0 : number / extent[0] % extent[1];
    xyz[2][lane] = number < extent[0] ? 0 : number / extent[0] / extent[1];
}

void ptx_run_block(ptx_kernel *kernel, const ptx_grid *grid, uint64_t number) {
    warp w = {.rows = kernel->rows, .kernel = kernel, .grid = grid};
    for (int i = 0; i < LANES; i++) {
        set_lane(&w.rows[CTAID], i, number, grid->blocks);
        w.rows[LANEID][i] = i;
        for (int axis = 0; axis < 3; axis++) {
            w.rows[NTID + axis][i] = grid->threads[axis];
            w.rows[NCTAID + axis][i] = grid->blocks[axis];
        }
    }
    uint32_t threads = grid->threads[0] * grid->threads[1] * grid->threads[2];
    kernel->block_period = kernel->period + 1;
    for (uint32_t first = 0; first < threads; first += LANES) {
        kernel->warp_period = ++kernel->period;
        for (int i = 0; i < LANES; i++)
            set_lane(&w.rows[TID], i, first + i, grid->threads);
        run(&w, threads - first < LANES ? (1U << (threads - first)) - 1 : UINT32_MAX, 0,
            kernel->code.count);
    }
}

size_t ptx_parameter_bytes(const ptx_kernel *kernel) {
    return kernel->parameter_bytes;
}

void ptx_pack_parameters(const ptx_kernel *kernel, void **arguments, char *parameters) {
    for (size_t i = 0; i < kernel->parameters.count; i++)
        memcpy(parameters + kernel->parameters.items[i].offset, arguments[i],
               kernel->parameters.items[i].size_bytes);
}
