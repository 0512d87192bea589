/* Where the parts of a PyTorch tensor were last seen. With thousands of tensors, nearly half of a
 * call would go on waiting for those, one cache miss after another.
 *
 * These addresses are only ever prefetched, which cannot fault. One that is stale, or wrong for
 * this release of PyTorch, costs speed and nothing else. */
#ifndef WCPY_HINTS_H
#define WCPY_HINTS_H

#include "binding.h"

enum { WCPY_HINTS_AHEAD = 12 }; /* tensors */

/* Its TensorImpl, StorageImpl and VersionCounter, or zeros. */
typedef struct wcpy_hints {
    uintptr_t tensor, storage, counter;
} wcpy_hints;

/* `shape` is from the tensor's DLPack description. False only after Ctrl-C and its like. */
bool wcpy_hints_learn(wcpy_hints *hints, PyObject *tensor, const int64_t *shape);

/* The first `size` bytes, where `size` is a constant. */
static inline void wcpy_prefetch(uintptr_t address, size_t size) {
    for (size_t offset = 0; offset < size; offset += 64)
        __builtin_prefetch((const void *)(address + offset));
    __builtin_prefetch((const void *)(address + size - 1));
}

static inline void wcpy_hints_fetch_tensor(const wcpy_hints *hints, PyObject *tensor) {
    wcpy_prefetch((uintptr_t)tensor, 24);
    wcpy_prefetch(hints->tensor, 176);
}

static inline void wcpy_hints_fetch_for_describing(const wcpy_hints *hints, PyObject *tensor) {
    wcpy_hints_fetch_tensor(hints, tensor);
    wcpy_prefetch(hints->storage, 64);
}

static inline void wcpy_hints_fetch_for_bumping(const wcpy_hints *hints, PyObject *tensor) {
    wcpy_hints_fetch_tensor(hints, tensor);
    wcpy_prefetch(hints->counter, 24);
}

#endif
