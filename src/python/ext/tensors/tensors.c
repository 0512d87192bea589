/* Tensors: a fixed list of named Python tensors, which each call borrows and returns. */
#include "tensors/tensors.h"

bool wcpy_tensors_borrow(wcpy_tensors *tensors) {
    tensors_object *self = (tensors_object *)tensors;
    if (self->borrowed_in == wcpy_generation()) {
        wcpy_raise("InvalidError", "these weights are in use by another call");
        return false;
    }
    self->borrowed_in = wcpy_generation();
    if (wcpy_describe_all(self))
        return true;
    wcpy_tensors_return(tensors, false);
    return false;
}

static bool drop(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

bool wcpy_announce_writes(PyObject *tensors) {
    static PyObject *pair, *increment_versions, *clear_casts;
    if (!tensors || PyTuple_Size(tensors) == 0)
        return true;
    if (!clear_casts && !((pair = PyObject_CallNoArgs(wcpy_python.announcers)) &&
                          PyArg_ParseTuple(pair, "OO", &increment_versions, &clear_casts)))
        return false;
    return drop(PyObject_CallFunctionObjArgs(increment_versions, tensors, NULL)) &&
           drop(PyObject_CallNoArgs(clear_casts));
}

bool wcpy_tensors_return(wcpy_tensors *tensors, bool written) {
    tensors_object *self = (tensors_object *)tensors;
    /* A producer's deleter may run Python code, which must not see a pending exception. */
    PyObject *error[3];
    PyErr_Fetch(&error[0], &error[1], &error[2]);
    Py_CLEAR(self->capsules);
    PyErr_Restore(error[0], error[1], error[2]);
    bool ok = !written || wcpy_announce_writes(self->announced);
    self->borrowed_in = 0;
    return ok;
}

int wcpy_to_tensors(PyObject *object, void *tensors) {
    if (!wcpy_to_instance(object, &wcpy_tensors_class, tensors))
        return 0;
    if (((wcpy_tensors *)object)->shards)
        wcpy_raise("InvalidError", "only a Subscriber can fill the shards of DTensors");
    return !((wcpy_tensors *)object)->shards;
}

/* Construction. */

/* Nearly all tensors have the type of the one before, so its answer is kept. */
bool wcpy_classify(PyObject *object, entry *made) {
    static PyObject *last_type;
    static entry last;
    PyObject *type = (PyObject *)Py_TYPE(object);
    *made = (entry){.object = object, .exchange = last.exchange, .is_torch = last.is_torch};
    if (type == last_type)
        return true;
    PyObject *pair = PyObject_CallFunctionObjArgs(wcpy_python.classify, type, NULL);
    PyObject *capsule = NULL;
    int is_torch = 0;
    if (!pair || !PyArg_ParseTuple(pair, "Op", &capsule, &is_torch)) {
        Py_XDECREF(pair);
        return false;
    }
    const dl_exchange *exchange = NULL;
    if (PyCapsule_IsValid(capsule, DL_EXCHANGE_CAPSULE))
        exchange = PyCapsule_GetPointer(capsule, DL_EXCHANGE_CAPSULE);
    while (exchange && exchange->version.major != DL_MAJOR)
        exchange = exchange->older;
    made->exchange = exchange && exchange->describe ? exchange : NULL;
    made->is_torch = is_torch;
    PyObject *old = last_type;
    last_type = Py_NewRef(type);
    last = *made;
    Py_XDECREF(old);
    Py_DECREF(pair);
    return true;
}

static bool fill_entries(tensors_object *self, const char *flags) {
    for (size_t i = 0; i < self->public.count; i++) {
        entry *source = &self->entries[i];
        wcast_tensor *item = &self->public.items[i];
        *item = (wcast_tensor){.flags = flags ? (unsigned char)flags[i] : 0};
        if (!wcpy_to_text(PyTuple_GetItem(self->names, (Py_ssize_t)i), &item->name))
            return false;
        PyObject *object = PyTuple_GetItem(self->values, (Py_ssize_t)i);
        if (!wcpy_classify(object, source))
            return false;
    }
    return true;
}

/* `wrappers` are the tensors of subclasses that some of the values belong to. */
static bool list_announced(tensors_object *self) {
    PyObject *list = self->wrappers ? PySequence_List(self->wrappers) : PyList_New(0);
    for (size_t i = 0; list && i < self->public.count; i++)
        if (self->entries[i].is_torch)
            wcpy_append(&list, Py_NewRef(self->entries[i].object));
    self->announced = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return self->announced != NULL;
}

static bool initialise(tensors_object *self) {
    const char *flags = NULL;
    Py_ssize_t flag_count = 0;
    int writable = 0, is_spec = 0;
    if (!PyArg_ParseTuple(self->arguments, "O!O!z#p|O!Sp", &PyTuple_Type, &self->names,
                          &PyTuple_Type, &self->values, &flags, &flag_count, &writable,
                          &PyTuple_Type, &self->wrappers, &self->shard_bytes, &is_spec))
        return false;
    size_t count = self->public.count = (size_t)PyTuple_Size(self->names);
    size_t shard_count =
        self->shard_bytes ? (size_t)PyBytes_Size(self->shard_bytes) / sizeof(wcast_shard) : 0;
    if ((size_t)PyTuple_Size(self->values) != count || (flags && (size_t)flag_count != count) ||
        (shard_count && shard_count != count))
        return wcpy_raise("InvalidError", "the weights changed while they were being listed");
    self->writable = writable;
    self->is_spec = is_spec;
    self->public.shards = shard_count ? (const void *)PyBytes_AsString(self->shard_bytes) : NULL;
    self->public.items = PyMem_Malloc(count * sizeof(wcast_tensor));
    self->entries = PyMem_Malloc(count * sizeof(entry));
    self->dimensions = PyMem_Malloc(count * 2 * WCAST_MAX_RANK * sizeof(int64_t));
    return ((self->public.items && self->entries && self->dimensions) || PyErr_NoMemory()) &&
           fill_entries(self, flags) && (!writable || list_announced(self));
}

static PyObject *tensors_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(named)) {
    tensors_object *self = (tensors_object *)PyType_GenericAlloc(type, 0);
    if (self)
        self->arguments = Py_NewRef(arguments);
    if (self && !initialise(self))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int tensors_traverse(PyObject *object, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(((tensors_object *)object)->arguments);
    Py_VISIT(((tensors_object *)object)->announced);
    return 0;
}

static void tensors_dealloc(PyObject *object) {
    tensors_object *self = (tensors_object *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->arguments);
    Py_XDECREF(self->announced);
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

/* Where each tensor begins, or 0 for one that has no elements. */
static PyObject *tensors_addresses(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_tensors *tensors = (wcpy_tensors *)self;
    if (!wcpy_tensors_borrow(tensors))
        return NULL;
    PyObject *list = PyList_New(0);
    for (const wcast_tensor *item = tensors->items; list && item < tensors->items + tensors->count;
         item++)
        wcpy_append(&list, PyLong_FromVoidPtr(wcast_tensor_size(item) ? item->data : NULL));
    wcpy_tensors_return(tensors, false);
    return list;
}

static PyMethodDef methods[] = {
    {"device", tensors_device, METH_NOARGS, NULL},
    {"addresses", tensors_addresses, METH_NOARGS, NULL},
    {0},
};
static PyMemberDef members[] = {
    {"names", T_OBJECT, offsetof(tensors_object, names), READONLY, NULL},
    {"values", T_OBJECT, offsetof(tensors_object, values), READONLY, NULL},
    {"wrappers", T_OBJECT, offsetof(tensors_object, wrappers), READONLY, NULL},
    {"is_spec", T_BOOL, offsetof(tensors_object, is_spec), READONLY, NULL},
    {"shards", T_OBJECT, offsetof(tensors_object, shard_bytes), READONLY, NULL},
    {0},
};
wcpy_class wcpy_tensors_class = {"weightcast._native.Tensors", .size_bytes = sizeof(tensors_object),
                                 .methods = methods,           .members = members,
                                 .new = tensors_new,           .dealloc = tensors_dealloc,
                                 .traverse = tensors_traverse};
