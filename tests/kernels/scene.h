/* A table of ops over one source and one destination buffer, and the check that every way of
 * executing it gives the reference's bytes, the gaps between elements included. */
#ifndef TESTS_KERNELS_SCENE_H
#define TESTS_KERNELS_SCENE_H

#include "kernels/op.h"
#include "support/memory.h"

enum { SCENE_MAX_OPS = 4096 };

typedef struct scene {
    wc_op ops[SCENE_MAX_OPS];
    wc_walk walks[SCENE_MAX_OPS];
    uint32_t op_count, walk_count;
    uint64_t work;
    size_t src_bytes, dst_bytes;
    uint64_t seed; /* of the source's bytes, and shown on a failure */

    const void *values; /* if set, the elements of every op's source, which must be dense */
    void (*around_copy)(bool is_before); /* if set, called around each execution */
    bool executes_once; /* on a GPU: by the leanest kernel that can, and no other */
} scene;

typedef struct placement {
    wcast_dtype dtype;
    size_t skew_bytes; /* of its lowest element, from a cache line */
} placement;

scene *scene_create(uint64_t seed);

/* Adds a dense op, or with a walk a strided one of that shape. */
void scene_add(scene *s, placement src, placement dst, uint64_t count, const wc_walk *walk);

/* Executes [begin, end) on the test's device; on the host with each instruction set, kind of store
 * and a few thread counts. */
void scene_check_range(const scene *s, uint64_t begin, uint64_t end);

/* Checks the whole line of work, and frees the scene. */
void scene_finish(scene *s);

/* Executes a copy as the library would. On a GPU it is queued on the legacy stream, in a launch
 * shaped for that many multiprocessors, which must not change the result. */
void copy_on(wcast_device device, const wc_copy *copy, int multiprocessors);

#endif
