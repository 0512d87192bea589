/* Batch: a batch that the server has yet to answer, and the owner of the batch's views. */
#include "objects/batcher.h"

typedef struct batch_object {
    PyObject ob_base;
    wcpy_batcher *shared;
    const wcast_batch *batch; /* NULL once answered, and while a call uses it */
} batch_object;

static void reject_dropped(const wcast_batch *batch) {
    if (batch)
        wcast_batch_reject(batch, "it was dropped unanswered");
}

PyObject *wcpy_batch_new(wcpy_batcher *shared, const wcast_batch *batch) {
    batch_object *self = (batch_object *)PyType_GenericAlloc(wcpy_batch_class.type, 0);
    if (!self) {
        reject_dropped(batch);
        return NULL;
    }
    atomic_fetch_add(&shared->references, 1);
    self->shared = shared;
    self->batch = batch;
    return (PyObject *)self;
}

static void batch_dealloc(PyObject *object) {
    batch_object *self = (batch_object *)object;
    reject_dropped(self->batch);
    wcpy_batcher_release(self->shared);
    wcpy_free(object);
}

static const wcast_batch *unanswered(PyObject *object) {
    const wcast_batch *batch = ((batch_object *)object)->batch;
    if (!batch)
        wcpy_raise("InvalidError", "the batch has been answered, or another thread is using it");
    return batch;
}

static PyObject *batch_inputs(PyObject *self, PyObject *Py_UNUSED(none)) {
    const wcast_batch *batch = unanswered(self);
    return batch ? wcpy_views_new(batch->inputs, batch->input_count, false, self) : NULL;
}

static PyObject *batch_replies(PyObject *self, PyObject *Py_UNUSED(none)) {
    const wcast_batch *batch = unanswered(self);
    return batch ? wcpy_views_new(batch->replies, batch->reply_count, false, self) : NULL;
}

typedef wcast_status copier(const wcast_batch *, const wcast_tensor *, size_t, void *);

/* Hides the batch from other threads during the call. As soon as it is answered, the library may
 * reuse the struct for the buffer's next batch. */
static PyObject *run_copy(PyObject *object, PyObject *argument, copier *copy) {
    batch_object *self = (batch_object *)object;
    const wcast_batch *batch = unanswered(object);
    wcpy_tensors none = {0}, *tensors = NULL;
    if (!batch || (argument != Py_None && !wcpy_to_tensors(argument, &tensors)))
        return NULL;
    self->batch = NULL;
    wcpy_call call;
    if (!wcpy_enter(&call, NULL, tensors)) {
        self->batch = batch;
        return NULL;
    }
    const wcpy_tensors *given = tensors ? tensors : &none;
    wcast_status status =
        WCPY_BLOCKING(&call, copy(batch, given->items, given->count, given->stream));
    if (status != WCAST_OK || copy != wcast_batch_reply)
        self->batch = batch;
    if (status == WCAST_OK && given->must_wait)
        status = WCPY_BLOCKING(&call, wcast_batcher_flush(self->shared->batcher, WCAST_FOREVER));
    return wcpy_none_if(wcpy_leave(&call, status));
}

static PyObject *batch_upload(PyObject *self, PyObject *tensors) {
    return run_copy(self, tensors, wcast_batch_upload);
}

static PyObject *batch_reply(PyObject *self, PyObject *tensors) {
    return run_copy(self, tensors, wcast_batch_reply);
}

static PyObject *batch_reject(PyObject *self, PyObject *argument) {
    const wcast_batch *batch = unanswered(self);
    const char *reason = batch ? PyBytes_AsString(argument) : NULL;
    if (!reason)
        return NULL;
    ((batch_object *)self)->batch = NULL;
    return wcpy_none_if(wcpy_ok(wcast_batch_reject(batch, reason)));
}

static PyObject *batch_is_open(PyObject *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(((batch_object *)self)->batch != NULL);
}

static PyMethodDef methods[] = {
    {"inputs", batch_inputs, METH_NOARGS, NULL}, {"replies", batch_replies, METH_NOARGS, NULL},
    {"upload", batch_upload, METH_O, NULL},      {"reply", batch_reply, METH_O, NULL},
    {"reject", batch_reject, METH_O, NULL},      {0},
};
static PyGetSetDef properties[] = {{.name = "is_open", .get = batch_is_open}, {0}};
wcpy_class wcpy_batch_class = {"weightcast._native.Batch", .size_bytes = sizeof(batch_object),
                               .methods = methods, .properties = properties,
                               .dealloc = batch_dealloc};
