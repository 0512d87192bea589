/* Moves an op that has a strided side, for any instruction set. */
#ifndef WC_KERNELS_HOST_STRIDED_H
#define WC_KERNELS_HOST_STRIDED_H

#include "kernels/host/table.h"

typedef struct wc_strided {
    const wc_op *op;
    const wc_walk *walk;
    char *dst; /* element [0, ..., 0] of each side */
    const char *src;

    /* The instruction set's loop for elements that are dense on both sides. */
    void (*move_row)(char *dst, const char *src, size_t count, const wc_op *op, bool stream);
    bool stream;
} wc_strided;

/* Moves the elements numbered [first, end). */
void wc_strided_move(const wc_strided *strided, uint64_t first, uint64_t end);

#endif
