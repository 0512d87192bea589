/* Tensors: a fixed list of named Python tensors, which each call borrows and returns. */
#include "tensors.h"

static PyTypeObject *tensors_type;
static PyObject *classify, *version_bumper; /* from weightcast._frameworks */
static PyObject *bump_versions;             /* what the second of them gave */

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

/* A Tensors is an iterator over its PyTorch tensors, for bump_versions alone. Unlike a list's, it
 * fetches ahead what that function will touch. */
static PyObject *tensors_next(PyObject *object) {
    tensors_object *self = (tensors_object *)object;
    while (self->next_entry < self->public.count) {
        const entry *next = &self->entries[self->next_entry++];
        if (self->public.count - self->next_entry >= WCPY_HINTS_AHEAD)
            wcpy_hints_fetch_for_bumping(&next[WCPY_HINTS_AHEAD].hints,
                                         next[WCPY_HINTS_AHEAD].object);
        if (next->is_torch)
            return Py_NewRef(next->object);
    }
    return NULL;
}

static bool tell_autograd(tensors_object *self) {
    self->next_entry = 0;
    PyObject *result = PyObject_CallFunctionObjArgs(bump_versions, self, NULL);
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
    bool ok = !written || !self->has_counters || tell_autograd(self);
    self->borrowed_in = 0;
    return ok;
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
        self->has_counters |= self->writable && source->is_torch;
    }
    return !self->has_counters || bump_versions ||
           (bump_versions = PyObject_CallNoArgs(version_bumper));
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
    Py_VISIT(self->public.watch.objects);
    Py_VISIT(self->values);
    return 0;
}

static void tensors_dealloc(PyObject *object) {
    tensors_object *self = (tensors_object *)object;
    PyObject_GC_UnTrack(object);
    Py_XDECREF(self->public.watch.objects);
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

static PyObject *tensors_watch(PyObject *self, PyObject *arguments) {
    PyObject *owners = NULL;
    PyObject *keys = NULL;
    if (!PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &owners, &PyTuple_Type, &keys))
        return NULL;
    wcpy_watch watch = wcpy_watch_new(owners, keys);
    wcpy_watch old = ((wcpy_tensors *)self)->watch;
    ((wcpy_tensors *)self)->watch = watch;
    Py_XDECREF(old.objects);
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
    {Py_tp_new, tensors_new},         {Py_tp_traverse, tensors_traverse},
    {Py_tp_dealloc, tensors_dealloc}, {Py_tp_methods, methods},
    {Py_tp_getset, properties},       {Py_tp_iter, PyObject_SelfIter},
    {Py_tp_iternext, tensors_next},   {0},
};
static PyType_Spec spec = {"weightcast._native.Tensors", sizeof(tensors_object), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};

bool wcpy_add_tensors(PyObject *module) {
    PyObject *frameworks = PyImport_ImportModule("weightcast._frameworks");
    bool ok = frameworks && (classify = PyObject_GetAttrString(frameworks, "classify")) &&
              (version_bumper = PyObject_GetAttrString(frameworks, "version_bumper")) &&
              wcpy_describe_init(frameworks);
    Py_XDECREF(frameworks);
    return ok && wcpy_add_type(module, &spec, NULL, &tensors_type);
}
