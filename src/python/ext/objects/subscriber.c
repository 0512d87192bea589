/* The handle behind weightcast.Subscriber. */
#include "objects/subscriber.h"

PyTypeObject *wcpy_subscriber_type;

static wcast_status close_subscriber(void *subscriber) {
    return wcast_subscriber_close(subscriber);
}

static const wcpy_kind kind = {.noun = "subscriber",
                               .close = close_subscriber,
                               .lost = "PublisherLostError",
                               .failed = wcpy_destination_note_failure};

static PyObject *subscriber_open(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    int subset = 0;
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&O&piO&O&", wcpy_to_text, &name, wcpy_to_text,
                          &options.prefix, wcpy_to_text, &options.role, &subset, &options.device,
                          wcpy_to_timeout, &options.timeout_ns, wcpy_to_timeout, &timeout_ns) ||
        !wcpy_begin_joining(&call, name))
        return NULL;
    options.subset = subset;
    wcast_subscriber *subscriber = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_subscriber_open(name, &options, &subscriber));
    PyObject *self =
        wcpy_leave_opened(&call, status, wcpy_subscriber_type, &kind, name, subscriber);
    if (self)
        ((wcpy_subscriber *)self)->timeout_ns = timeout_ns;
    return self;
}

/* (number, step, channel id) */
static int to_version(PyObject *object, void *out) {
    wcast_version *version = out;
    return PyArg_Parse(object, "(KLK)", &version->number, &version->step, &version->channel_id);
}

static wcast_status flush(void *subscriber, int64_t timeout_ns, void *Py_UNUSED(context)) {
    return wcast_subscriber_flush(subscriber, timeout_ns);
}

static PyObject *subscriber_flush(PyObject *self, PyObject *Py_UNUSED(none)) {
    return wcpy_wait(self, flush, WCAST_FOREVER, NULL) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *subscriber_check(PyObject *self, PyObject *argument) {
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    wcast_subscriber *subscriber =
        wcpy_to_regions(argument, &tensors) ? wcpy_enter(&call, self, tensors) : NULL;
    if (!subscriber)
        return NULL;
    call.only_looks = true;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_subscriber_check_shards(subscriber, tensors->items,
                                                           tensors->shards, tensors->count));
    return wcpy_leave(&call, status) ? Py_NewRef(Py_None) : NULL;
}

/* (Pin, (number, step, channel id, meta)) */
static PyObject *subscriber_pin(PyObject *object, PyObject *wanted) {
    wcpy_subscriber *self = (wcpy_subscriber *)object;
    uint64_t number = 0;
    wcpy_call call;
    wcast_subscriber *subscriber =
        wcpy_to_number(wanted, &number) ? wcpy_enter(&call, object, NULL) : NULL;
    if (!subscriber)
        return NULL;
    const wcast_snapshot *snapshot = NULL;
    wcast_status status = WCPY_BLOCKING(
        &call, wcast_subscriber_snapshot_of(subscriber, number, self->timeout_ns, &snapshot));
    if (status != WCAST_OK)
        return wcpy_leave_with(&call, status, NULL);
    self->step = snapshot->version.step;
    PyObject *version = Py_BuildValue("KLKz", snapshot->version.number, snapshot->version.step,
                                      snapshot->version.channel_id, snapshot->meta);
    return wcpy_leave_with(&call, status, Py_BuildValue("NN", wcpy_pin_new(snapshot), version));
}

static wcast_status list_kept(void *subscriber, int64_t Py_UNUSED(timeout_ns), void *kept) {
    return wcast_subscriber_kept(subscriber, kept);
}

static PyObject *subscriber_kept(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_kept kept = {0};
    return wcpy_wait(self, list_kept, WCAST_FOREVER, &kept) ? wcpy_from_kept(&kept) : NULL;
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

typedef struct followed {
    wcast_version held;
    wcast_follow_options options;
    bool more;
} followed;

/* Its own timeout runs from the learner's loss, not from the start of the call. */
static wcast_status follow(void *subscriber, int64_t patience_ns, void *context) {
    followed *loop = context;
    loop->options.patience_ns = patience_ns;
    return wcast_subscriber_follow(subscriber, &loop->held, &loop->options, &loop->more);
}

static PyObject *subscriber_follow(PyObject *self, PyObject *arguments) {
    followed loop = {.options = WCAST_FOLLOW_OPTIONS_INIT};
    int wait = 0;
    if (!PyArg_ParseTuple(arguments, "O&pO&|O&", to_version, &loop.held, &wait, wcpy_to_timeout,
                          &loop.options.timeout_ns, wcpy_to_timeout, &loop.options.patience_ns))
        return NULL;
    loop.options.wait = wait;
    return wcpy_wait(self, follow, loop.options.patience_ns, &loop) ? PyBool_FromLong(loop.more)
                                                                    : NULL;
}

static PyObject *subscriber_newest(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_version newest = {0};
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, self, NULL);
    bool ok =
        subscriber &&
        wcpy_leave(&call, WCPY_BLOCKING(&call, wcast_subscriber_version(subscriber, &newest)));
    return ok ? Py_BuildValue("KLK", newest.number, newest.step, newest.channel_id) : NULL;
}

static void subscriber_dealloc(PyObject *self) {
    Py_CLEAR(((wcpy_subscriber *)self)->meta);
    destructor base = (destructor)PyType_GetSlot(wcpy_handle_type, Py_tp_dealloc);
    base(self);
}

static PyObject *subscriber_step(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    bool ok = wcpy_enter(&call, self, NULL) && wcpy_leave(&call, WCAST_OK);
    return ok ? PyLong_FromLongLong(((wcpy_subscriber *)self)->step) : NULL;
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
    {"pull", wcpy_destination_pull, METH_VARARGS, NULL},
    {"write", wcpy_destination_write, METH_VARARGS, NULL},
    {"begin", wcpy_destination_begin, METH_VARARGS, NULL},
    {"commit", wcpy_destination_commit, METH_O, NULL},
    {"held", wcpy_destination_held, METH_NOARGS, NULL},
    {"inherit", wcpy_destination_inherit, METH_O, NULL},
    {"flush", subscriber_flush, METH_NOARGS, NULL},
    {"check", subscriber_check, METH_O, NULL},
    {"pin", subscriber_pin, METH_O, NULL},
    {"kept", subscriber_kept, METH_NOARGS, NULL},
    {"wait", subscriber_wait, METH_VARARGS, NULL},
    {"follow", subscriber_follow, METH_VARARGS, NULL},
    {"newest", subscriber_newest, METH_NOARGS, NULL},
    {"step", subscriber_step, METH_NOARGS, NULL},
    {"publisher_alive", subscriber_publisher_alive, METH_NOARGS, NULL},
    {"layout", subscriber_layout, METH_NOARGS, NULL},
    {"transport", subscriber_transport, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, subscriber_dealloc},
    {Py_tp_methods, methods},
    {0},
};
static PyType_Spec spec = {"weightcast._native.Subscriber", sizeof(wcpy_subscriber), 0,
                           WCPY_TYPE_FLAGS, slots};

bool wcpy_add_subscriber(PyObject *module) {
    return wcpy_add_type(module, &spec, wcpy_handle_type, &wcpy_subscriber_type);
}
