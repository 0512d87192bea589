/* The handle behind weightcast.Subscriber. */
#include "objects/subscriber.h"

WCPY_CLOSER(close_subscriber, wcast_subscriber_close)
WCPY_FLUSHER(flush_subscriber, wcast_subscriber_flush)

static PyObject *from_version(const wcast_version *version) {
    return Py_BuildValue("KLK", version->number, version->step, version->channel_id);
}

static PyObject *subscriber_open(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    int subset = 0, resume = 0;
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&O&piO&O&pO&", wcpy_to_text, &name, wcpy_to_text,
                          &options.prefix, wcpy_to_text, &options.role, &subset, &options.device,
                          wcpy_to_timeout, &options.timeout_ns, wcpy_to_timeout, &timeout_ns,
                          &resume, wcpy_to_path, &options.remote))
        return NULL;
    wcpy_enter_joining(&call, name);
    options.subset = subset;
    options.resume = resume;
    options.marks_used = true;
    wcast_subscriber *subscriber = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_subscriber_open(name, &options, &subscriber));
    PyObject *self = wcpy_leave_opened(&call, status, &wcpy_subscriber_class, name, subscriber);
    if (self)
        ((wcpy_subscriber *)self)->timeout_ns = timeout_ns;
    return self;
}

static PyObject *subscriber_check(PyObject *self, PyObject *argument) {
    wcpy_tensors *to = NULL;
    wcpy_call call;
    if (!PyArg_Parse(argument, "O!", wcpy_tensors_class.type, &to) || !wcpy_enter(&call, self, to))
        return NULL;
    call.only_looks = true;
    wcast_status status = WCPY_BLOCKING(
        &call, wcast_subscriber_check_shards(call.object, to->items, to->shards, to->count));
    return wcpy_none_if(wcpy_leave(&call, status));
}

/* (Pin, (number, step, channel id, meta)) */
static PyObject *subscriber_pin(PyObject *object, PyObject *wanted) {
    wcpy_subscriber *self = (wcpy_subscriber *)object;
    uint64_t number = 0;
    wcpy_call call;
    if (!wcpy_to_number(wanted, &number) || !wcpy_enter(&call, object, NULL))
        return NULL;
    const wcast_snapshot *snapshot = NULL;
    wcast_status status = WCPY_BLOCKING(
        &call, wcast_subscriber_snapshot_of(call.object, number, self->timeout_ns, &snapshot));
    if (status != WCAST_OK)
        return wcpy_leave_with(&call, status, NULL);
    self->last_read = snapshot->version;
    PyObject *version = Py_BuildValue("KLKz", snapshot->version.number, snapshot->version.step,
                                      snapshot->version.channel_id, snapshot->meta);
    return wcpy_leave_with(&call, status, Py_BuildValue("NN", wcpy_pin_new(snapshot), version));
}

/* The library allows this during another thread's call. */
static PyObject *subscriber_mark_used(PyObject *self, PyObject *arguments) {
    wcast_version version = {0};
    if (!PyArg_ParseTuple(arguments, "KK", &version.number, &version.channel_id))
        return NULL;
    wcast_subscriber_mark_used(((wcpy_handle *)self)->object, &version);
    Py_RETURN_NONE;
}

static PyObject *subscriber_last_read(PyObject *self, PyObject *Py_UNUSED(none)) {
    return from_version(&((wcpy_subscriber *)self)->last_read);
}

static PyObject *subscriber_kept(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_kept kept = {0};
    wcpy_wait wait = {0};
    while (wcpy_wait_again(&wait, self))
        wait.status = wcast_subscriber_kept(wait.call.object, &kept);
    return wait.ok ? wcpy_from_kept(&kept) : NULL;
}

/* wait(newer_than, timeout) */
static PyObject *subscriber_wait(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    size_t number = 0;
    wcpy_wait wait = {0};
    if (!wcpy_has_arguments(count, 2) || !wcpy_to_timeout(given[1], &wait.left_ns) ||
        (given[0] != Py_None && !wcpy_to_count(given[0], &number)))
        return NULL;
    wcast_version newer_than = {.number = number}, found = {0};
    while (wcpy_wait_again(&wait, self))
        wait.status = wcast_subscriber_wait(
            wait.call.object, given[0] == Py_None ? NULL : &newer_than, wait.left_ns, &found);
    return wait.ok ? PyLong_FromUnsignedLongLong(found.number) : NULL;
}

static PyObject *subscriber_wait_for(PyObject *self, PyObject *arguments) {
    wcast_version wanted = {0};
    wcpy_wait wait = {0};
    if (PyArg_ParseTuple(arguments, "O&KO&", wcpy_to_number, &wanted.number, &wanted.channel_id,
                         wcpy_to_timeout, &wait.left_ns))
        while (wcpy_wait_again(&wait, self))
            wait.status = wcast_subscriber_wait_for(wait.call.object, &wanted, wait.left_ns, NULL);
    return wcpy_none_if(wait.ok);
}

/* Gives the newest version, or None when the loop ends. Its timeout runs from the learner's loss,
 * and its patience from the start of the call. */
