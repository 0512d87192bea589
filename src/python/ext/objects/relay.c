/* The handle behind weightcast.Relay. Its link is the library's own over NCCL, or on the host a
 * Python object with `broadcast` and `exchange`, lent for each step. */
#include "core/extension.h"

#include <string.h>

typedef struct relay_object {
    wcpy_handle handle;

    /* During a step. */
    wcpy_call *call;
    PyObject *link;
} relay_object;

WCPY_CLOSER(close_relay, wcast_relay_close)

/* The collectives run with the GIL. What one of them raises is what the step will raise. */
static bool begin_collective(relay_object *self) {
    wcpy_unblock(self->call, WCAST_OK);
    return !PyErr_Occurred();
}

static wcast_status end_collective(relay_object *self, PyObject *result) {
    Py_XDECREF(result);
    wcast_status status = PyErr_Occurred() ? WCAST_ERR_PEER_LOST : WCAST_OK;
    wcpy_block(self->call);
    return status;
}

static wcast_status broadcast(void *context, void *data, size_t size_bytes) {
    relay_object *self = context;
    wcast_tensor tensor = {
        .data = data, .dtype = WCAST_UINT8, .rank = 1, .shape = &(int64_t){(int64_t)size_bytes}};
    PyObject *view = begin_collective(self) ? wcpy_view_new(&tensor, false, Py_None) : NULL;
    return end_collective(self,
                          view ? PyObject_CallMethod(self->link, "broadcast", "N", view) : NULL);
}

/* Sets the words to the sum of the messages, which lie end to end. */
static void add_up(int64_t *words, size_t count, const char *messages, size_t size_bytes) {
    memset(words, 0, count * sizeof *words);
    for (size_t i = 0; i < size_bytes / sizeof *words; i++) {
        uint64_t term;
        memcpy(&term, messages + i * sizeof term, sizeof term);
        words[i % count] = (int64_t)((uint64_t)words[i % count] + term);
    }
}

static wcast_status sum(void *context, int64_t *words, size_t count) {
    relay_object *self = context;
    Py_ssize_t size_bytes = (Py_ssize_t)(count * sizeof *words);
    PyObject *terms = begin_collective(self) ? PyObject_CallMethod(self->link, "exchange", "y#",
                                                                   (const char *)words, size_bytes)
                                             : NULL;
    char *messages = NULL;
    if (terms && PyBytes_AsStringAndSize(terms, &messages, &size_bytes) == 0)
        add_up(words, count, messages, (size_t)size_bytes);
    return end_collective(self, terms);
}

static PyObject *relay_open(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcast_relay_options options = WCAST_RELAY_OPTIONS_INIT;
    size_t slots = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&iO&O&", wcpy_to_text, &name, &options.device, wcpy_to_count,
                          &slots, wcpy_to_timeout, &options.timeout_ns) ||
        !wcpy_enter(&call, NULL, NULL))
        return NULL;
    options.slots = slots < UINT32_MAX ? (uint32_t)slots : UINT32_MAX;
    wcast_relay *relay = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_relay_open(name, &options, &relay));
    return wcpy_leave_opened(&call, status, &wcpy_relay_class, name, relay);
}

static PyObject *relay_connect(PyObject *self, PyObject *arguments) {
    wcast_link link = WCAST_LINK_INIT;
    link.context = self;
    link.broadcast = broadcast;
    link.sum = sum;
    wcpy_call call;
    return wcpy_none_if(PyArg_ParseTuple(arguments, "ii", &link.rank, &link.rank_count) &&
                        WCPY_CALL(&call, self, NULL, wcast_relay_connect(call.object, &link)));
}

static PyObject *relay_nccl_id(PyObject *Py_UNUSED(type), PyObject *Py_UNUSED(arguments)) {
    wcast_nccl_id id;
    wcpy_call call;
    bool ok = WCPY_CALL(&call, NULL, NULL, wcast_nccl_id_create(&id));
    return ok ? PyBytes_FromStringAndSize(id.bytes, sizeof id.bytes) : NULL;
}

static PyObject *relay_connect_nccl(PyObject *self, PyObject *arguments) {
    wcast_nccl_options nccl = WCAST_NCCL_OPTIONS_INIT;
    const char *id = NULL;
    Py_ssize_t id_bytes = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "iiy#", &nccl.rank, &nccl.rank_count, &id, &id_bytes))
        return NULL;
    if (id_bytes != sizeof *nccl.id)
        return wcpy_raise("InvalidError", "an NCCL id cannot have %zd bytes", id_bytes);
    nccl.id = (const wcast_nccl_id *)id;
    return wcpy_none_if(WCPY_CALL(&call, self, NULL, wcast_relay_connect_nccl(call.object, &nccl)));
}

static PyObject *relay_step(PyObject *object, PyObject *arguments) {
    relay_object *self = (relay_object *)object;
    PyObject *link = NULL;
    int wait = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "pO", &wait, &link))
        return NULL;
    if (!wcpy_enter(&call, object, NULL))
        return NULL;
    self->call = &call;
    self->link = link;
    wcast_version version = {0};
    wcast_status status = WCPY_BLOCKING(&call, wcast_relay_step(call.object, wait, &version));
    self->call = NULL;
    return wcpy_leave(&call, status) ? PyLong_FromUnsignedLongLong(version.number) : NULL;
}

static PyMethodDef methods[] = {
    {"open", relay_open, METH_VARARGS | METH_STATIC, NULL},
    {"connect", relay_connect, METH_VARARGS, NULL},
    {"nccl_id", relay_nccl_id, METH_NOARGS | METH_STATIC, NULL},
    {"connect_nccl", relay_connect_nccl, METH_VARARGS, NULL},
    {"step", relay_step, METH_VARARGS, NULL},
    {0},
};
wcpy_class wcpy_relay_class = {"weightcast._native.Relay", .size_bytes = sizeof(relay_object),
                               .methods = methods, .close = close_relay, .noun = "relay"};
