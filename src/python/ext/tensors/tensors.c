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

bool wcpy_announce_writes(PyObject *tensors) {
    if (!tensors || PyTuple_Size(tensors) == 0)
        return true;
    PyObject *result = PyObject_CallFunctionObjArgs(wcpy_python.announce_writes, tensors, NULL);
    Py_XDECREF(result);
    return result != NULL;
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
    bool ok = !written || wcpy_announce_writes(self->announced);
    self->borrowed_in = 0;
    return ok;
}

int wcpy_to_tensors(PyObject *object, void *tensors) {
    if (!PyArg_Parse(object, "O!", wcpy_tensors_class.type, tensors))
        return 0;
    if (((wcpy_tensors *)object)->shards)
        wcpy_raise("InvalidError", "only a Subscriber can fill the shards of DTensors");
    return !((wcpy_tensors *)object)->shards;
}

/* Construction. */

bool wcpy_classify(PyObject *object, const entry *last, entry *made) {
    if (last && Py_TYPE(last->object) == Py_TYPE(object)) {
        *made = (entry){.object = object, .exchange = last->exchange, .is_torch = last->is_torch};
        return true;
    }
    PyObject *pair = PyObject_CallFunctionObjArgs(wcpy_python.classify, Py_TYPE(object), NULL);
    PyObject *capsule = NULL;
    int is_torch = 0;
    bool ok = pair && PyArg_ParseTuple(pair, "Op", &capsule, &is_torch);
    const dl_exchange *exchange = NULL;
    if (ok && PyCapsule_IsValid(capsule, DL_EXCHANGE_CAPSULE))
        exchange = PyCapsule_GetPointer(capsule, DL_EXCHANGE_CAPSULE);
    while (exchange && exchange->version.major != DL_MAJOR)
        exchange = exchange->older;
    *made = (entry){.object = object,
                    .exchange = exchange && exchange->describe ? exchange : NULL,
                    .is_torch = is_torch};
    Py_XDECREF(pair);
    return ok;
}

static bool fill_entries(tensors_object *self, const char *flags) {
    for (size_t i = 0; i < self->public.count; i++) {
        entry *source = &self->entries[i];
        wcast_tensor *item = &self->public.items[i];
        *item = (wcast_tensor){.flags = flags ? (unsigned char)flags[i] : 0};
        if (!wcpy_to_text(PyTuple_GetItem(self->names, (Py_ssize_t)i), &item->name))
            return false;
        PyObject *object = PyTuple_GetItem(self->values, (Py_ssize_t)i);
        if (!wcpy_classify(object, i > 0 ? source - 1 : NULL, source))
            return false;
    }
    return true;
}

static bool list_announced(tensors_object *self) {
    PyObject *list = PySequence_List(self->wrappers);
    bool ok = list != NULL;
    for (size_t i = 0; ok && i < self->public.count; i++)
        ok = !self->entries[i].is_torch || PyList_Append(list, self->entries[i].object) == 0;
    self->announced = ok ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return self->announced != NULL;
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
    PyObject *wrappers = NULL;
    PyObject *shards = NULL;
    const char *flags = NULL;
    Py_ssize_t flag_count = 0;
    int writable = 0;
    if (!PyArg_ParseTuple(arguments, "O!O!z#p|O!S", &PyTuple_Type, &names, &PyTuple_Type, &values,
                          &flags, &flag_count, &writable, &PyTuple_Type, &wrappers, &shards))
        return NULL;
    Py_ssize_t count = PyTuple_Size(names);
    size_t shard_count = shards ? (size_t)PyBytes_Size(shards) / sizeof(wcast_shard) : 0;
    if (PyTuple_Size(values) != count || (flags && flag_count != count) ||
        (shard_count && shard_count != (size_t)count))
        return wcpy_raise("InvalidError", "the weights changed while they were being listed");
    tensors_object *self = (tensors_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->public.count = (size_t)count;
    self->names = Py_NewRef(names);
    self->values = Py_NewRef(values);
    self->writable = writable;
    self->shard_bytes = Py_XNewRef(shards);
    self->public.shards = shard_count ? (const void *)PyBytes_AsString(shards) : NULL;
    self->wrappers = wrappers ? Py_NewRef(wrappers) : PyTuple_New(0);
    if (!self->wrappers || !allocate(self) || !fill_entries(self, flags) ||
        (writable && !list_announced(self)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int tensors_traverse(PyObject *object, visitproc visit, void *arg) {
    tensors_object *self = (tensors_object *)object;
    Py_VISIT(Py_TYPE(object));
    Py_VISIT(self->wrappers);
    Py_VISIT(self->announced);
    Py_VISIT(self->values);
    return 0;
}

static void tensors_dealloc(PyObject *object) {
    tensors_object *self = (tensors_object *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->wrappers);
    Py_XDECREF(self->announced);
    Py_XDECREF(self->shard_bytes);
    Py_XDECREF(self->names);
    Py_XDECREF(self->values);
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
    {"shards", T_OBJECT, offsetof(tensors_object, shard_bytes), READONLY, NULL},
    {0},
};
wcpy_class wcpy_tensors_class = {"weightcast._native.Tensors", .size_bytes = sizeof(tensors_object),
                                 .methods = methods,           .members = members,
                                 .new = tensors_new,           .dealloc = tensors_dealloc,
                                 .traverse = tensors_traverse};
