/* The call behind weightcast.save. */
#include "core/extension.h"

/* (number, run) */
static PyObject *save(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name = NULL, *path = NULL;
    wcast_save_options options = WCAST_SAVE_OPTIONS_INIT;
    wcast_saved saved = {0};
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&KO&O&", wcpy_to_text, &name, wcpy_to_path, &path,
                          wcpy_to_path, &options.remote, wcpy_to_number, &options.version,
                          &options.run, wcpy_to_text, &options.prefix, wcpy_to_timeout,
                          &options.timeout_ns) ||
        !WCPY_CALL(&call, NULL, NULL, wcast_save(name, path, &options, &saved)))
        return NULL;
    return Py_BuildValue("KK", saved.version.number, saved.version.channel_id);
}

PyMethodDef wcpy_checkpoint_functions[] = {{"save", save, METH_VARARGS, NULL}, {0}};
