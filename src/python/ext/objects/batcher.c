/* The handle behind weightcast.Batcher: opening, submitting, and waiting for a batch. */
#include "objects/batcher.h"

#include <stdlib.h>
#include <string.h>

void wcpy_batcher_release(wcpy_batcher *shared) {
    if (atomic_fetch_sub(&shared->references, 1) > 1)
        return;
    wcast_batcher_close(shared->batcher);
    free(shared);
}

static wcast_status end_batcher(wcpy_batcher *shared, wcast_status (*stop)(wcast_batcher *)) {
    wcast_status status = wcast_batcher_flush(shared->batcher, WCAST_FOREVER);
    if (shared->is_server)
        stop(shared->batcher);
    wcpy_batcher_release(shared);
    return status;
}

static wcast_status close_batcher(void *object) {
    return end_batcher(object, wcast_batcher_shutdown);
}

static wcast_status abandon_batcher(void *object) {
    return end_batcher(object, wcast_batcher_abandon);
}

/* Creates the batcher, or with NULL labels attaches. */
static PyObject *open_batcher(const char *name, const wcast_label *labels, size_t count,
                              int64_t timeout_ns) {
    wcpy_batcher *shared = calloc(1, sizeof *shared);
    if (!shared)
        return PyErr_NoMemory();
    wcpy_call call;
    wcpy_enter_joining(&call, labels ? NULL : name); /* only an attach waits for the name */
    wcast_status status = WCPY_BLOCKING(
        &call, labels ? wcast_batcher_create(name, labels, count, NULL, &shared->batcher)
                      : wcast_batcher_attach(name, timeout_ns, &shared->batcher));
    if (status != WCAST_OK) {
        free(shared);
        return wcpy_leave_with(&call, status, NULL);
    }
    atomic_init(&shared->references, 1);
    shared->is_server = labels != NULL;
    wcast_batcher_labels(shared->batcher, &shared->labels, &shared->label_count);
    return wcpy_leave_opened(&call, status, &wcpy_batcher_class, name, shared);
}

/* A spec has no data, so its description stays good after the borrow. */
static bool read_spec(PyObject *object, const wcast_tensor **fields, size_t *count) {
    wcpy_tensors *spec = NULL;
    if (!wcpy_to_tensors(object, &spec) || !wcpy_tensors_borrow(spec))
        return false;
    *fields = spec->items;
    *count = spec->count;
    return wcpy_tensors_return(spec, false);
}

static bool read_label(PyObject *tuple, wcast_label *label) {
    PyObject *inputs = NULL, *replies = NULL;
    return PyArg_ParseTuple(tuple, "O&OOO&O&O&", wcpy_to_text, &label->name, &inputs, &replies,
                            wcpy_to_uint32, &label->batch_size, wcpy_to_timeout,
                            &label->deadline_ns, wcpy_to_uint32, &label->buffers) &&
           read_spec(inputs, &label->inputs, &label->input_count) &&
           read_spec(replies, &label->replies, &label->reply_count);
}

static PyObject *batcher_create(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    PyObject *tuples = NULL;
    if (!PyArg_ParseTuple(arguments, "O&O!", wcpy_to_text, &name, &PyTuple_Type, &tuples))
        return NULL;
    size_t count = (size_t)PyTuple_Size(tuples);
    wcast_label *labels = PyMem_Calloc(count, sizeof *labels);
    if (!labels)
        return PyErr_NoMemory();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = read_label(PyTuple_GetItem(tuples, (Py_ssize_t)i), &labels[i]);
    PyObject *opened = ok ? open_batcher(name, labels, count, 0) : NULL;
    PyMem_Free(labels);
    return opened;
}

static PyObject *batcher_attach(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    int64_t timeout_ns = 0;
    bool ok =
        PyArg_ParseTuple(arguments, "O&O&", wcpy_to_text, &name, wcpy_to_timeout, &timeout_ns);
    return ok ? open_batcher(name, NULL, 0, timeout_ns) : NULL;
}

static PyObject *from_label(const wcast_label *label) {
    PyObject *deadline = label->deadline_ns < 0
                             ? Py_NewRef(Py_None)
                             : PyFloat_FromDouble((double)label->deadline_ns / WCAST_SECOND);
    return Py_BuildValue("NNNINI", wcpy_from_text(label->name),
                         wcpy_from_layout(label->inputs, label->input_count),
                         wcpy_from_layout(label->replies, label->reply_count), label->batch_size,
                         deadline, label->buffers);
}

static PyObject *batcher_labels(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    const wcpy_batcher *shared = call.object;
    PyObject *labels = PyList_New(0);
    for (size_t i = 0; labels && i < shared->label_count; i++)
        wcpy_append(&labels, from_label(&shared->labels[i]));
    return wcpy_leave_with(&call, WCAST_OK, labels);
}

/* The descriptions of one request's replies. */
typedef struct reply_tensors {
    wcast_tensor tensors[WCAST_MAX_FIELDS];
    int64_t shapes[WCAST_MAX_FIELDS][WCAST_MAX_RANK];
} reply_tensors;

static size_t aligned_size(const wcast_tensor *tensor) {
    return (wcast_tensor_size(tensor) + 15) / 16 * 16;
}

