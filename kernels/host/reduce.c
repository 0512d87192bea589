/* Decides how to execute a fold or a moving average on the host, and adds up a norm. */
#include "kernels/host/reduce.h"

#include "kernels/host/float_mode.h"
#include "kernels/host/table.h"

#include <math.h>

/* `passes` is how many times the table's bytes are read or written. */
static void execute(const wc_copy *table, wc_host_kernel *kernel, const void *arguments,
                    uint64_t passes) {
    uint64_t bytes = wc_host_pass_bytes(table) * passes;
    wc_host_pass(&(wc_pass){table, kernel, arguments, wc_host_should_stream(bytes)},
                 wc_host_threads_for(bytes / 2));
}

void wc_host_fold(const wc_fold *fold) {
    const wc_copy *table = &fold->table;
    if (table->op_count == 0)
        return;
    const wc_op *typical = wc_find_op(table->ops, table->op_count, table->end / 2);
    execute(table, wc_host_isa()->fold, fold, 1 + (uint64_t)typical->term_count);
}

void wc_host_average(const wc_average *average) {
    if (average->table.op_count > 0)
        execute(&average->table, wc_host_isa()->average, average, 3);
}

static double scaled_norm(const wc_copy *table, double scale) {
    double sum = 0;
    for (const wc_op *op = table->ops; op < table->ops + table->op_count; op++)
        if (op->term_count > 0 && op->dst_dtype <= WCAST_BFLOAT16)
            sum += wc_host_isa()->sum_squares(wc_host_address(table->bases[WC_BASE_SLOT] + op->dst),
                                              op->count, op->dst_dtype, scale);
    return sqrt(sum) / scale;
}

double wc_host_norm(const wc_fold *fold) {
    uint64_t mode = wc_float_mode_enter();
    double norm = scaled_norm(&fold->table, 1);
    if (isinf(norm)) /* the squares of finite float64s can overflow */
        norm = scaled_norm(&fold->table, 0x1p-600);
    wc_float_mode_leave(mode);
    return norm;
}
