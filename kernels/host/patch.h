/* What the kernels that code one piece of a patch take. docs/reference/patch-format.md defines the
 * bytes, and patch/patch.h puts the pieces together. */
#ifndef WC_KERNELS_HOST_PATCH_H
#define WC_KERNELS_HOST_PATCH_H

#include <weightcast/tensor.h>

enum {
    WC_PIECE_BYTES = 1 << 20, /* at most */
    WC_PATCH_CLASSES = 4,     /* into which the values are sorted by their exponents */

    /* The loops may write a few entries past the end of a list, and two words past a bitmap's. */
    WC_PIECE_VALUES = WC_PIECE_BYTES + 64,
    WC_PIECE_WORDS = WC_PIECE_VALUES / 64 + 1
};

/* A piece is coded as unsigned values of 1, 2 or 4 bytes. The exponent lies below the top bit. */
typedef struct wc_value_format {
    unsigned width, exponent_bits;
} wc_value_format;

static inline wc_value_format wc_value_format_of(wcast_dtype dtype) {
    switch (dtype) {
    case WCAST_FLOAT32:
        return (wc_value_format){4, 8};
    case WCAST_BFLOAT16:
        return (wc_value_format){2, 8};
    case WCAST_FLOAT16:
        return (wc_value_format){2, 5};
    case WCAST_FLOAT8_E5M2:
    case WCAST_FLOAT8_E5M2FNUZ:
        return (wc_value_format){1, 5};
    case WCAST_FLOAT8_E4M3FN:
    case WCAST_FLOAT8_E4M3FNUZ:
        return (wc_value_format){1, 4};
    default:
        return (wc_value_format){
            wcast_dtype_size(dtype) < 4 ? (unsigned)wcast_dtype_size(dtype) : 4, 0};
    }
}

/* How far apart two values with this difference are, by the shorter way, since values wrap. */
static inline uint32_t wc_step_size(uint32_t difference, unsigned width) {
    unsigned spare_bits = 32 - 8 * width;
    uint32_t up = difference << spare_bits;
    return (up >> 31 ? -up : up) >> spare_bits;
}

/* One thread's memory. A piece touches only as much of the arrays as it has changes. */
typedef struct wc_patch_workspace {
    uint64_t changed[WC_PIECE_WORDS];                   /* a bit for each value */
    uint64_t negative[WC_PIECE_WORDS];                  /* a bit for each change */
    uint64_t large[WC_PIECE_WORDS];                     /* likewise: its step is 2 or more */
    uint64_t classes[WC_PATCH_CLASSES][WC_PIECE_WORDS]; /* a bit for each value of the class */
    uint32_t positions[WC_PIECE_VALUES];                /* of the changes, or of the large ones */
    uint32_t members[WC_PIECE_VALUES];                  /* of any other bitmap */
    char old[WC_PIECE_BYTES];                           /* the base's value, for each change */
    char steps[WC_PIECE_BYTES];                         /* and how far it moves */
} wc_patch_workspace;

/* Encoding fills in the code from the result, and decoding fills in the result from the code. */
typedef struct wc_piece_coding {
    wc_value_format format;
    size_t size_bytes; /* of the base and of the result; not 0 */
    const char *base;
    char *result;      /* may be the base itself when decoding */
    uint8_t *code;     /* has room for `size_bytes` when encoding */
    size_t code_bytes; /* 0 if nothing has changed, and `size_bytes` if the piece goes whole */
    uint32_t crc;      /* of the result; both directions set it */
    bool stream;       /* decoding bypasses the cache, if the result is aligned to a cache line */
} wc_piece_coding;

#endif
