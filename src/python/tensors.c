/* Tensors: a fixed list of named Python tensors, described afresh for each call.
 *
 * Ordinary tensors of a type with DLPack's C exchange API are described without running Python
 * code. All others go to weightcast._frameworks.export, which gives a capsule or says what is
 * wrong. */
#include "binding.h"
#include "dlpack.h"

enum { PREFETCH_AHEAD = 8 };

typedef struct entry {
    PyObject *object;            /* owned by `values` */
    const dl_exchange *exchange; /* NULL if its type has none */
    const void *vetted;          /* its data when PyTorch last said that it is ordinary */
    const char *metadata;        /* where its shape was last: only ever prefetched */
    bool is_torch;
} entry;

typedef struct tensors_object {
    wcpy_tensors public;
    PyObject *names, *values; /* tuples */
    PyObject *tracked;        /* the destinations that have a version counter, or NULL */
    PyObject *capsules;       /* what export gave during this borrow, or NULL */
    entry *entries;
    int64_t *dimensions, *next_dimension; /* shapes and strides, packed */
    unsigned borrowed_in;                 /* a generation, or 0 */
    bool writable;
} tensors_object;

static PyTypeObject *tensors_type;
static PyObject *classify, *export, *version_bumper; /* from weightcast._frameworks */
static PyObject *bump_versions;                      /* what the last of them gave */
static PyObject *is_neg, *is_conj, *storage_offset;

static bool refuse(const wcast_tensor *item, const char *reason) {
    PyObject *name = wcpy_from_text(item->name);
    if (name)
        wcpy_raise("InvalidError", "tensor %R %s", name, reason);
    Py_XDECREF(name);
    return false;
}

/* Describing. */

/* The number of elements if they are row-major without gaps, and else -1. */
static int64_t dense_count(const dl_tensor *tensor) {
    uint64_t count = 1;
    for (int32_t i = tensor->rank; i-- > 0;) {
        if (tensor->strides && tensor->shape[i] != 1 && (uint64_t)tensor->strides[i] != count)
            return -1;
        count *= (uint64_t)tensor->shape[i];
    }
    return (int64_t)count;
}

/* The producer's arrays may change once the GIL is released. */
static const int64_t *keep(tensors_object *self, const int64_t *values, int32_t count) {
    int64_t *kept = self->next_dimension;
    for (int32_t i = 0; i < count; i++)
        kept[i] = values[i];
    self->next_dimension += count;
    return kept;
}

static bool translate(tensors_object *self, const dl_tensor *tensor, bool is_dense,
                      wcast_tensor *item) {
    if (tensor->rank < 0 || tensor->rank > WCAST_MAX_RANK)
        return refuse(item, "has more than 8 dimensions");
    item->dtype = wcpy_dtype_from_dlpack(tensor->dtype);
    if (item->dtype == WCAST_DTYPE_NONE)
        return refuse(item, "has a dtype that weightcast lacks: view it as integers");
    if (tensor->device_type == DL_CPU || tensor->device_type == DL_CUDA_HOST)
        item->device = WCAST_HOST;
    else if (tensor->device_type == DL_CUDA || tensor->device_type == DL_CUDA_MANAGED)
        item->device = WCAST_CUDA(tensor->device_id);
    else
        return refuse(item, "is neither on the CPU nor on a CUDA device");
    item->data = tensor->data ? (char *)tensor->data + tensor->byte_offset : NULL;
    item->rank = tensor->rank;
    item->shape = keep(self, tensor->shape, tensor->rank);
    item->strides = is_dense ? NULL : keep(self, tensor->strides, tensor->rank);
    return true;
}

static bool use_stream(tensors_object *self, const wcast_tensor *item, void *stream) {
    wcpy_tensors *public = &self->public;
    if (public->device == WCAST_HOST) {
        public->device = item->device;
        public->stream = stream;
    }
    if (public->device != item->device)
        return refuse(item, "is on a second GPU, and the tensors of one call may use only one");
    return public->stream == stream ||
           refuse(item, "is from a framework whose current stream is not that of the others");
}

