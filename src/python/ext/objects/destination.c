/* The version that a subscriber holds, and the writes that change it.
 *
 * Nobody holds a version from before a write starts until `commit` says that it has ended. So an
 * exception at any point leaves a true state, and the next pull copies everything. */
#include "objects/subscriber.h"
#include "tensors/guard.h"

/* Steals `meta`, which may be NULL. */
static void set_version(wcpy_subscriber *self, wcast_version version, PyObject *meta) {
    PyObject *old = self->meta;
    self->holder = WCPY_NOBODY;
    self->version = version;
    self->meta = meta;
    Py_XDECREF(old);
}

static void commit(wcpy_subscriber *self, wcpy_holder holder) {
    if (self->version.number == 0) /* the write has failed since it was queued */
        return;
    self->holder = holder;
    self->last_read = self->version;
}

/* The weights are ready, so the learner may count this reader. */
static void mark_used(const wcpy_subscriber *self) {
    wcast_subscriber_mark_used(self->handle.object, &self->version);
}

static bool is_same(const wcast_version *a, const wcast_version *b) {
    return a->number == b->number && a->channel_id == b->channel_id;
}

/* A copy on a GPU may fail after its pull has returned. A close fails only for such a copy. */
void wcpy_destination_note_failure(PyObject *object) {
    wcpy_subscriber *self = (wcpy_subscriber *)object;
    uint64_t count = self->handle.object ? wcast_subscriber_failed_pulls(self->handle.object)
                                         : self->failed_pulls + 1;
    if (count != self->failed_pulls)
        set_version(self, (wcast_version){0}, NULL);
    self->failed_pulls = count;
}

/* For what must not wait for another thread's call, since that may last for ever. */
static void note_failure_if_free(PyObject *object) {
    const wcpy_handle *handle = (wcpy_handle *)object;
    if (handle->object && handle->users == 0)
        wcpy_destination_note_failure(object);
}

/* These end a pull before it writes anything, or else the library counts a failed pull. */
static bool is_refusal(wcast_status status) {
    return status == WCAST_ERR_MISMATCH || status == WCAST_ERR_NOT_FOUND ||
           status == WCAST_ERR_TIMEOUT || status == WCAST_ERR_PEER_LOST;
}

/* Whether every tensor must be copied, and not only those that changed in the channel. One local
 * write is enough, since it may stand for others that PyTorch does not record: a BatchNorm that
 * trains raises the counter of its batch count, but not those of its statistics.
 *
 * If every tensor has changed anyway, the counters are not read, which would double the time for
 * small tensors. They only rise, so the next pull that does read them still finds the write. */
static int needs_everything(const wcpy_subscriber *self, wcpy_guard *guard, uint64_t number) {
    if (!guard || self->holder != WCPY_OWN ||
        (number == 0 && wcast_subscriber_all_changed(self->handle.object, &self->version)))
        return 1;
    return wcpy_guard_is_written(guard, false);
}

/* Copies version `number`, or with 0 the newest, and gives its number. With a guard the tensors are
 * the subscriber's own weights, and the write is committed. */
static PyObject *write_tensors(PyObject *object, wcpy_tensors *tensors, wcpy_guard *guard,
                               uint64_t number) {
    wcpy_subscriber *self = (wcpy_subscriber *)object;
    wcpy_call call;
    if (!wcpy_enter(&call, object, tensors))
        return NULL;
    call.only_looks = guard != NULL; /* the guard tells PyTorch of this write */
    wcpy_destination_note_failure(object);
    int is_whole = needs_everything(self, guard, number);
    if (is_whole < 0)
        return wcpy_leave_with(&call, WCAST_OK, NULL);

    wcast_pull_options options = {sizeof options, self->timeout_ns, tensors->stream,
                                  number,         tensors->shards,  tensors->streams};
    wcast_version before = self->version;
    wcast_version since = is_whole ? (wcast_version){0} : before;
    wcpy_holder holder = self->holder;
    self->holder = WCPY_NOBODY;
    wcast_status status = WCPY_BLOCKING(
        &call,
        wcpy_flush_if_needed(&call, wcast_subscriber_pull(call.object, tensors->items,
                                                          tensors->count, &options, &since)));
    if (is_refusal(status))
        self->holder = holder;
    if (status == WCAST_OK && is_same(&since, &before)) {
        self->version = since;
    } else if (status == WCAST_OK) {
        const char *meta = wcast_subscriber_meta(call.object);
        set_version(self, since, meta ? wcpy_from_text(meta) : NULL);
    }
    /* This runs Python code, so it is within the call, where a signal handler cannot pull. */
    if (guard && status == WCAST_OK && !PyErr_Occurred() &&
        wcpy_guard_record_pull(guard, since.destination == before.destination)) {
        commit(self, WCPY_OWN);
        mark_used(self);
    }
    return wcpy_leave(&call, status) ? PyLong_FromUnsignedLongLong(since.number) : NULL;
}

