/* The handle behind weightcast.Subscriber. */
#include "core/extension.h"

typedef struct subscriber_object {
    wcpy_handle handle;
    int64_t timeout_ns;    /* of each read */
    wcast_version held;    /* what the last pull brought */
    PyObject *meta;        /* the JSON that came with that, or NULL */
    int64_t step;          /* of the last version read, by a pull or a snapshot */
    uint64_t failed_pulls; /* the library's count, when it was last asked */
} subscriber_object;

PyTypeObject *wcpy_subscriber_type;

static wcast_status close_subscriber(void *subscriber) {
    return wcast_subscriber_close(subscriber);
}

static void note_failed_call(PyObject *object);

static const wcpy_kind kind = {.noun = "subscriber",
                               .close = close_subscriber,
                               .lost = "PublisherLostError",
                               .failed = note_failed_call};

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
        ((subscriber_object *)self)->timeout_ns = timeout_ns;
    return self;
}

/* (number, step, channel id) */
static int to_version(PyObject *object, void *out) {
    wcast_version *version = out;
    return PyArg_Parse(object, "(KLK)", &version->number, &version->step, &version->channel_id);
}

static PyObject *from_version(wcast_version version) {
    return Py_BuildValue("KLK", version.number, version.step, version.channel_id);
}

/* Steals `meta`, which may be NULL. */
static void hold(subscriber_object *self, wcast_version version, PyObject *meta) {
    PyObject *old = self->meta;
    self->held = version;
    self->meta = meta;
    Py_XDECREF(old);
}

static bool holds(const subscriber_object *self, const wcast_version *version) {
    return self->held.number == version->number && self->held.channel_id == version->channel_id;
}

/* A pull may fail after it has returned, and then nothing is held. */
static void note_failures(subscriber_object *self, const wcast_subscriber *subscriber) {
    uint64_t count = wcast_subscriber_failed_pulls(subscriber);
    if (count != self->failed_pulls)
        hold(self, (wcast_version){0}, NULL);
    self->failed_pulls = count;
}

/* A close fails only for a pull that did. */
static void note_failed_call(PyObject *object) {
    subscriber_object *self = (subscriber_object *)object;
    if (self->handle.object)
        note_failures(self, self->handle.object);
    else
        hold(self, (wcast_version){0}, NULL);
}

/* For attributes, which must not wait for another thread's call, since that may last for ever. */
static void note_failures_if_free(subscriber_object *self) {
    if (self->handle.object && self->handle.users == 0)
        note_failures(self, self->handle.object);
}

/* A version, and the digest of the tensors that hold it. */
static int to_filled(PyObject *object, void *out) {
    wcast_version *version = out;
    return PyArg_Parse(object, "(KLKK)", &version->number, &version->step, &version->channel_id,
                       &version->destination);
}

static wcast_status pull(wcast_subscriber *subscriber, const wcpy_tensors *tensors,
                         wcast_pull_options options, wcast_version *since) {
    options.stream = tensors->stream;
    options.streams = tensors->streams;
    options.shards = tensors->shards;
    wcast_status status =
        wcast_subscriber_pull(subscriber, tensors->items, tensors->count, &options, since);
    if (status == WCAST_OK && tensors->must_wait)
        status = wcast_subscriber_flush(subscriber, WCAST_FOREVER);
    return status;
}

static PyObject *subscriber_pull(PyObject *object, PyObject *arguments) {
    subscriber_object *self = (subscriber_object *)object;
    wcpy_tensors *tensors = NULL;
    wcast_version since = {0};
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.timeout_ns = self->timeout_ns;
    if (!PyArg_ParseTuple(arguments, "O&O&O&", wcpy_to_regions, &tensors, to_filled, &since,
                          wcpy_to_number, &options.version))
        return NULL;
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, object, tensors);
    if (!subscriber)
        return NULL;
    note_failures(self, subscriber);
    wcast_status status = WCPY_BLOCKING(&call, pull(subscriber, tensors, options, &since));
    if (status == WCAST_OK)
        self->step = since.step;
    if (status == WCAST_OK && !holds(self, &since)) {
        const char *meta = wcast_subscriber_meta(subscriber);
        hold(self, since, meta ? wcpy_from_text(meta) : NULL);
    }
    if (!wcpy_leave(&call, status))
        return NULL;
    return Py_BuildValue("KLKK", since.number, since.step, since.channel_id, since.destination);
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
    subscriber_object *self = (subscriber_object *)object;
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

