/* The instruction sets. Each has a header of vector operations (vectors.h lists them) and a source
 * that compiles the loops over those into one row of this table. */
#ifndef WC_KERNELS_HOST_ISA_H
#define WC_KERNELS_HOST_ISA_H

#include "kernels/host/moments.h"
#include "kernels/host/pass.h"
#include "kernels/host/patch.h"

typedef struct wc_isa {
    const char *name;
    bool (*is_supported)(void);
    bool (*is_suited)(void); /* whether to choose it unasked; NULL means yes */
    uint64_t cache_bytes;    /* what a pass must overflow to stream; 0 means the largest cache */

    /* Executes the copy on this thread, under wc_float_mode_enter(). With `stream`, long ops
     * bypass the cache, and are fenced before the return. */
    void (*copy)(const wc_copy *copy, bool stream);

    /* Likewise, with a wc_fold and a wc_average as their arguments. */
    wc_host_kernel *fold, *average;

    /* The sum of the squares of scale * x, for dense floats, in an order that all sets share. */
    double (*sum_squares)(const char *floats, uint64_t count, wcast_dtype dtype, double scale);

    /* The work of the functions in moments.h, which call these under wc_float_mode_enter(). */
    void (*measure_moments)(wcast_moments *moments, wc_matrix matrix);
    void (*merge_moments)(wcast_moments *to, const wcast_moments *a, const wcast_moments *b,
                          uint64_t columns);
    void (*normalize_rows)(const wc_matrix *to, const wc_matrix *from, const double *mean,
                           double *var, double epsilon, double clip);

    /* Continues the checksum `crc`, which is 0 before the first byte. */
    uint32_t (*crc32c)(uint32_t crc, const void *data, size_t size_bytes);

    /* If either version is overwritten meanwhile, the code is wrong but no other harm is done. */
    void (*encode_piece)(wc_piece_coding *piece, wc_patch_workspace *space);

    /* False if the code is malformed, and the result is then untouched. Whatever the code is, this
     * reads nothing past its end, and the time and memory depend only on the piece's size. */
    bool (*decode_piece)(wc_piece_coding *piece, wc_patch_workspace *space);
} wc_isa;

extern const wc_isa wc_isa_skylake, wc_isa_avx512, wc_isa_avx2, wc_isa_neon, wc_isa_portable;

/* Those of this architecture, best first, and then NULL. */
extern const wc_isa *const wc_isas[];

/* The one in use. */
const wc_isa *wc_host_isa(void);

/* Whether a pass that reads and writes this many bytes in all should use streaming stores. */
bool wc_host_should_stream(uint64_t touched_bytes);

#endif
