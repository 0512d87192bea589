/* The extension module weightcast._native: its table of contents and process-wide settings. */
#include "core/extension.h"

static bool (*const parts[])(PyObject *module) = {
    wcpy_add_handle, /* first: the base of other types */
    wcpy_add_tensors, wcpy_add_guard,     wcpy_add_view,       wcpy_add_inspect,
    wcpy_add_pin,     wcpy_add_publisher, wcpy_add_subscriber, wcpy_add_reducer,
    wcpy_add_relay,   wcpy_add_pool,      wcpy_add_batcher,    wcpy_add_window,
};

bool wcpy_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpecWithBases(spec, (PyObject *)base);
    return *type && PyModule_AddType(module, *type) == 0;
}

void wcpy_free(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *set_threads(PyObject *Py_UNUSED(module), PyObject *argument) {
    size_t count = 0;
    if (!wcpy_to_count(argument, &count))
        return NULL;
    wcast_set_threads(count < UINT_MAX ? (unsigned)count : UINT_MAX);
    Py_RETURN_NONE;
}

static PyObject *threads(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLong(wcast_threads());
}

static PyObject *host_isa(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyUnicode_FromString(wcast_host_isa());
}

static PyMethodDef functions[] = {
    {"set_threads", set_threads, METH_O,
     "Sets how many threads may share one large host copy. 0 restores the default."},
    {"threads", threads, METH_NOARGS, "How many threads may share one large host copy."},
    {"host_isa", host_isa, METH_NOARGS, "The instruction set of the host kernels in use."},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "weightcast._native",
                                 .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    bool ok = module && PyModule_AddStringConstant(module, "release", wcast_release()) == 0;
    for (size_t i = 0; ok && i < sizeof parts / sizeof *parts; i++)
        ok = parts[i](module);
    if (!ok)
        Py_CLEAR(module);
    return module;
}
