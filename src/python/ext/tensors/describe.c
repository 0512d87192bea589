/* Finds out, for one call, where each Python tensor lies.
 *
 * Ordinary tensors of a type with DLPack's C exchange API are described without running Python
 * code. All others go to weightcast._weights.dlpack.export, which gives a capsule or says what is
 * wrong. */
#include "tensors/tensors.h"

static bool refuse(const wcast_tensor *item, const char *reason) {
    PyObject *name = wcpy_from_text(item->name);
    if (name)
        wcpy_raise("InvalidError", "tensor %R %s", name, reason);
    Py_XDECREF(name);
    return false;
}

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
    size_t ordinal = (size_t)WCAST_CUDA_ORDINAL(item->device);
    if (ordinal >= WCPY_MAX_GPUS)
        return refuse(item, "is on a GPU past the first 64; narrow CUDA_VISIBLE_DEVICES");
    if (self->gpus >> ordinal & 1)
        return self->streams[ordinal] == stream ||
               refuse(item, "is from a framework whose current stream is not that of the others");
    self->gpus |= UINT64_C(1) << ordinal;
    self->streams[ordinal] = stream;
    public->streams.count = ordinal < public->streams.count ? public->streams.count : ordinal + 1;
    public->device = public->device != WCAST_HOST ? public->device : item->device;
    public->stream = public->stream ? public->stream : stream;
    return true;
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
        long long offset = ask(source->object, wcpy_python.storage_offset);
        if (!address || offset < 0 ||
            address == (uintptr_t)offset * (tensor->dtype.bits * tensor->dtype.lanes / 8U))
            return false;
    }
    if (ask(source->object, wcpy_python.is_neg) != 0)
        return false;
    wcast_dtype dtype = wcpy_dtype_from_dlpack(tensor->dtype);
    if (dtype == WCAST_COMPLEX64 || dtype == WCAST_COMPLEX128)
        return ask(source->object, wcpy_python.is_conj) == 0;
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
    PyObject *result = PyObject_CallFunctionObjArgs(
        wcpy_python.export, PyTuple_GetItem(self->names, (Py_ssize_t)index),
        self->entries[index].object, self->writable ? Py_True : Py_False, NULL);
    bool ok = result && PyList_Append(self->capsules, result) == 0;
    Py_XDECREF(result);
    PyObject *capsule = NULL, *stream = NULL;
    wcast_dtype dtype = WCAST_DTYPE_NONE;
    if (!ok || !PyArg_ParseTuple(result, "OO|O&", &capsule, &stream, wcpy_to_dtype, &dtype))
        return false;
    const dl_tensor *tensor = open_capsule(self, capsule, item);
    if (!tensor || !translate(self, tensor, dense_count(tensor) >= 0 || !tensor->strides, item))
        return false;
    if (dtype != WCAST_DTYPE_NONE) /* the capsule has only the bits */
        item->dtype = dtype;
    if (item->device == WCAST_HOST)
        return true;
    self->public.must_wait |= stream == Py_None;
    void *pointer = stream == Py_None ? NULL : PyLong_AsVoidPtr(stream);
    return !PyErr_Occurred() && use_stream(self, item, pointer);
}

/* A spec's entry is (shape, dtype name), and has no data. */
static bool describe_spec(tensors_object *self, PyObject *pair, wcast_tensor *item) {
    PyObject *shape = NULL;
    if (!PyArg_ParseTuple(pair, "O!O&", &PyTuple_Type, &shape, wcpy_to_dtype, &item->dtype))
        return false;
    /* The library refuses a rank that is too high before it reads the shape. */
    Py_ssize_t rank = PyTuple_Size(shape);
    item->rank = rank > WCAST_MAX_RANK ? WCAST_MAX_RANK + 1 : (int32_t)rank;
    item->shape = self->next_dimension;
    for (Py_ssize_t i = 0; i < rank && i < WCAST_MAX_RANK; i++)
        if (!wcpy_to_int64(PyTuple_GetItem(shape, i), self->next_dimension++))
            return false;
    return true;
}

/* Goes the slow way after the fast one has failed or raised, except on Ctrl-C and its like. */
static bool fall_back(tensors_object *self, size_t index) {
    return wcpy_forgive() && describe_by_capsule(self, index);
}

/* The producer and GPU whose stream was last looked up in this borrow. */
typedef struct lookup {
    const dl_exchange *exchange;
    wcast_device device;
} lookup;

static bool describe(tensors_object *self, size_t index, lookup *asked) {
    entry *source = &self->entries[index];
    wcast_tensor *item = &self->public.items[index];
    dl_tensor tensor;
    if (self->is_spec)
        return describe_spec(self, source->object, item);
    if (!source->exchange || source->exchange->describe(source->object, &tensor) != 0)
        return fall_back(self, index);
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
        (item->device == asked->device && source->exchange == asked->exchange))
        return true;
    void *stream = NULL;
    *asked = (lookup){source->exchange, item->device};
    return source->exchange->current_stream(DL_CUDA, tensor.device_id, &stream) == 0 &&
           use_stream(self, item, stream);
}

bool wcpy_describe_all(tensors_object *self) {
    wcpy_tensors *public = &self->public;
    public->device = WCAST_HOST;
    public->stream = NULL;
    public->streams = (wcast_streams){self->streams, 0};
    self->gpus = 0;
    public->must_wait = false;
    self->next_dimension = self->dimensions;
    lookup asked = {0};
    for (size_t i = 0; i < public->count; i++)
        if (!describe(self, i, &asked))
            return false;
    /* PyTorch forgets that a view is read-only, and the write would be a crash. */
    for (size_t i = 0; self->writable && i < public->count; i++)
        if (wcpy_is_read_only(public->items[i].data))
            return refuse(&public->items[i], "is a view of a channel's slot, which is read-only");
    return true;
}
