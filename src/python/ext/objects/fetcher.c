/* The handle behind weightcast.Fetcher. */
#include "core/extension.h"

static wcast_status close_fetcher(void *fetcher) {
    wcast_fetcher_close(fetcher);
    return WCAST_OK;
}

static PyObject *fetcher_open(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL, *remote = NULL;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&", wcpy_to_text, &name, wcpy_to_path, &remote))
        return NULL;
    wcpy_enter(&call, NULL, NULL);
    wcast_fetcher *fetcher = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_fetcher_open(name, remote, NULL, &fetcher));
    return wcpy_leave_opened(&call, status, &wcpy_fetcher_class, name, fetcher);
}

static PyObject *fetcher_wait(PyObject *self, PyObject *timeout) {
    wcast_progress progress = {0};
    wcpy_wait wait = {0};
    if (wcpy_to_timeout(timeout, &wait.left_ns))
        while (wcpy_wait_again(&wait, self))
            wait.status = wcast_fetcher_wait(wait.call.object, wait.left_ns, &progress);
    if (!wait.ok)
        return NULL;
    return Py_BuildValue("KK", progress.version.number, progress.version.channel_id);
}

static PyMethodDef methods[] = {
    {"open", fetcher_open, METH_VARARGS | METH_STATIC, NULL},
    {"wait", fetcher_wait, METH_O, NULL},
    {0},
};
wcpy_class wcpy_fetcher_class = {"weightcast._native.Fetcher", .methods = methods,
                                 .close = close_fetcher, .noun = "fetcher"};
