/* The extension module weightcast._native: its table of contents and process-wide settings. */
#include "core/extension.h"

#include <pthread.h>

static wcpy_class *const classes[] = {
    &wcpy_handle_class, /* first, since it is the base of others */
    &wcpy_tensors_class, &wcpy_guard_class,     &wcpy_view_class,       &wcpy_pin_class,
    &wcpy_window_class,  &wcpy_publisher_class, &wcpy_subscriber_class, &wcpy_reducer_class,
    &wcpy_relay_class,   &wcpy_pool_class,      &wcpy_hold_class,       &wcpy_batcher_class,
    &wcpy_batch_class,   &wcpy_mean_std_class,  &wcpy_fetcher_class,    &wcpy_watcher_class,
};

static bool add_class(PyObject *module, wcpy_class *kind) {
    PyType_Slot given[] = {{Py_tp_doc, (void *)kind->doc},   {Py_tp_methods, kind->methods},
                           {Py_tp_getset, kind->properties}, {Py_tp_members, kind->members},
                           {Py_tp_new, kind->new},           {Py_tp_dealloc, kind->dealloc},
                           {Py_tp_traverse, kind->traverse}, {Py_tp_repr, kind->repr}};
    enum { SLOTS = sizeof given / sizeof *given };
    PyType_Slot slots[SLOTS + 1] = {0};
    for (size_t i = 0, count = 0; i < SLOTS; i++)
        if (given[i].pfunc)
            slots[count++] = given[i];
    unsigned flags = (kind->new ? 0 : Py_TPFLAGS_DISALLOW_INSTANTIATION) |
                     (kind->traverse ? Py_TPFLAGS_HAVE_GC : 0) |
                     (kind == &wcpy_handle_class ? Py_TPFLAGS_BASETYPE : 0);
    PyType_Spec spec = {kind->name, (int)kind->size_bytes, 0, Py_TPFLAGS_DEFAULT | flags, slots};
    PyObject *base = kind->close ? (PyObject *)wcpy_handle_class.type : NULL;
    kind->type = (PyTypeObject *)PyType_FromSpecWithBases(&spec, base);
    return kind->type && PyModule_AddType(module, kind->type) == 0 &&
           (!kind->functions || PyModule_AddFunctions(module, kind->functions) == 0);
}

struct wcpy_python wcpy_python;

PyObject *wcpy_import(const char *module, const char *name) {
    PyObject *imported = PyImport_ImportModule(module);
    PyObject *found = imported ? PyObject_GetAttrString(imported, name) : NULL;
    Py_XDECREF(imported);
    return found;
}

static bool import_all(struct wcpy_python *all) {
    const char *dlpack = "weightcast._weights.dlpack", *writes = "weightcast._torch.writes";
    return (all->classify = wcpy_import(dlpack, "classify")) &&
           (all->export = wcpy_import(dlpack, "export")) &&
           (all->view_as_array = wcpy_import(dlpack, "view_as_array")) &&
           (all->announcers = wcpy_import(writes, "announcers")) &&
           (all->watch_storages = wcpy_import(writes, "watch_storages")) &&
           (all->version_counter = wcpy_import(writes, "VERSION_COUNTER")) &&
           (all->data_ptr = PyUnicode_InternFromString("data_ptr")) &&
           (all->is_neg = PyUnicode_InternFromString("is_neg")) &&
           (all->is_conj = PyUnicode_InternFromString("is_conj")) &&
           (all->storage_offset = PyUnicode_InternFromString("storage_offset"));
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

/* The library calls this without the GIL. An exception, such as Ctrl-C's, ends the caller's call.
 */
static void log_warning(const char *message) {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject *warn = PyErr_Occurred() ? NULL : wcpy_import("weightcast._waiting", "warn");
    Py_XDECREF(warn ? PyObject_CallFunction(warn, "s", message) : NULL);
    Py_XDECREF(warn);
    PyGILState_Release(state);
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
    if (pthread_atfork(NULL, NULL, wcpy_count_fork) != 0)
        return PyErr_NoMemory();
    wcast_set_warning_handler(log_warning);
    PyObject *module = PyModule_Create(&definition);
    bool ok = module && PyModule_AddStringConstant(module, "release", wcast_release()) == 0 &&
              PyModule_AddFunctions(module, wcpy_inspect_functions) == 0 &&
              PyModule_AddFunctions(module, wcpy_checkpoint_functions) == 0 &&
              import_all(&wcpy_python);
    for (size_t i = 0; ok && i < sizeof classes / sizeof(wcpy_class *); i++)
        ok = add_class(module, classes[i]);
    if (!ok)
        Py_CLEAR(module);
    return module;
}