static PyObject *subscriber_follow(PyObject *self, PyObject *arguments) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    wcast_version held = {0}, newest = {0};
    wcpy_wait wait = {.left_ns = options.patience_ns};
    int is_copy = 0, sleeps = 0;
    bool more = false;
    if (!PyArg_ParseTuple(arguments, "(KLK)ppO&|O&", &held.number, &held.step, &held.channel_id,
                          &is_copy, &sleeps, wcpy_to_timeout, &options.timeout_ns, wcpy_to_timeout,
                          &wait.left_ns))
        return NULL;
    held.destination = (uint64_t)is_copy; /* the loop asks only whether there is one */
    options.wait = sleeps;
    options.newest = &newest;
    while (wcpy_wait_again(&wait, self)) {
        options.patience_ns = wait.left_ns;
        wait.status = wcast_subscriber_follow(wait.call.object, &held, &options, &more);
    }
    return wait.ok && more ? from_version(&newest) : wcpy_none_if(wait.ok);
}

static PyObject *subscriber_newest(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_version newest = {0};
    wcpy_call call;
    bool ok = WCPY_CALL(&call, self, NULL, wcast_subscriber_version(call.object, &newest));
    return ok ? from_version(&newest) : NULL;
}

/* (number, run, learner, age in seconds or None) */
static PyObject *subscriber_status(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_channel_status status = {0};
    wcpy_call call;
    if (!WCPY_CALL(&call, self, NULL, wcast_subscriber_status(call.object, &status)))
        return NULL;
    return Py_BuildValue("KKsN", status.newest.number, status.newest.channel_id,
                         wcast_learner_state_name(status.learner),
                         status.age_ns < 0
                             ? Py_NewRef(Py_None)
                             : PyFloat_FromDouble((double)status.age_ns / WCAST_SECOND));
}

static void subscriber_dealloc(PyObject *self) {
    Py_CLEAR(((wcpy_subscriber *)self)->meta);
    wcpy_handle_dealloc(self);
}

static PyObject *subscriber_publisher_alive(PyObject *self, PyObject *Py_UNUSED(none)) {
    bool alive = false;
    wcpy_call call;
    bool ok = wcpy_enter(&call, self, NULL) &&
              wcpy_leave(&call, wcast_subscriber_publisher_alive(call.object, &alive));
    return ok ? PyBool_FromLong(alive) : NULL;
}

static PyObject *subscriber_layout(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    const wcast_tensor *tensors = NULL;
    size_t count = 0;
    wcast_status status = wcast_subscriber_tensors(call.object, &tensors, &count);
    return wcpy_leave_with(&call, status, wcpy_from_layout(tensors, count));
}

/* (route, device, reason) */
static PyObject *subscriber_transport(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    wcast_transport transport = {0};
    wcast_status status = WCPY_BLOCKING(&call, wcast_subscriber_transport(call.object, &transport));
    if (status != WCAST_OK)
        return wcpy_leave_with(&call, status, NULL);
    return wcpy_leave_with(&call, status,
                           Py_BuildValue("sNN", wcast_route_name(transport.route),
                                         wcpy_from_device(transport.device),
                                         wcpy_from_text(transport.reason)));
}

static PyMethodDef methods[] = {
    {"open", subscriber_open, METH_VARARGS | METH_STATIC, NULL},
    WCPY_FAST_METHOD("pull", wcpy_destination_pull),
    {"write", wcpy_destination_write, METH_VARARGS, NULL},
    {"begin", wcpy_destination_begin, METH_VARARGS, NULL},
    {"commit", wcpy_destination_commit, METH_O, NULL},
    {"held", wcpy_destination_held, METH_NOARGS, NULL},
    {"inherit", wcpy_destination_inherit, METH_O, NULL},
    {"check", subscriber_check, METH_O, NULL},
    {"pin", subscriber_pin, METH_O, NULL},
    {"kept", subscriber_kept, METH_NOARGS, NULL},
    WCPY_FAST_METHOD("wait", subscriber_wait),
    {"wait_for", subscriber_wait_for, METH_VARARGS, NULL},
    {"mark_used", subscriber_mark_used, METH_VARARGS, NULL},
    {"last_read", subscriber_last_read, METH_NOARGS, NULL},
    {"status", subscriber_status, METH_NOARGS, NULL},
    {"follow", subscriber_follow, METH_VARARGS, NULL},
    {"newest", subscriber_newest, METH_NOARGS, NULL},
    {"publisher_alive", subscriber_publisher_alive, METH_NOARGS, NULL},
    {"layout", subscriber_layout, METH_NOARGS, NULL},
    {"transport", subscriber_transport, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_subscriber_class = {"weightcast._native.Subscriber",
                                    .size_bytes = sizeof(wcpy_subscriber),
                                    .methods = methods,
                                    .dealloc = subscriber_dealloc,
                                    .close = close_subscriber,
                                    .flush = flush_subscriber,
                                    .noun = "subscriber",
                                    .lost = "PublisherLostError",
                                    .failed = wcpy_destination_note_failure};