/* Allocates memory for the label's replies, puts it in the request, and returns views of it. */
static PyObject *make_replies(const wcast_label *label, wcast_request *request,
                              reply_tensors *fresh) {
    size_t size_bytes = 0;
    for (size_t i = 0; i < label->reply_count; i++) {
        wcast_tensor *tensor = &fresh->tensors[i];
        *tensor = label->replies[i];
        if (request->rows > 0) {
            fresh->shapes[i][0] = request->rows;
            memcpy(fresh->shapes[i] + 1, tensor->shape, sizeof(int64_t) * (size_t)tensor->rank++);
            tensor->shape = fresh->shapes[i];
        }
        size_bytes += aligned_size(tensor);
    }
    PyObject *bytes = PyByteArray_FromStringAndSize(NULL, (Py_ssize_t)size_bytes);
    if (!bytes)
        return NULL;
    char *next = PyByteArray_AsString(bytes);
    for (size_t i = 0; i < label->reply_count; next += aligned_size(&fresh->tensors[i++]))
        fresh->tensors[i].data = next;
    request->replies = fresh->tensors;
    request->reply_count = label->reply_count;
    PyObject *views = wcpy_views_new(fresh->tensors, label->reply_count, false, bytes);
    Py_DECREF(bytes);
    return views;
}

/* If no label fits the request, this gives one without fields, and the library says why. */
static const wcast_label *label_for(const wcpy_batcher *shared, const wcast_request *request) {
    static const wcast_label none;
    for (const wcast_label *at = shared->labels; at < shared->labels + shared->label_count; at++)
        if (strcmp(at->name, request->label) == 0 && request->rows <= at->batch_size)
            return at;
    return &none;
}

static PyObject *batcher_submit(PyObject *self, PyObject *arguments) {
    wcast_request request = WCAST_REQUEST_INIT;
    wcpy_tensors *inputs = NULL;
    int retry = 0;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&p", wcpy_to_text, &request.label, wcpy_to_tensors,
                          &inputs, wcpy_to_uint32, &request.rows, wcpy_to_timeout,
                          &request.timeout_ns, &retry))
        return NULL;
    request.retry = retry;
    wcpy_call call;
    if (!wcpy_enter(&call, self, inputs))
        return NULL;
    const wcpy_batcher *shared = call.object;
    request.inputs = inputs->items;
    request.input_count = inputs->count;
    reply_tensors fresh;
    PyObject *views = make_replies(label_for(shared, &request), &request, &fresh);
    wcast_status status =
        views ? WCPY_BLOCKING(&call, wcast_batcher_submit(shared->batcher, &request)) : WCAST_OK;
    return wcpy_leave_with(&call, status, views);
}

static PyObject *batcher_next(PyObject *self, PyObject *timeout) {
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!wcpy_to_timeout(timeout, &timeout_ns) || !wcpy_enter(&call, self, NULL))
        return NULL;
    wcpy_batcher *shared = call.object;
    const wcast_batch *batch = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_batcher_next(shared->batcher, timeout_ns, &batch));
    if (!batch)
        return wcpy_leave_with(&call, status, NULL);
    wcast_batch copy = *batch; /* since a failure of wcpy_batch_new answers the batch */
    PyObject *result = wcpy_batch_new(shared, batch);
    result = Py_BuildValue("NIII", result, copy.label, copy.buffer, copy.rows);
    return wcpy_leave_with(&call, status, result);
}

static PyObject *batcher_buffer(PyObject *self, PyObject *arguments) {
    uint32_t label = 0, buffer = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&", wcpy_to_uint32, &label, wcpy_to_uint32, &buffer) ||
        !wcpy_enter(&call, self, NULL))
        return NULL;
    wcpy_batcher *shared = call.object;
    wcast_tensor tensors[2 * WCAST_MAX_FIELDS];
    wcast_status status = wcast_batcher_buffer(shared->batcher, label, buffer, tensors);
    PyObject *owner = status == WCAST_OK ? wcpy_batch_new(shared, NULL) : NULL;
    PyObject *views = NULL;
    if (owner) {
        const wcast_label *fields = &shared->labels[label];
        views = wcpy_views_new(tensors, fields->input_count + fields->reply_count, false, owner);
        Py_DECREF(owner);
    }
    return wcpy_leave_with(&call, status, views);
}

static PyObject *batcher_pin(PyObject *self, PyObject *arguments) {
    wcast_device device = WCAST_HOST;
    wcpy_call call;
    return wcpy_none_if(
        PyArg_ParseTuple(arguments, "i", &device) &&
        WCPY_CALL(&call, self, NULL,
                  wcast_batcher_pin(((wcpy_batcher *)call.object)->batcher, device)));
}

static PyMethodDef methods[] = {
    {"create", batcher_create, METH_VARARGS | METH_STATIC, NULL},
    {"attach", batcher_attach, METH_VARARGS | METH_STATIC, NULL},
    {"labels", batcher_labels, METH_NOARGS, NULL},
    {"submit", batcher_submit, METH_VARARGS, NULL},
    {"next", batcher_next, METH_O, NULL},
    {"buffer", batcher_buffer, METH_VARARGS, NULL},
    {"pin", batcher_pin, METH_VARARGS, NULL},
    {0},
};
wcpy_class wcpy_batcher_class = {
    "weightcast._native.Batcher", .methods = methods, .close = close_batcher,
    .abandon = abandon_batcher,   .noun = "batcher",  .concurrent = true};
