/* Puts a thread's floating-point unit in its default mode for the length of a kernel: round to
 * nearest even, exact subnormals, no traps. Callers may run with others, as after
 * torch.set_flush_denormal(True), and a worker inherits the mode of whoever started it.
 *
 * Call the kernel through a pointer in between, so that the compiler cannot move its work out. */
#ifndef WC_KERNELS_HOST_FLOAT_MODE_H
#define WC_KERNELS_HOST_FLOAT_MODE_H

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>

enum { WC_FLOAT_MODE_DEFAULT = 0x1f80, WC_FLOAT_MODE_STICKY_FLAGS = 0x3f };

static inline uint64_t wc_float_mode(void) {
    return _mm_getcsr();
}

static inline void wc_float_mode_set(uint64_t mode) {
    _mm_setcsr((unsigned)mode);
}
#elif defined(__aarch64__)
enum { WC_FLOAT_MODE_DEFAULT = 0, WC_FLOAT_MODE_STICKY_FLAGS = 0 };

static inline uint64_t wc_float_mode(void) {
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void wc_float_mode_set(uint64_t mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}
#else
#error "weightcast runs on x86-64 and aarch64"
#endif

static inline int wc_float_mode_is_default(uint64_t mode) {
    return (mode & ~(uint64_t)WC_FLOAT_MODE_STICKY_FLAGS) == WC_FLOAT_MODE_DEFAULT;
}

/* Returns the mode to hand to wc_float_mode_leave(). */
static inline uint64_t wc_float_mode_enter(void) {
    uint64_t mode = wc_float_mode();
    if (!wc_float_mode_is_default(mode))
        wc_float_mode_set(WC_FLOAT_MODE_DEFAULT);
    return mode;
}

static inline void wc_float_mode_leave(uint64_t mode) {
    if (!wc_float_mode_is_default(mode))
        wc_float_mode_set(mode);
}

#endif
