/* Flat copies, which share no loop with the library's kernels. */
#include "flat.h"

#include "base/workers.h"

#include <string.h>

enum { LINE = 64, PARTS_PER_THREAD = 8 };

#ifdef __x86_64__
#include <immintrin.h>

__attribute__((target("avx512f"))) static void stream_64(char *dst, const char *src, size_t size) {
    for (size_t at = 0; at < size; at += 64)
        _mm512_stream_si512((void *)(dst + at), _mm512_loadu_si512(src + at));
}

__attribute__((target("avx"))) static void stream_32(char *dst, const char *src, size_t size) {
    for (size_t at = 0; at < size; at += 32)
        _mm256_stream_si256((void *)(dst + at), _mm256_loadu_si256((const void *)(src + at)));
}

/* Returns how many bytes it copied. */
static size_t stream_lines(char *dst, const char *src, size_t size) {
    if (!__builtin_cpu_supports("avx"))
        return 0;
    (__builtin_cpu_supports("avx512f") ? stream_64 : stream_32)(dst, src, size / LINE * LINE);
    _mm_sfence();
    return size / LINE * LINE;
}
#else
#define stream_lines(dst, src, size) 0
#endif

typedef struct block {
    char *dst;
    const char *src;
    size_t size, part_size;
    bool stream;
} block;

static void copy_part(void *context, uint32_t index) {
    const block *b = context;
    size_t at = index * b->part_size;
    size_t size = b->size - at < b->part_size ? b->size - at : b->part_size;
    size_t done = b->stream ? stream_lines(b->dst + at, b->src + at, size) : 0;
    memcpy(b->dst + at + done, b->src + at + done, size - done);
}

void flat_copy(void *dst, const void *src, size_t size_bytes, bool stream, unsigned threads) {
    size_t parts = threads > 1 ? threads * PARTS_PER_THREAD : 1;
    block b = {dst, src, size_bytes, (size_bytes / parts / LINE + 1) * LINE, stream};
    wc_parallel_for((size_bytes + b.part_size - 1) / b.part_size, threads, copy_part, &b);
}
