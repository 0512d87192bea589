/* The handle behind weightcast.Subscriber. */
#include "binding.h"

typedef struct subscriber_object {
    wcpy_handle handle;
    int64_t timeout_ns;
    wcast_version last_read;
} subscriber_object;

static PyTypeObject *subscriber_type;

static wcast_status close_subscriber(void *subscriber) {
    return wcast_subscriber_close(subscriber);
}

static const wcpy_kind kind = {
    .noun = "subscriber", .close = close_subscriber, .lost = "PublisherLostError"};

static PyObject *subscriber_open(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    int subset = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&piO&", wcpy_to_text, &name, wcpy_to_text, &options.prefix,
                          &subset, &options.device, wcpy_to_timeout, &options.timeout_ns) ||
        !wcpy_begin(&call, NULL))
        return NULL;
    options.subset = subset;
    wcast_subscriber *subscriber = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_subscriber_open(name, &options, &subscriber));
    PyObject *self = wcpy_leave_opened(&call, status, subscriber_type, &kind, name, subscriber);
    if (self)
        ((subscriber_object *)self)->timeout_ns = options.timeout_ns;
    return self;
}

static bool is_same(const wcast_version *a, const wcast_version *b) {
    return a->number == b->number && a->channel_id == b->channel_id;
}

static wcast_status pull(wcast_subscriber *subscriber, const wcpy_tensors *tensors,
                         int64_t timeout_ns, wcast_version *since) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.timeout_ns = timeout_ns;
    options.stream = tensors->stream;
    wcast_status status =
        wcast_subscriber_pull(subscriber, tensors->items, tensors->count, &options, since);
    if (status == WCAST_OK && tensors->must_wait)
        status = wcast_subscriber_flush(subscriber, WCAST_FOREVER);
    return status;
}

static PyObject *subscriber_pull(PyObject *object, PyObject *argument) {
    subscriber_object *self = (subscriber_object *)object;
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    wcast_subscriber *subscriber =
        wcpy_to_tensors(argument, &tensors) ? wcpy_enter(&call, object, tensors) : NULL;
    if (!subscriber)
        return NULL;
    wcast_version since = tensors->held;
    wcast_status status = WCPY_BLOCKING(&call, pull(subscriber, tensors, self->timeout_ns, &since));
    if (status == WCAST_OK)
        tensors->held = self->last_read = since;
    return wcpy_leave(&call, status) ? PyLong_FromUnsignedLongLong(since.number) : NULL;
}

/* A pull of watched tensors, which with nothing new looks at none of them. Returns 0 instead if
 * they must first be listed again. */
static PyObject *subscriber_update(PyObject *self, PyObject *argument) {
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    wcast_subscriber *subscriber =
        wcpy_to_tensors(argument, &tensors) ? wcpy_enter(&call, self, NULL) : NULL;
    wcast_version newest = {0};
    if (!subscriber || !wcpy_leave(&call, wcast_subscriber_version(subscriber, &newest)))
        return NULL;
    /* After a fork the tensors may hold a version that this handle has yet to report as read. */
    if (newest.number && is_same(&newest, &tensors->held) &&
        is_same(&newest, &((subscriber_object *)self)->last_read))
        return PyLong_FromUnsignedLongLong(newest.number);
    return wcpy_watch_holds(tensors->watch) ? subscriber_pull(self, argument) : PyLong_FromLong(0);
}

static PyObject *subscriber_check(PyObject *self, PyObject *argument) {
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    wcast_subscriber *subscriber =
        wcpy_to_tensors(argument, &tensors) ? wcpy_enter(&call, self, tensors) : NULL;
    if (!subscriber)
        return NULL;
    call.only_looks = true;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_subscriber_check(subscriber, tensors->items, tensors->count));
    return wcpy_leave(&call, status) ? Py_NewRef(Py_None) : NULL;
}

/* (Pin, channel id, version, step) */
static PyObject *subscriber_pin(PyObject *object, PyObject *Py_UNUSED(none)) {
    subscriber_object *self = (subscriber_object *)object;
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, object, NULL);
    if (!subscriber)
        return NULL;
    const wcast_snapshot *snapshot = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_subscriber_snapshot(subscriber, self->timeout_ns, &snapshot));
    if (status != WCAST_OK)
        return wcpy_leave_with(&call, status, NULL);
    wcast_version version = self->last_read = snapshot->version;
    return wcpy_leave_with(&call, status,
                           Py_BuildValue("NKKL", wcpy_pin_new(snapshot), version.channel_id,
                                         version.number, version.step));
}