/* The held version also counts as the newest if there is none to read, as when it has gone with its
 * learner's GPU memory. The flush reports a failure of the copy that brought it. */
static wcast_status compare_with_newest(wcast_subscriber *subscriber, const wcast_version *held,
                                        bool *is_newest) {
    wcast_version newest = {0};
    wcast_status status = wcast_subscriber_version(subscriber, &newest);
    *is_newest = status == WCAST_OK && (newest.number == 0 || is_same(&newest, held));
    return *is_newest ? wcast_subscriber_flush(subscriber, WCAST_FOREVER) : status;
}

/* Whether a pull of the newest version would have nothing to do; -1 if that raised. Unless it
 * `must_know`, it costs a few loads and says no when in doubt. */
static int is_up_to_date(PyObject *object, wcpy_guard *guard, bool must_know) {
    wcpy_subscriber *self = (wcpy_subscriber *)object;
    wcpy_call call;
    if (!wcpy_enter(&call, object, NULL))
        return -1;
    wcpy_destination_note_failure(object);
    wcast_version held = self->version;
    wcast_status status = WCAST_OK;
    bool is_newest = self->holder == WCPY_OWN && wcast_subscriber_is_current(call.object, &held);
    if (self->holder == WCPY_OWN && !is_newest && must_know)
        status = WCPY_BLOCKING(&call, compare_with_newest(call.object, &held, &is_newest));
    if (!wcpy_leave(&call, status))
        return -1;
    int is_stale = is_newest ? wcpy_guard_is_replaced(guard, false) : 1;
    is_stale = is_stale ? is_stale : wcpy_guard_is_written(guard, true);
    if (!is_stale)
        mark_used(self); /* a forked child has inherited the version, but not its count */
    return is_stale < 0 ? -1 : !is_stale;
}

PyObject *wcpy_destination_pull(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    wcpy_guard *guard = NULL;
    wcpy_tensors *tensors = NULL;
    uint64_t number = 0;
    if (!wcpy_has_arguments(count, 3) || !wcpy_to_instance(given[0], &wcpy_guard_class, &guard) ||
        (given[1] != Py_None && !wcpy_to_instance(given[1], &wcpy_tensors_class, &tensors)) ||
        !wcpy_to_number(given[2], &number))
        return NULL;
    int is_done = number == 0 ? is_up_to_date(self, guard, !tensors) : 0;
    if (is_done)
        return is_done < 0 ? NULL
                           : PyLong_FromUnsignedLongLong(((wcpy_subscriber *)self)->version.number);
    int needs_python = tensors ? wcpy_guard_is_replaced(guard, true) : 1;
    if (needs_python)
        return needs_python < 0 ? NULL : PyLong_FromLong(0);
    return write_tensors(self, tensors, guard, number);
}

PyObject *wcpy_destination_write(PyObject *self, PyObject *arguments) {
    wcpy_tensors *tensors = NULL;
    uint64_t number = 0;
    bool ok = PyArg_ParseTuple(arguments, "O!O&", wcpy_tensors_class.type, &tensors, wcpy_to_number,
                               &number);
    return ok ? write_tensors(self, tensors, NULL, number) : NULL;
}

PyObject *wcpy_destination_begin(PyObject *self, PyObject *arguments) {
    wcast_version version = {0};
    PyObject *meta = NULL;
    if (!PyArg_ParseTuple(arguments, "KLKO", &version.number, &version.step, &version.channel_id,
                          &meta))
        return NULL;
    note_failure_if_free(self);
    set_version((wcpy_subscriber *)self, version, Py_NewRef(meta));
    Py_RETURN_NONE;
}

PyObject *wcpy_destination_commit(PyObject *self, PyObject *is_own) {
    commit((wcpy_subscriber *)self, is_own == Py_True ? WCPY_OWN : WCPY_OTHER);
    mark_used((wcpy_subscriber *)self);
    Py_RETURN_NONE;
}

PyObject *wcpy_destination_held(PyObject *object, PyObject *Py_UNUSED(none)) {
    const wcpy_subscriber *self = (wcpy_subscriber *)object;
    note_failure_if_free(object);
    bool is_held = self->holder != WCPY_NOBODY;
    wcast_version version = is_held ? self->version : (wcast_version){0};
    return Py_BuildValue("KLKO", version.number, version.step, version.channel_id,
                         is_held && self->meta ? self->meta : Py_None);
}

PyObject *wcpy_destination_inherit(PyObject *self, PyObject *parent) {
    const wcpy_subscriber *from = NULL;
    if (!PyArg_Parse(parent, "O!", wcpy_subscriber_class.type, &from))
        return NULL;
    set_version((wcpy_subscriber *)self, from->version, Py_XNewRef(from->meta));
    commit((wcpy_subscriber *)self, from->holder);
    Py_RETURN_NONE;
}