/* A method's result as a number, or -1 if it raised. */
static long long ask(PyObject *object, PyObject *method) {
    PyObject *answer = PyObject_CallMethodObjArgs(object, method, NULL);
    long long number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

/* Whether a PyTorch tensor's memory holds its values. It does not if the tensor is lazily negated
 * or conjugated, or has no storage, in which case its address is merely its offset.
 *
 * Asking costs more than all else here, so the answer is kept for as long as it cannot change:
 * PyTorch makes lazy views only of complex numbers and of their imaginary parts, and two or more
 * of those are never dense. */
static bool is_ordinary(entry *source, const dl_tensor *tensor, int64_t count) {
    if (source->vetted && source->vetted == tensor->data && count > 1)
        return true;
    source->vetted = NULL;
    uintptr_t address = (uintptr_t)tensor->data;
    if (address < (uintptr_t)1 << 40) {
        long long offset = ask(source->object, storage_offset);
        if (!address || offset < 0 || address == (uintptr_t)offset * (tensor->dtype.bits / 8U))
            return false;
    }
    if (ask(source->object, is_neg) != 0)
        return false;
    wcast_dtype dtype = wcpy_dtype_from_dlpack(tensor->dtype);
    if (dtype == WCAST_COMPLEX64 || dtype == WCAST_COMPLEX128)
        return ask(source->object, is_conj) == 0;
    source->vetted = tensor->data;
    return true;
}

static const dl_tensor *open_capsule(const tensors_object *self, PyObject *capsule,
                                     const wcast_tensor *item) {
    if (PyCapsule_IsValid(capsule, DL_CAPSULE))
        return &((dl_managed *)PyCapsule_GetPointer(capsule, DL_CAPSULE))->tensor;
    const dl_versioned *managed = NULL;
    if (PyCapsule_IsValid(capsule, DL_VERSIONED_CAPSULE))
        managed = PyCapsule_GetPointer(capsule, DL_VERSIONED_CAPSULE);
    if (!managed || managed->version.major != DL_MAJOR)
        refuse(item, "gave something other than a DLPack capsule of version 0 or 1");
    else if (self->writable && (managed->flags & (DL_READ_ONLY | DL_COPIED)))
        refuse(item, "is read-only, so it cannot be filled in place");
    else
        return &managed->tensor;
    return NULL;
}

/* The capsule is kept unconsumed until the borrow ends, when its own destructor frees it. */
static bool describe_by_capsule(tensors_object *self, size_t index) {
    wcast_tensor *item = &self->public.items[index];
    if (!self->capsules && !(self->capsules = PyList_New(0)))
        return false;
    PyObject *pair = PyObject_CallFunctionObjArgs(
        export, PyTuple_GetItem(self->names, (Py_ssize_t)index), self->entries[index].object,
        self->writable ? Py_True : Py_False, NULL);
    bool ok = pair && PyList_Append(self->capsules, pair) == 0;
    Py_XDECREF(pair);
    PyObject *capsule = NULL;
    PyObject *stream = NULL;
    if (!ok || !PyArg_UnpackTuple(pair, "export", 2, 2, &capsule, &stream))
        return false;
    const dl_tensor *tensor = open_capsule(self, capsule, item);
    if (!tensor || !translate(self, tensor, dense_count(tensor) >= 0 || !tensor->strides, item))
        return false;
    if (item->device == WCAST_HOST)
        return true;
    self->public.must_wait |= stream == Py_None;
    void *pointer = stream == Py_None ? NULL : PyLong_AsVoidPtr(stream);
    return !PyErr_Occurred() && use_stream(self, item, pointer);
}

/* Goes the slow way after the fast one has failed or raised, except on Ctrl-C and its like. */
static bool fall_back(tensors_object *self, size_t index) {
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    return describe_by_capsule(self, index);
}

/* `asked` is the producer whose stream has been looked up in this borrow. */
static bool describe(tensors_object *self, size_t index, const dl_exchange **asked) {
    entry *source = &self->entries[index];
    wcast_tensor *item = &self->public.items[index];
    dl_tensor tensor;
    if (!source->exchange || source->exchange->describe(source->object, &tensor) != 0)
        return fall_back(self, index);
    source->metadata = (const char *)tensor.shape;
    /* Before any Python code runs, which would end the description's validity. */
    int64_t count = dense_count(&tensor);
    int64_t *first_dimension = self->next_dimension;
    if (!translate(self, &tensor, count >= 0 || !tensor.strides, item))
        return false;
    if (source->is_torch && !is_ordinary(source, &tensor, count)) {
        self->next_dimension = first_dimension;
        return fall_back(self, index);
    }
    if (item->device == WCAST_HOST ||
        (item->device == self->public.device && *asked == source->exchange))
        return true;
    void *stream = NULL;
    *asked = source->exchange;
    return source->exchange->current_stream(DL_CUDA, tensor.device_id, &stream) == 0 &&
           use_stream(self, item, stream);
}

/* With thousands of tensors, the time goes on cache misses in the producer's objects. */
static void prefetch(const entry *source) {
    __builtin_prefetch(source->object);
    for (intptr_t offset = -64; offset <= 128; offset += 64)
        __builtin_prefetch((const void *)((intptr_t)source->metadata + offset));
}

static bool describe_all(tensors_object *self) {
    wcpy_tensors *public = &self->public;
    public->device = WCAST_HOST;
    public->stream = NULL;
    public->must_wait = false;
    self->next_dimension = self->dimensions;
    const dl_exchange *asked = NULL;
    for (size_t i = 0; i < public->count; i++) {
        if (i + PREFETCH_AHEAD < public->count)
            prefetch(&self->entries[i + PREFETCH_AHEAD]);
        if (!describe(self, i, &asked))
            return false;
    }
    /* PyTorch forgets that a view is read-only, and the write would be a crash. */
    const wcast_tensor *pinned =
        self->writable ? wcpy_first_pinned(public->items, public->count) : NULL;
    return !pinned || refuse(pinned, "is a view of a channel's slot, which is read-only");
}

bool wcpy_tensors_borrow(wcpy_tensors *tensors) {
    tensors_object *self = (tensors_object *)tensors;
    if (self->borrowed_in == wcpy_generation()) {
        wcpy_raise("InvalidError", "these weights are in use by another call");
        return false;
    }
    self->borrowed_in = wcpy_generation();
    if (describe_all(self))
        return true;
    wcpy_tensors_return(tensors, false);
    return false;
}

bool wcpy_tensors_return(wcpy_tensors *tensors, bool written) {
    tensors_object *self = (tensors_object *)tensors;
    if (self->capsules) {
        /* A producer's deleter may run Python code, which must not see a pending exception. */
        PyObject *error[3];
        PyErr_Fetch(&error[0], &error[1], &error[2]);
        Py_CLEAR(self->capsules);
        PyErr_Restore(error[0], error[1], error[2]);
    }
    self->borrowed_in = 0;
    if (!written || !self->tracked)
        return true;
    PyObject *result = PyObject_CallFunctionObjArgs(bump_versions, self->tracked, NULL);
    Py_XDECREF(result);
    return result != NULL;
}

int wcpy_to_tensors(PyObject *object, void *tensors) {
    if (Py_TYPE(object) != tensors_type)
        wcpy_raise("InvalidTypeError", "expected Tensors, not %R", (PyObject *)Py_TYPE(object));
    *(PyObject **)tensors = object;
    return Py_TYPE(object) == tensors_type;
}

/* Construction. */

static bool classify_entry(entry *source) {
    PyObject *pair = PyObject_CallFunctionObjArgs(classify, Py_TYPE(source->object), NULL);
    PyObject *capsule = NULL;
    int is_torch = 0;
    bool ok = pair && PyArg_ParseTuple(pair, "Op", &capsule, &is_torch);
    const dl_exchange *exchange = NULL;
    if (ok && PyCapsule_IsValid(capsule, DL_EXCHANGE_CAPSULE))
        exchange = PyCapsule_GetPointer(capsule, DL_EXCHANGE_CAPSULE);
    while (exchange && exchange->version.major != DL_MAJOR)
        exchange = exchange->older;
    source->exchange = exchange && exchange->describe ? exchange : NULL;
    source->is_torch = is_torch;
    Py_XDECREF(pair);
    return ok;
}

static bool track(tensors_object *self, PyObject *object) {
    if (!bump_versions && !(bump_versions = PyObject_CallNoArgs(version_bumper)))
        return false;
    if (!self->tracked && !(self->tracked = PyList_New(0)))
        return false;
    return PyList_Append(self->tracked, object) == 0;
}

static bool fill_entries(tensors_object *self, const char *exact) {
    for (size_t i = 0; i < self->public.count; i++) {
        entry *source = &self->entries[i];
        wcast_tensor *item = &self->public.items[i];
        *item = (wcast_tensor){.flags = exact && exact[i] ? WCAST_TENSOR_EXACT : 0};
        if (!wcpy_to_text(PyTuple_GetItem(self->names, (Py_ssize_t)i), &item->name))
            return false;
        PyObject *object = PyTuple_GetItem(self->values, (Py_ssize_t)i);
        bool is_like_last = i > 0 && Py_TYPE(object) == Py_TYPE(source[-1].object);
        *source = is_like_last ? source[-1] : (entry){0};
        source->object = object;
        if (!is_like_last && !classify_entry(source))
            return false;
        if (self->writable && source->is_torch && !track(self, object))
            return false;
    }
    return true;
}

static bool allocate(tensors_object *self) {
    size_t count = self->public.count;
    self->public.items = PyMem_Malloc(count * sizeof(wcast_tensor));
    self->entries = PyMem_Malloc(count * sizeof(entry));
    self->dimensions = PyMem_Malloc(count * 2 * WCAST_MAX_RANK * sizeof(int64_t));
    return (self->public.items && self->entries && self->dimensions) || PyErr_NoMemory();
}

static PyObject *tensors_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    PyObject *names = NULL;
    PyObject *values = NULL;
    const char *exact = NULL;
    Py_ssize_t exact_count = 0;
    int writable = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!z#p", &PyTuple_Type, &names, &PyTuple_Type, &values,
                          &exact, &exact_count, &writable))
        return NULL;
    Py_ssize_t count = PyTuple_Size(names);
    if (PyTuple_Size(values) != count || (exact && exact_count != count))
        return wcpy_raise("InvalidError", "the weights changed while they were being listed");
    tensors_object *self = (tensors_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->public.count = (size_t)count;
    self->names = Py_NewRef(names);
    self->values = Py_NewRef(values);
    self->writable = writable;
    if (!allocate(self) || !fill_entries(self, exact))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int tensors_traverse(PyObject *object, visitproc visit, void *arg) {
    tensors_object *self = (tensors_object *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->public.watch);
    Py_VISIT(self->values);
    Py_VISIT(self->tracked);
    return 0;
}

static void tensors_dealloc(PyObject *object) {
    tensors_object *self = (tensors_object *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->public.watch);
    Py_XDECREF(self->names);
    Py_XDECREF(self->values);
    Py_XDECREF(self->tracked);
    Py_XDECREF(self->capsules);
    PyMem_Free(self->public.items);
    PyMem_Free(self->entries);
    PyMem_Free(self->dimensions);
    wcpy_free(object);
}

static PyObject *tensors_device(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_tensors *tensors = (wcpy_tensors *)self;
    if (!wcpy_tensors_borrow(tensors))
        return NULL;
    wcpy_tensors_return(tensors, false);
    return PyLong_FromLong(tensors->device);
}

static PyObject *tensors_watch(PyObject *self, PyObject *arguments) {
    PyObject *owners = NULL;
    PyObject *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &owners, &PyTuple_Type, &keys))
        return NULL;
    PyObject *watch = PyTuple_Size(owners) > 0 ? wcpy_watch_new(owners, keys) : NULL;
    PyObject *old = ((wcpy_tensors *)self)->watch;
    ((wcpy_tensors *)self)->watch = watch;
    Py_XDECREF(old);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *tensors_are_current(PyObject *self, PyObject *Py_UNUSED(none)) {
    return PyBool_FromLong(wcpy_watch_holds(((wcpy_tensors *)self)->watch));
}

