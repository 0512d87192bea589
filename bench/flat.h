/* The limit that a channel is held to: one block of bytes, copied with no protocol at all. */
#ifndef BENCH_FLAT_H
#define BENCH_FLAT_H

#include <stdbool.h>
#include <stddef.h>

/* With memcpy, or with the CPU's widest streaming stores where it has any. `dst` is aligned to 64
 * bytes. The threads are the library's own. */
void flat_copy(void *dst, const void *src, size_t size_bytes, bool stream, unsigned threads);

#endif
