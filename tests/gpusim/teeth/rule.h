/* Shows that the simulator has teeth. A rule is one small program that is right or wrong as its
 * `wrong` says; each way runs in a fresh process, under several seeds. */
#ifndef TESTS_GPUSIM_RULE_H
#define TESTS_GPUSIM_RULE_H

#include "gpusim/gpusim.h"
#include "support/check.h"

#include <cuda_runtime_api.h>

/* The right program always passes. The wrong one fails with `complaint` on its standard error:
 * under every seed, or for a race under at least a quarter of them. */
#define RULE(name, complaint) DEFINE_RULE(name, complaint, false)
#define RACE(name) DEFINE_RULE(name, WRONG_DATA, true)
#define WRONG_DATA "wrong data"

#define DEFINE_RULE(name, complaint, is_race)                                                      \
    static void name##_program(bool wrong);                                                        \
    TEST(name) {                                                                                   \
        check_rule(name##_program, complaint, is_race);                                            \
    }                                                                                              \
    static void name##_program(bool wrong)

void check_rule(void (*program)(bool wrong), const char *complaint, bool is_race);

/* Fails with the error's name. */
#define CUDA(call) check_cuda(__FILE__, __LINE__, #call, call)
void check_cuda(const char *file, int line, const char *what, cudaError_t error);

enum { SMALL = 256, PAGE = 65536 /* whole pages of any size */, ARENA = 2 << 20 };

char *device_memory(size_t size_bytes);
char *pinned_memory(size_t size_bytes);
char *mapped_pages(size_t size_bytes, int protection);
cudaStream_t new_stream(void); /* not in order with the legacy one */
cudaEvent_t new_event(void);   /* blocking, without timing */

/* Fails with WRONG_DATA unless SMALL bytes, read in order with the stream, all equal `byte`. */
void expect_bytes(const void *memory, int byte, cudaStream_t stream);

/* Runs a function on a new thread, to its end. */
void on_another_thread(void *(*function)(void *), void *argument);

/* Launches a kernel written in PTX. It finds its two arguments in %rd0 and %rd1, and has the
 * registers %rd, %r, %h and %p, numbered 0 to 7, of 64, 32, 16 and 1 bits. */
cudaError_t launch_ptx(const char *body, unsigned threads, const void *first, const void *second,
                       cudaStream_t stream);

/* Launches it on the legacy stream, and waits. */
void run_ptx(const char *body, unsigned threads, const void *first, const void *second);

#define LOAD_WORD "ld.global.u32 %r0, [%rd0];"
#define STORE_WORD "st.global.u32 [%rd0], 0;"

#endif
