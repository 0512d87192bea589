/* Every instruction set gives the running statistics that the portable loops give. */
#include "kernels/host/isa.h"
#include "kernels/reference.h"
#include "support/memory.h"

#include <string.h>

enum { MOST_COLUMNS = 301, ROWS = 70, MOST_BYTES = MOST_COLUMNS * ROWS * sizeof(double) };

typedef struct outcome {
    double mean[MOST_COLUMNS], var[MOST_COLUMNS], residual[MOST_COLUMNS], std[MOST_COLUMNS];
    char normalized[MOST_BYTES + 1];
} outcome;

static void compute(const wc_isa *isa, wc_matrix batch, wcast_dtype result, outcome *out) {
    memset(out, 0, sizeof *out);
    wcast_moments moments = {0, out->mean, out->var, out->residual};
    isa->measure_moments(&moments, batch);
    memcpy(out->std, out->var, sizeof out->std);
    wc_matrix to = {out->normalized + 1, result, batch.rows, batch.columns};
    isa->normalize_rows(&to, &batch, out->mean, out->std, 1e-8, 1.5);
}

static void check_sets(wc_matrix batch, wcast_dtype result) {
    static outcome wanted, got;
    compute(&wc_isa_portable, batch, result, &wanted);
    CHECK(wanted.var[batch.columns - 1] > 0);
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        if (!(*isa)->is_supported())
            continue;
        compute(*isa, batch, result, &got);
        if (memcmp((const char *)&got, (const char *)&wanted, sizeof got) != 0)
            FAIL("%s differs for %s", (*isa)->name, wcast_dtype_name(batch.dtype));
    }
}

TEST(every_set_measures_and_normalises_to_the_same_bits) {
    if (test_device() != WCAST_HOST)
        skip("instruction sets are the host's");
    static char bytes[MOST_BYTES + 1];
    char *data = bytes + 1; /* a batch need not be aligned */
    const wcast_dtype dtypes[] = {WCAST_FLOAT64,  WCAST_FLOAT32, WCAST_FLOAT16,
                                  WCAST_BFLOAT16, WCAST_UINT8,   WCAST_INT64};
    uint64_t seed = 1;
    for (size_t kind = 0; kind < sizeof dtypes / sizeof *dtypes; kind++) {
        wcast_dtype dtype = dtypes[kind];
        bool is_float = dtype <= WCAST_BFLOAT16;
        size_t size = wcast_dtype_size(dtype);
        for (size_t i = 0; i < (size_t)MOST_COLUMNS * ROWS; i++) {
            uint64_t bits = next_random(&seed);
            if (is_float) /* from 1 to 2 */
                bits = reference_cast(bits >> 12 | UINT64_C(0x3ff) << 52, WCAST_FLOAT64, dtype);
            memcpy(data + i * size, &bits, size);
        }
        wcast_dtype result = is_float ? dtype : WCAST_FLOAT64;
        check_sets((wc_matrix){data, dtype, ROWS, MOST_COLUMNS}, result);
        check_sets((wc_matrix){data, dtype, 1001, 3}, result);
    }
}