/* Whether a pull would change neither the tensors that hold this version, nor `held`. */
static PyObject *subscriber_is_current(PyObject *self, PyObject *argument) {
    wcast_version version = {0};
    wcpy_call call;
    wcast_subscriber *subscriber =
        to_filled(argument, &version) ? wcpy_enter(&call, self, NULL) : NULL;
    bool is_current = subscriber && holds((subscriber_object *)self, &version) &&
                      wcast_subscriber_is_current(subscriber, &version);
    return subscriber && wcpy_leave(&call, WCAST_OK) ? PyBool_FromLong(is_current) : NULL;
}

static PyObject *subscriber_all_changed(PyObject *self, PyObject *argument) {
    wcast_version since = {0};
    wcpy_call call;
    wcast_subscriber *subscriber =
        to_filled(argument, &since) ? wcpy_enter(&call, self, NULL) : NULL;
    bool all = subscriber && wcast_subscriber_all_changed(subscriber, &since);
    return subscriber && wcpy_leave(&call, WCAST_OK) ? PyBool_FromLong(all) : NULL;
}

static PyObject *subscriber_newest(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_version newest = {0};
    wcpy_call call;
    wcast_subscriber *subscriber = wcpy_enter(&call, self, NULL);
    bool ok =
        subscriber &&
        wcpy_leave(&call, WCPY_BLOCKING(&call, wcast_subscriber_version(subscriber, &newest)));
    return ok ? from_version(newest) : NULL;
}

/* (number, step, channel id, meta) */
static PyObject *get_held(PyObject *object, void *Py_UNUSED(closure)) {
    subscriber_object *self = (subscriber_object *)object;
    note_failures_if_free(self);
    return Py_BuildValue("KLKO", self->held.number, self->held.step, self->held.channel_id,
                         self->meta ? self->meta : Py_None);
}

static int set_held(PyObject *object, PyObject *held, void *Py_UNUSED(closure)) {
    subscriber_object *self = (subscriber_object *)object;
    wcast_version version = {0};
    PyObject *meta = NULL;
    if (!PyArg_Parse(held, "(KLKO)", &version.number, &version.step, &version.channel_id, &meta))
        return -1;
    hold(self, version, Py_NewRef(meta));
    self->step = version.step;
    return 0;
}

static PyObject *get_failed_pulls(PyObject *object, void *Py_UNUSED(closure)) {
    subscriber_object *self = (subscriber_object *)object;
    note_failures_if_free(self);
    return PyLong_FromUnsignedLongLong(self->failed_pulls);
}

static void subscriber_dealloc(PyObject *self) {
    Py_CLEAR(((subscriber_object *)self)->meta);
    destructor base = (destructor)PyType_GetSlot(wcpy_handle_type, Py_tp_dealloc);
    base(self);
}

static PyObject *subscriber_step(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    bool ok = wcpy_enter(&call, self, NULL) && wcpy_leave(&call, WCAST_OK);
    return ok ? PyLong_FromLongLong(((subscriber_object *)self)->step) : NULL;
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
    {"pull", subscriber_pull, METH_VARARGS, NULL},
    {"flush", subscriber_flush, METH_NOARGS, NULL},
    {"check", subscriber_check, METH_O, NULL},
    {"pin", subscriber_pin, METH_O, NULL},
    {"kept", subscriber_kept, METH_NOARGS, NULL},
    {"wait", subscriber_wait, METH_VARARGS, NULL},
    {"follow", subscriber_follow, METH_VARARGS, NULL},
    {"is_current", subscriber_is_current, METH_O, NULL},
    {"all_changed", subscriber_all_changed, METH_O, NULL},
    {"newest", subscriber_newest, METH_NOARGS, NULL},
    {"step", subscriber_step, METH_NOARGS, NULL},
    {"publisher_alive", subscriber_publisher_alive, METH_NOARGS, NULL},
    {"layout", subscriber_layout, METH_NOARGS, NULL},
    {"transport", subscriber_transport, METH_NOARGS, NULL},
    {0},
};
static PyGetSetDef properties[] = {
    {.name = "held", .get = get_held, .set = set_held},
    {.name = "failed_pulls", .get = get_failed_pulls},
    {0},
};
static PyType_Slot slots[] = {
    {Py_tp_dealloc, subscriber_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};
static PyType_Spec spec = {"weightcast._native.Subscriber", sizeof(subscriber_object), 0,
                           WCPY_TYPE_FLAGS, slots};

bool wcpy_add_subscriber(PyObject *module) {
    return wcpy_add_type(module, &spec, wcpy_handle_type, &wcpy_subscriber_type);
}
