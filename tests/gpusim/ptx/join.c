/* Finds where diverged lanes meet again: a branch's immediate post-dominator. It lies on every path
 * to the end, so take any one path; it is the first step that no detour from an earlier one skips.
 */
#include "machine.h"

typedef struct node {
    uint32_t parent;
    uint32_t steps_left; /* on the path, 1 + its distance from the end; else 0 */
    bool found, explored;
} node;

static int successors(const ptx_kernel *kernel, uint32_t at, uint32_t next[2]) {
    const instruction *in = &kernel->code.items[at];
    next[0] = in->run ? at + 1 : in->target;
    next[1] = at + 1;
    return !in->run && in->guard != ZERO ? 2 : 1;
}

/* Marks a shortest path from `from` to the end, and lists it by steps_left. */
static void mark_path(const ptx_kernel *kernel, uint32_t from, node *nodes, uint32_t *path) {
    uint32_t end = kernel->code.count, next[2], *frontier = path;
    size_t count = 0;
    frontier[count++] = from;
    nodes[from].found = true;
    for (size_t i = 0; i < count && !nodes[end].found; i++) {
        for (int j = successors(kernel, frontier[i], next); j-- > 0;) {
            if (!nodes[next[j]].found) {
                nodes[next[j]] = (node){.parent = frontier[i], .found = true};
                frontier[count++] = next[j];
            }
        }
    }
    if (!nodes[end].found)
        gpusim_violation("%s never ends", kernel->name);
    for (uint32_t at = end, steps = 1; !nodes[from].steps_left; at = nodes[at].parent) {
        path[steps] = at;
        nodes[at].steps_left = steps++;
    }
}

/* Follows every detour from a step of the path, and lowers `furthest` to where they return. */
static void explore(const ptx_kernel *kernel, uint32_t from, node *nodes, uint32_t *stack,
                    uint32_t *furthest) {
    size_t count = 0;
    for (stack[count++] = from; count > 0;) {
        uint32_t next[2];
        for (int j = successors(kernel, stack[--count], next); j-- > 0;) {
            node *reached = &nodes[next[j]];
            if (!reached->steps_left && !reached->explored)
                stack[count++] = next[j];
            else if (reached->steps_left && reached->steps_left < *furthest)
                *furthest = reached->steps_left;
            reached->explored = true;
        }
    }
}

uint32_t find_join(const ptx_kernel *kernel, uint32_t from) {
    size_t room = kernel->code.count + 2;
    node *nodes = zeroed(room * sizeof *nodes);
    uint32_t *path = zeroed(room * sizeof *path), *stack = zeroed(room * sizeof *stack);
    mark_path(kernel, from, nodes, path);
    uint32_t step = nodes[from].steps_left, furthest = step - 1;
    for (; step > furthest; step--)
        explore(kernel, path[step], nodes, stack, &furthest);
    uint32_t join = path[furthest];
    free(nodes);
    free(path);
    free(stack);
    return join;
}
