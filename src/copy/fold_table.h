/* Builds the table of a fold: for each tensor, add its terms and then its op. */
#ifndef WC_COPY_FOLD_TABLE_H
#define WC_COPY_FOLD_TABLE_H

#include "base/util.h"
#include "kernels/reduce.h"

/* Start from a zeroed one. */
typedef struct wc_fold_table {
    WC_ARRAY(wc_op) ops;
    WC_ARRAY(wc_term) terms;
    size_t op_count, term_count;
    size_t open_terms; /* after those, for the next op */
} wc_fold_table;

/* One side of an op. */
typedef struct wc_fold_side {
    uint64_t offset;
    wcast_dtype dtype;
} wc_fold_side;

/* Empties it, and keeps its room. */
static inline void wc_fold_table_clear(wc_fold_table *table) {
    table->op_count = table->term_count = table->open_terms = 0;
}

wcast_status wc_fold_table_add_term(wc_fold_table *table, const char *base, double weight);

/* Folds `count` elements, which may be none, over the terms added since the last op. */
wcast_status wc_fold_table_add_op(wc_fold_table *table, wc_fold_side to, wc_fold_side from,
                                  uint64_t count);

/* A sum of the table into `destination`. It is valid until the table changes. */
wc_fold wc_fold_table_sum(const wc_fold_table *table, const char *destination);

void wc_fold_table_free(wc_fold_table *table);

#endif