static PyObject *tensors_names(PyObject *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(((tensors_object *)self)->names);
}

static PyObject *tensors_values(PyObject *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(((tensors_object *)self)->values);
}

static PyMethodDef methods[] = {
    {"device", tensors_device, METH_NOARGS, NULL},
    {"watch", tensors_watch, METH_VARARGS, NULL},
    {"are_current", tensors_are_current, METH_NOARGS, NULL},
    {0},
};
static PyGetSetDef properties[] = {
    {.name = "names", .get = tensors_names},
    {.name = "values", .get = tensors_values},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_new, tensors_new}, {Py_tp_traverse, tensors_traverse}, {Py_tp_dealloc, tensors_dealloc},
    {Py_tp_methods, methods}, {Py_tp_getset, properties},         {0},
};
static PyType_Spec spec = {"weightcast._native.Tensors", sizeof(tensors_object), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

bool wcpy_add_tensors(PyObject *module) {
    PyObject *frameworks = PyImport_ImportModule("weightcast._frameworks");
    bool ok = frameworks && (classify = PyObject_GetAttrString(frameworks, "classify")) &&
              (export = PyObject_GetAttrString(frameworks, "export")) &&
              (version_bumper = PyObject_GetAttrString(frameworks, "version_bumper")) &&
              (is_neg = PyUnicode_InternFromString("is_neg")) &&
              (is_conj = PyUnicode_InternFromString("is_conj")) &&
              (storage_offset = PyUnicode_InternFromString("storage_offset"));
    Py_XDECREF(frameworks);
    return ok && wcpy_add_type(module, &spec, NULL, &tensors_type);
}
