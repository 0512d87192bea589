/* The handle behind weightcast.RunningState and weightcast.ParamServer. */
#include "core/extension.h"

WCPY_CLOSER(close_reducer, wcast_reducer_close)
WCPY_CLOSER(abandon_reducer, wcast_reducer_abandon)
WCPY_FLUSHER(flush_reducer, wcast_reducer_flush)

/* (the reducer, whether it kept a predecessor's state) */
static PyObject *reducer_create(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcpy_tensors *tensors = NULL;
    wcast_reducer_options options = WCAST_REDUCER_OPTIONS_INIT;
    size_t workers = 0;
    int is_sum = 0, finite_only = 0, resume = 0;
    bool resumed = false;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&piO&O&pp", wcpy_to_text, &name, wcpy_to_tensors, &tensors,
                          &is_sum, &options.memory, wcpy_to_int64, &options.rank, wcpy_to_count,
                          &workers, &finite_only, &resume) ||
        !wcpy_enter(&call, NULL, tensors))
        return NULL;
    options.reduction = is_sum ? WCAST_SUM : WCAST_MEAN;
    options.load_initial = !is_sum;
    options.finite_only = finite_only;
    options.workers = workers < UINT32_MAX ? (uint32_t)workers : UINT32_MAX;
    options.stream = tensors->stream;
    options.resumed = &resumed;
    options.afresh = !resume;
    wcast_reducer *reducer = NULL;
    wcast_status status = WCPY_BLOCKING(
        &call, wcast_reducer_create(name, tensors->items, tensors->count, &options, &reducer));
    PyObject *handle = wcpy_leave_opened(&call, status, &wcpy_reducer_class, name, reducer);
    return handle ? Py_BuildValue("NO", handle, resumed ? Py_True : Py_False) : NULL;
}

static PyObject *reducer_attach(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    int64_t rank = 0, timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", wcpy_to_text, &name, wcpy_to_int64, &rank,
                          wcpy_to_timeout, &timeout_ns))
        return NULL;
    wcpy_enter_joining(&call, name);
    wcast_reducer *reducer = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_reducer_attach(name, rank, timeout_ns, &reducer));
    return wcpy_leave_opened(&call, status, &wcpy_reducer_class, name, reducer);
}

static PyObject *reducer_contribute(PyObject *self, PyObject *arguments) {
    wcpy_tensors *from = NULL;
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    int replace = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&dpO&", wcpy_to_tensors, &from, &options.weight, &replace,
                          wcpy_to_timeout, &options.timeout_ns) ||
        !wcpy_enter(&call, self, from))
        return NULL;
    options.replace = replace;
    options.stream = from->stream;
    options.streams = from->streams;
    wcast_status status = WCPY_BLOCKING(
        &call, wcpy_flush_if_needed(&call, wcast_reducer_contribute(call.object, from->items,
                                                                    from->count, &options)));
    return wcpy_none_if(wcpy_leave(&call, status));
}

/* One byte for each of the reducer's tensors. */
static PyObject *from_flags(wcast_reducer *reducer, const bool *flags) {
    const wcast_tensor *tensors = NULL;
    size_t count = 0;
    if (!wcpy_ok(wcast_reducer_tensors(reducer, &tensors, &count)))
        return NULL;
    return PyBytes_FromStringAndSize((const char *)flags, (Py_ssize_t)count);
}

/* (version, norm, which tensors were contributed) */
static PyObject *reducer_fold(PyObject *self, PyObject *arguments) {
    wcpy_tensors *into = NULL;
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    int if_pending = 0, peek = 0, strict = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&pppdO&", wcpy_to_tensors, &into, &if_pending, &peek,
                          &strict, &options.max_norm, wcpy_to_timeout, &options.timeout_ns) ||
        !wcpy_enter(&call, self, into))
        return NULL;
    options.into = into->items;
    options.into_count = into->count;
    options.stream = into->stream;
    options.streams = into->streams;
    options.if_pending = if_pending;
    options.peek = peek;
    options.strict = strict;
    const wcast_fold *fold = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_reducer_fold(call.object, &options, &fold));
    return wcpy_leave_with(&call, status,
                           fold
                               ? Py_BuildValue("KdN", (unsigned long long)fold->version, fold->norm,
                                               from_flags(call.object, fold->contributed))
                               : NULL);
}

static PyObject *reducer_load(PyObject *self, PyObject *arguments) {
    wcpy_tensors *from = NULL;
    int64_t timeout_ns = 0;
    wcpy_call call;
    return wcpy_none_if(
        PyArg_ParseTuple(arguments, "O&O&", wcpy_to_tensors, &from, wcpy_to_timeout, &timeout_ns) &&
        WCPY_CALL(
            &call, self, from,
            wcast_reducer_load(call.object, from->items, from->count, timeout_ns, from->stream)));
}

static PyObject *reducer_read(PyObject *self, PyObject *arguments) {
    wcpy_tensors *into = NULL;
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&", wcpy_to_tensors, &into, wcpy_to_timeout,
                          &options.timeout_ns) ||
        !wcpy_enter(&call, self, into))
        return NULL;
    options.stream = into->stream;
    options.streams = into->streams;
    wcast_status status = WCPY_BLOCKING(
        &call, wcpy_flush_if_needed(&call, wcast_reducer_read(call.object, into->items, into->count,
                                                              &options, NULL)));
    return wcpy_none_if(wcpy_leave(&call, status));
}

static PyObject *reducer_pending(PyObject *self, PyObject *timeout) {
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!wcpy_to_timeout(timeout, &timeout_ns) || !wcpy_enter(&call, self, NULL))
        return NULL;
    const bool *pending = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_reducer_pending(call.object, timeout_ns, &pending));
    return wcpy_leave_with(&call, status,
                           status == WCAST_OK ? from_flags(call.object, pending) : NULL);
}

/* (whether it sums, its tensors) */
static PyObject *reducer_describe(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    const wcast_tensor *tensors = NULL;
    size_t count = 0;
    wcast_reduction reduction = WCAST_MEAN;
    wcast_status status = wcast_reducer_reduction(call.object, &reduction);
    if (status == WCAST_OK)
        status = wcast_reducer_tensors(call.object, &tensors, &count);
    PyObject *is_sum = reduction == WCAST_SUM ? Py_True : Py_False;
    return wcpy_leave_with(&call, status,
                           Py_BuildValue("ON", is_sum, wcpy_from_layout(tensors, count)));
}

static PyMethodDef methods[] = {
    {"create", reducer_create, METH_VARARGS | METH_STATIC, NULL},
    {"attach", reducer_attach, METH_VARARGS | METH_STATIC, NULL},
    {"contribute", reducer_contribute, METH_VARARGS, NULL},
    {"fold", reducer_fold, METH_VARARGS, NULL},
    {"load", reducer_load, METH_VARARGS, NULL},
    {"read", reducer_read, METH_VARARGS, NULL},
    {"pending", reducer_pending, METH_O, NULL},
    {"describe", reducer_describe, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_reducer_class = {"weightcast._native.Reducer", .methods = methods,
                                 .close = close_reducer,       .abandon = abandon_reducer,
                                 .flush = flush_reducer,       .noun = "reducer"};
