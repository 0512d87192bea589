/* View: memory of the library's as a DLPack object. Each capsule holds its view, and the view its
 * owner, so a tensor made from one outlives every close. */
#include "core/extension.h"
#include "tensors/dlpack.h"

#include <stdlib.h>

typedef struct view_object {
    PyObject ob_base;
    PyObject *owner;
    wcast_tensor tensor;
    int64_t shape[WCAST_MAX_RANK], strides[WCAST_MAX_RANK];
    bool read_only;
} view_object;

PyObject *wcpy_view_new(const wcast_tensor *tensor, bool read_only, PyObject *owner) {
    view_object *self = (view_object *)PyType_GenericAlloc(wcpy_view_class.type, 0);
    if (!self)
        return NULL;
    self->owner = Py_NewRef(owner);
    self->read_only = read_only;
    self->tensor = *tensor;
    self->tensor.name = NULL;
    self->tensor.shape = self->shape;
    self->tensor.strides = tensor->strides ? self->strides : NULL;
    uint64_t dense = 1;
    for (int32_t i = tensor->rank; i-- > 0;) {
        self->shape[i] = tensor->shape[i];
        self->strides[i] = tensor->strides ? tensor->strides[i] : (int64_t)dense;
        dense *= tensor->shape[i] > 0 ? (uint64_t)tensor->shape[i] : 1;
    }
    return (PyObject *)self;
}

PyObject *wcpy_views_new(const wcast_tensor *tensors, size_t count, bool read_only,
                         PyObject *owner) {
    PyObject *views = PyDict_New();
    for (size_t i = 0; views && i < count; i++) {
        PyObject *name = wcpy_from_text(tensors[i].name);
        PyObject *view = name ? wcpy_view_new(&tensors[i], read_only, owner) : NULL;
        if (!view || PyDict_SetItem(views, name, view) < 0)
            Py_CLEAR(views);
        Py_XDECREF(name);
        Py_XDECREF(view);
    }
    return views;
}

/* Consumers call deleters on any thread, with or without the GIL, and even after Python ends. */
static void drop(void *managed, PyObject *view) {
    free(managed);
    if (!Py_IsInitialized())
        return;
    PyGILState_STATE state = PyGILState_Ensure();
    Py_DECREF(view);
    PyGILState_Release(state);
}

static void delete_managed(dl_managed *managed) {
    drop(managed, managed->context);
}

static void delete_versioned(dl_versioned *managed) {
    drop(managed, managed->context);
}

/* A consumer renames the capsule that it takes, so only an unused one is freed here. */
static void capsule_dealloc(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, DL_CAPSULE))
        delete_managed(PyCapsule_GetPointer(capsule, DL_CAPSULE));
    else if (PyCapsule_IsValid(capsule, DL_VERSIONED_CAPSULE))
        delete_versioned(PyCapsule_GetPointer(capsule, DL_VERSIONED_CAPSULE));
}

static dl_tensor describe(view_object *self) {
    bool on_host = self->tensor.device == WCAST_HOST;
    return (dl_tensor){.data = self->tensor.data,
                       .device_type = on_host ? DL_CPU : DL_CUDA,
                       .device_id = on_host ? 0 : WCAST_CUDA_ORDINAL(self->tensor.device),
                       .rank = self->tensor.rank,
                       .dtype = wcpy_dtype_to_dlpack(self->tensor.dtype),
                       .shape = self->shape,
                       .strides = self->strides};
}

static PyObject *new_capsule(view_object *self, bool versioned, uint64_t flags) {
    union {
        dl_managed managed;
        dl_versioned versioned;
    } *exported = malloc(sizeof *exported);
    if (!exported)
        return PyErr_NoMemory();
    if (versioned)
        exported->versioned =
            (dl_versioned){{DL_MAJOR, DL_MINOR}, self, delete_versioned, flags, describe(self)};
    else
        exported->managed = (dl_managed){describe(self), self, delete_managed};
    PyObject *capsule =
        PyCapsule_New(exported, versioned ? DL_VERSIONED_CAPSULE : DL_CAPSULE, capsule_dealloc);
    if (capsule)
        Py_INCREF((PyObject *)self);
    else
        free(exported);
    return capsule;
}

static PyObject *cannot_export(const char *reason) {
    PyErr_SetString(PyExc_BufferError, reason);
    return NULL;
}

static PyObject *new_capsule_of_copy(const view_object *self, bool versioned) {
    wcast_tensor tensor = self->tensor;
    if (tensor.device != WCAST_HOST || tensor.strides)
        return cannot_export("this view cannot copy itself: copy the tensor made from it");
    PyObject *bytes =
        PyByteArray_FromStringAndSize(tensor.data, (Py_ssize_t)wcast_tensor_size(&tensor));
    if (!bytes)
        return NULL;
    tensor.data = PyByteArray_AsString(bytes);
    PyObject *copy = wcpy_view_new(&tensor, false, bytes);
    PyObject *capsule = copy ? new_capsule((view_object *)copy, versioned, DL_COPIED) : NULL;
    Py_XDECREF(copy);
    Py_DECREF(bytes);
    return capsule;
}

