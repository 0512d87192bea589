/* The inside of a Tensors object, which tensors.c makes and describe.c fills. */
#ifndef WCPY_TENSORS_H
#define WCPY_TENSORS_H

#include "core/extension.h"
#include "tensors/dlpack.h"

typedef struct entry {
    PyObject *object;            /* owned by `values` */
    const dl_exchange *exchange; /* NULL if its type has none */
    const void *vetted;          /* its data when PyTorch last said that it is ordinary */
    bool is_torch;
} entry;

enum { WCPY_MAX_GPUS = 64 };

typedef struct tensors_object {
    wcpy_tensors public;
    PyObject *arguments; /* of the constructor; they own the next four */
    PyObject *names, *values, *wrappers, *shard_bytes;
    PyObject *announced; /* a tuple of PyTorch's tensors among those; NULL unless writable */
    PyObject *capsules;  /* what export gave during this borrow, or NULL */
    entry *entries;
    int64_t *dimensions, *next_dimension; /* shapes and strides, packed */
    unsigned borrowed_in;                 /* a generation, or 0 */
    bool writable, is_spec;
    uint64_t gpus; /* a bit for each ordinal whose stream is known in this borrow */
    void *streams[WCPY_MAX_GPUS];
} tensors_object;

/* Makes an entry for the object. */
bool wcpy_classify(PyObject *object, entry *made);

/* Tells PyTorch that the tensors of this tuple, which may be NULL, have been written. */
bool wcpy_announce_writes(PyObject *tensors);

/* Fills in the public part that is valid while borrowed. */
bool wcpy_describe_all(tensors_object *self);

#endif
