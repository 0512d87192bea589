/* The handle behind weightcast.RunningMeanStd. */
#include "core/extension.h"

WCPY_CLOSER(close_stats, wcast_mean_std_close)
WCPY_CLOSER(abandon_stats, wcast_mean_std_abandon)

/* (the handle, whether it kept a predecessor's statistics) */
static PyObject *stats_create(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcpy_tensors *row = NULL; /* a spec of one tensor */
    wcast_mean_std_options options = WCAST_MEAN_STD_OPTIONS_INIT;
    int resume = 0;
    bool resumed = false;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&pO&", wcpy_to_text, &name, wcpy_to_tensors, &row, &resume,
                          wcpy_to_timeout, &options.timeout_ns) ||
        !wcpy_enter(&call, NULL, row))
        return NULL;
    options.resumed = &resumed;
    options.afresh = !resume;
    wcast_mean_std *stats = NULL;
    wcast_status status = WCPY_BLOCKING(
        &call, wcast_mean_std_create(name, row->items->shape, row->items->rank, &options, &stats));
    PyObject *handle = wcpy_leave_opened(&call, status, &wcpy_mean_std_class, name, stats);
    return handle ? Py_BuildValue("NO", handle, resumed ? Py_True : Py_False) : NULL;
}

static PyObject *stats_attach(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&", wcpy_to_text, &name, wcpy_to_timeout, &timeout_ns))
        return NULL;
    wcpy_enter_joining(&call, name);
    wcast_mean_std *stats = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_mean_std_attach(name, timeout_ns, &stats));
    return wcpy_leave_opened(&call, status, &wcpy_mean_std_class, name, stats);
}

static PyObject *stats_update(PyObject *self, PyObject *arguments) {
    wcpy_tensors *batch = NULL;
    int64_t timeout_ns = 0;
    wcpy_call call;
    return wcpy_none_if(
        PyArg_ParseTuple(arguments, "O&O&", wcpy_to_tensors, &batch, wcpy_to_timeout,
                         &timeout_ns) &&
        WCPY_CALL(&call, self, batch,
                  wcast_mean_std_update(call.object, batch->items, timeout_ns, batch->stream)));
}

/* The tensors are the batch and the result. */
static PyObject *stats_normalize(PyObject *self, PyObject *arguments) {
    wcpy_tensors *pair = NULL;
    wcast_normalize_options options = WCAST_NORMALIZE_OPTIONS_INIT;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&dd", wcpy_to_tensors, &pair, &options.epsilon,
                          &options.clip) ||
        !wcpy_enter(&call, self, pair))
        return NULL;
    options.stream = pair->stream;
    wcast_status status = WCPY_BLOCKING(
        &call, wcast_mean_std_normalize(call.object, &pair->items[0], &pair->items[1], &options));
    return wcpy_none_if(wcpy_leave(&call, status));
}

/* Finds "mean", "var" and "mean_residual" among the tensors, which are borrowed. The package makes
 * them as row-major float64 arrays. Their shape is checked here, since a forked child may have
 * attached to a successor that has another. */
static bool to_moments(const wcpy_call *call, wcast_moments *moments) {
    const int64_t *shape = NULL;
    int32_t rank = 0;
    if (!wcpy_ok(wcast_mean_std_shape(call->object, &shape, &rank)))
        return false;
    wcast_tensor row = {.dtype = WCAST_FLOAT64, .rank = rank, .shape = shape};
    for (size_t i = 0; i < call->tensors->count; i++) {
        const wcast_tensor *item = &call->tensors->items[i];
        if (wcast_tensor_size(item) != wcast_tensor_size(&row))
            return wcpy_raise("MismatchError", "a new owner has another shape; attach again");
        *(strcmp(item->name, "mean") == 0  ? &moments->mean
          : strcmp(item->name, "var") == 0 ? &moments->var
                                           : &moments->mean_residual) = item->data;
    }
    return true;
}

/* Fills any of the arrays, and returns the count. */
static PyObject *stats_read(PyObject *self, PyObject *arrays) {
    wcpy_tensors *into = NULL;
    wcast_moments moments = {0};
    wcpy_call call;
    if (!wcpy_to_tensors(arrays, &into) || !wcpy_enter(&call, self, into))
        return NULL;
    wcast_status status = WCAST_OK;
    if (to_moments(&call, &moments))
        status = WCPY_BLOCKING(&call, wcast_mean_std_read(call.object, &moments));
    return wcpy_leave(&call, status) ? PyLong_FromLongLong(moments.count) : NULL;
}

static PyObject *stats_load(PyObject *self, PyObject *arguments) {
    wcpy_tensors *from = NULL;
    wcast_moments moments = {0};
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", wcpy_to_tensors, &from, wcpy_to_int64,
                          &moments.count, wcpy_to_timeout, &timeout_ns) ||
        !wcpy_enter(&call, self, from))
        return NULL;
    wcast_status status = WCAST_OK;
    if (to_moments(&call, &moments))
        status = WCPY_BLOCKING(&call, wcast_mean_std_load(call.object, &moments, timeout_ns));
    return wcpy_none_if(wcpy_leave(&call, status));
}

static PyObject *stats_shape(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    wcast_tensor row = {0};
    wcast_status status = wcast_mean_std_shape(call.object, &row.shape, &row.rank);
    return wcpy_leave_with(&call, status, wcpy_from_shape(&row));
}

static PyMethodDef methods[] = {
    {"create", stats_create, METH_VARARGS | METH_STATIC, NULL},
    {"attach", stats_attach, METH_VARARGS | METH_STATIC, NULL},
    {"update", stats_update, METH_VARARGS, NULL},
    {"normalize", stats_normalize, METH_VARARGS, NULL},
    {"read", stats_read, METH_O, NULL},
    {"load", stats_load, METH_VARARGS, NULL},
    {"shape", stats_shape, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_mean_std_class = {"weightcast._native.MeanStd", .methods = methods,
                                  .close = close_stats, .abandon = abandon_stats,
                                  .noun = "reducer"};