typedef struct awaited {
    const wcast_version *newer_than;
    wcast_version found;
} awaited;

static wcast_status wait_for_version(void *subscriber, int64_t timeout_ns, void *context) {
    awaited *version = context;
    return wcast_subscriber_wait(subscriber, version->newer_than, timeout_ns, &version->found);
}

static PyObject *subscriber_wait(PyObject *self, PyObject *arguments) {
    PyObject *newer_than = NULL;
    int64_t timeout_ns = 0;
    size_t number = 0;
    if (!PyArg_ParseTuple(arguments, "OO&", &newer_than, wcpy_to_timeout, &timeout_ns) ||
        (newer_than != Py_None && !wcpy_to_count(newer_than, &number)))
        return NULL;
    wcast_version given = {.number = number};
    awaited version = {.newer_than = newer_than == Py_None ? NULL : &given};
    bool ok = wcpy_wait(self, wait_for_version, timeout_ns, &version);
    return ok ? PyLong_FromUnsignedLongLong(version.found.number) : NULL;
}

/* (channel id, version) */
static PyObject *subscriber_newest(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_version newest = {0};
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, self, NULL);
    bool ok = subscriber && wcpy_leave(&call, wcast_subscriber_version(subscriber, &newest));
    return ok ? Py_BuildValue("KK", newest.channel_id, newest.number) : NULL;
}

static PyObject *subscriber_step(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    bool ok = wcpy_enter(&call, self, NULL) && wcpy_leave(&call, WCAST_OK);
    return ok ? PyLong_FromLongLong(((subscriber_object *)self)->last_read.step) : NULL;
}

static PyObject *subscriber_publisher_alive(PyObject *self, PyObject *Py_UNUSED(none)) {
    bool alive = false;
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, self, NULL);
    bool ok = subscriber && wcpy_leave(&call, wcast_subscriber_publisher_alive(subscriber, &alive));
    return ok ? PyBool_FromLong(alive) : NULL;
}

static PyObject *subscriber_layout(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, self, NULL);
    if (!subscriber)
        return NULL;
    const wcast_tensor *tensors = NULL;
    size_t count = 0;
    wcast_status status = wcast_subscriber_tensors(subscriber, &tensors, &count);
    return wcpy_leave_with(&call, status,
                           status == WCAST_OK ? wcpy_from_layout(tensors, count) : NULL);
}

/* (route, device, reason) */
static PyObject *subscriber_transport(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, self, NULL);
    if (!subscriber)
        return NULL;
    wcast_transport transport = {0};
    wcast_status status = WCPY_BLOCKING(&call, wcast_subscriber_transport(subscriber, &transport));
    if (status != WCAST_OK)
        return wcpy_leave_with(&call, status, NULL);
    return wcpy_leave_with(&call, status,
                           Py_BuildValue("sNN", wcast_route_name(transport.route),
                                         wcpy_from_device(transport.device),
                                         wcpy_from_text(transport.reason)));
}

static PyMethodDef methods[] = {
    {"open", subscriber_open, METH_VARARGS | METH_STATIC, NULL},
    {"update", subscriber_update, METH_O, NULL},
    {"pull", subscriber_pull, METH_O, NULL},
    {"check", subscriber_check, METH_O, NULL},
    {"pin", subscriber_pin, METH_NOARGS, NULL},
    {"wait", subscriber_wait, METH_VARARGS, NULL},
    {"newest", subscriber_newest, METH_NOARGS, NULL},
    {"step", subscriber_step, METH_NOARGS, NULL},
    {"publisher_alive", subscriber_publisher_alive, METH_NOARGS, NULL},
    {"layout", subscriber_layout, METH_NOARGS, NULL},
    {"transport", subscriber_transport, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"weightcast._native.Subscriber", sizeof(subscriber_object), 0,
                           WCPY_TYPE_FLAGS, slots};

bool wcpy_add_subscriber(PyObject *module) {
    return wcpy_add_type(module, &spec, wcpy_handle_type, &subscriber_type);
}
