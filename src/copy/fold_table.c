/* Lays a fold's ops on the line of work. */
#include "copy/fold_table.h"

#include <stdlib.h>
#include <string.h>

wcast_status wc_fold_table_add_term(wc_fold_table *table, const char *base, double weight) {
    size_t at = table->term_count + table->open_terms++;
    WC_TRY(wc_reserve(table->terms, at + 1));
    table->terms.at[at] = (wc_term){(uintptr_t)base, weight};
    return WCAST_OK;
}

static uint64_t end_of(const wc_fold_table *table) {
    const wc_op *last = table->op_count ? &table->ops.at[table->op_count - 1] : NULL;
    return last ? last->start + wc_op_work(last) : 0;
}

/* Ends the next op's list of terms, and returns the index of its first. Neighbouring ops mostly
 * have the same terms, and then share one list. */
static size_t close_terms(wc_fold_table *table, size_t count) {
    const wc_term *open = table->terms.at + table->term_count;
    if (count > table->term_count || memcmp(open - count, open, count * sizeof *open) != 0)
        table->term_count += count;
    return table->term_count - count;
}

static wcast_dtype real_part(wcast_dtype dtype) {
    return dtype == WCAST_COMPLEX64    ? WCAST_FLOAT32
           : dtype == WCAST_COMPLEX128 ? WCAST_FLOAT64
                                       : dtype;
}

wcast_status wc_fold_table_add_op(wc_fold_table *table, wc_fold_side to, wc_fold_side from,
                                  uint64_t count) {
    size_t terms = table->open_terms;
    table->open_terms = 0;
    if (count == 0)
        return WCAST_OK;
    WC_TRY(wc_reserve(table->ops, table->op_count + 1));
    WC_TRY(wc_reserve(table->terms, table->term_count + 1));
    wcast_dtype src_dtype = real_part(from.dtype), dst_dtype = real_part(to.dtype);
    wc_op op = {.start = end_of(table),
                .count = src_dtype == from.dtype ? count : 2 * count,
                .src = from.offset,
                .dst = to.offset,
                .first_term = (uint32_t)close_terms(table, terms),
                .term_count = (uint32_t)terms,
                .src_dtype = (uint8_t)src_dtype,
                .dst_dtype = (uint8_t)dst_dtype,
                .src_size = (uint8_t)wcast_dtype_size(src_dtype),
                .dst_size = (uint8_t)wcast_dtype_size(dst_dtype)};
    table->ops.at[table->op_count++] = op;
    return WCAST_OK;
}

wc_fold wc_fold_table_sum(const wc_fold_table *table, const char *destination) {
    return (wc_fold){.table = {.ops = table->ops.at,
                               .op_count = table->op_count,
                               .end = end_of(table),
                               .bases[WC_BASE_SLOT] = (uintptr_t)destination},
                     .terms = table->terms.at,
                     .divisor = 1};
}

void wc_fold_table_free(wc_fold_table *table) {
    free(table->ops.at);
    free(table->terms.at);
    *table = (wc_fold_table){0};
}
