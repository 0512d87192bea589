/* Every loop that is compiled once for each instruction set. A set's source includes this after its
 * own header, and puts WC_ISA_LOOPS in its row of the table. */
#ifndef WC_KERNELS_HOST_LOOPS_H
#define WC_KERNELS_HOST_LOOPS_H

#include "kernels/host/average_loops.h"
#include "kernels/host/copy_loops.h"
#include "kernels/host/fold_loops.h"
#include "kernels/host/moments_loops.h"
#include "kernels/host/patch_loops.h"

#define WC_ISA_LOOPS                                                                               \
    .copy = copy_ops, .fold = fold_ops, .average = average_ops, .sum_squares = sum_squares,        \
    .measure_moments = measure_moments, .merge_moments = merge_moments,                            \
    .normalize_rows = normalize_rows, .crc32c = crc32c, .encode_piece = encode_piece,              \
    .decode_piece = decode_piece

#endif