/* In DLPack None and 1 are the legacy stream, 2 is the calling thread's own, which no other thread
 * can name, and -1 is any. */
static bool note_stream(const view_object *self, PyObject *stream) {
    int64_t number = 1;
    if (stream != Py_None && !wcpy_to_int64(stream, &number))
        return false;
    void *handle = number > 2 ? (void *)(uintptr_t)number : NULL;
    if (self->tensor.device != WCAST_HOST)
        wcpy_pin_note_reader(self->owner, number < 0 || number == 2 ? WCAST_ALL_STREAMS : handle);
    return true;
}

static bool read_pair(PyObject *pair, int *first, int *second) {
    if (pair == Py_None)
        return true;
    PyObject *tuple = PySequence_Tuple(pair);
    bool ok = tuple && PyArg_ParseTuple(tuple, "ii", first, second);
    Py_XDECREF(tuple);
    return ok;
}

static PyObject *view_dlpack(PyObject *object, PyObject *arguments, PyObject *named) {
    static char *keywords[] = {"stream", "max_version", "dl_device", "copy", NULL};
    view_object *self = (view_object *)object;
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None;
    int copy = 0, major = 0, minor = 0;
    dl_tensor here = describe(self);
    dl_tensor wanted = here;
    if (!PyArg_ParseTupleAndKeywords(arguments, named, "|$OOOp", keywords, &stream, &version,
                                     &device, &copy) ||
        !read_pair(version, &major, &minor) ||
        !read_pair(device, &wanted.device_type, &wanted.device_id))
        return NULL;
    if (wanted.device_type != here.device_type || wanted.device_id != here.device_id)
        return cannot_export("a view cannot move to another device: move the tensor made from it");
    if (copy)
        return new_capsule_of_copy(self, major >= DL_MAJOR);
    if (!note_stream(self, stream))
        return NULL;
    return new_capsule(self, major >= DL_MAJOR, self->read_only ? DL_READ_ONLY : 0);
}

static PyObject *view_dlpack_device(PyObject *self, PyObject *Py_UNUSED(none)) {
    dl_tensor tensor = describe((view_object *)self);
    return Py_BuildValue("ii", tensor.device_type, tensor.device_id);
}

/* Without this, NumPy would make an array of one object. */
static PyObject *view_array(PyObject *self, PyObject *arguments, PyObject *named) {
    static char *keywords[] = {"dtype", "copy", NULL};
    PyObject *dtype = Py_None;
    PyObject *copy = Py_None;
    if (!PyArg_ParseTupleAndKeywords(arguments, named, "|OO", keywords, &dtype, &copy))
        return NULL;
    PyObject *read_only = ((view_object *)self)->read_only ? Py_True : Py_False;
    return PyObject_CallFunctionObjArgs(wcpy_python.view_as_array, self, read_only, dtype, copy,
                                        NULL);
}

static PyObject *view_shape(PyObject *self, void *Py_UNUSED(closure)) {
    return wcpy_from_shape(&((view_object *)self)->tensor);
}

static PyObject *view_dtype(PyObject *self, void *Py_UNUSED(closure)) {
    return PyUnicode_FromString(wcast_dtype_name(((view_object *)self)->tensor.dtype));
}

static PyObject *view_device(PyObject *self, void *Py_UNUSED(closure)) {
    return wcpy_from_device(((view_object *)self)->tensor.device);
}

static PyObject *view_repr(PyObject *self) {
    PyObject *shape = view_shape(self, NULL);
    PyObject *device = shape ? view_device(self, NULL) : NULL;
    const char *dtype = wcast_dtype_name(((view_object *)self)->tensor.dtype);
    PyObject *text =
        device ? PyUnicode_FromFormat("<weightcast.View %s %R on %U>", dtype, shape, device) : NULL;
    Py_XDECREF(shape);
    Py_XDECREF(device);
    return text;
}

static void view_dealloc(PyObject *self) {
    Py_DECREF(((view_object *)self)->owner);
    wcpy_free(self);
}

static PyMethodDef methods[] = {
    {"__dlpack__", (PyCFunction)(void (*)(void))view_dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
    {"__dlpack_device__", view_dlpack_device, METH_NOARGS, NULL},
    {"__array__", (PyCFunction)(void (*)(void))view_array, METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};
static PyGetSetDef properties[] = {
    {.name = "shape", .get = view_shape},
    {.name = "dtype", .get = view_dtype},
    {.name = "device", .get = view_device},
    {0},
};
wcpy_class wcpy_view_class = {
    "weightcast.View",
    .size_bytes = sizeof(view_object),
    .methods = methods,
    .doc = "A tensor in shared memory, for torch.from_dlpack and its like.",
    .properties = properties,
    .dealloc = view_dealloc,
    .repr = view_repr};
