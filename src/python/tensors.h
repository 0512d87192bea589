/* The inside of a Tensors object, which tensors.c makes and describe.c fills. */
#ifndef WCPY_TENSORS_H
#define WCPY_TENSORS_H

#include "dlpack.h"
#include "hints.h"

typedef struct entry {
    PyObject *object;            /* owned by `values` */
    const dl_exchange *exchange; /* NULL if its type has none */
    const void *vetted;          /* its data when PyTorch last said that it is ordinary */
    wcpy_hints hints;
    bool is_torch;
} entry;

typedef struct tensors_object {
    wcpy_tensors public;
    PyObject *names, *values; /* tuples */
    PyObject *capsules;       /* what export gave during this borrow, or NULL */
    entry *entries;
    int64_t *dimensions, *next_dimension; /* shapes and strides, packed */
    size_t next_entry;                    /* of the iteration */
    unsigned borrowed_in;                 /* a generation, or 0 */
    bool writable;
    bool has_counters; /* some are destinations whose version autograd tracks */
} tensors_object;

/* Takes what it needs from the module weightcast._frameworks. */
bool wcpy_describe_init(PyObject *frameworks);

/* Fills in the public part that is valid while borrowed. */
bool wcpy_describe_all(tensors_object *self);

#endif
