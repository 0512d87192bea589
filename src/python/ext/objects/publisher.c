/* The handle behind weightcast.Publisher. */
#include "tensors/guard.h"

static PyTypeObject *publisher_type;

static wcast_status close_publisher(void *publisher) {
    return wcast_publisher_close(publisher);
}

static wcast_status abandon_publisher(void *publisher) {
    return wcast_publisher_abandon(publisher);
}

static const wcpy_kind kind = {
    .noun = "publisher", .close = close_publisher, .abandon = abandon_publisher};

/* A rank's part in a sharded learner. Without shards there is none. */
typedef struct sharding {
    const wcast_shard *shards;
    size_t count;
    wcast_group group;
} sharding;

/* None, or (the bytes of a wcast_shard for each tensor, rank, size, id). */
static int to_sharding(PyObject *object, void *out) {
    sharding *part = out;
    Py_ssize_t size_bytes = 0;
    unsigned long long id = 0;
    if (object != Py_None && !PyArg_Parse(object, "(y#IIK)", &part->shards, &size_bytes,
                                          &part->group.rank, &part->group.rank_count, &id))
        return 0;
    part->count = (size_t)size_bytes / sizeof(wcast_shard);
    part->group.id = id;
    return 1;
}

/* ((pattern, dtype name), ...). Whatever comes of it, free the rules with PyMem_Free. */
static int to_dtype_rules(PyObject *object, void *out) {
    wcast_publisher_options *options = out;
    Py_ssize_t count = PyTuple_Size(object);
    wcast_dtype_rule *rules = count < 0 ? NULL : PyMem_Calloc((size_t)count, sizeof *rules);
    bool ok = count >= 0 && (rules || PyErr_NoMemory());
    for (Py_ssize_t i = 0; ok && i < count; i++)
        ok = PyArg_Parse(PyTuple_GetItem(object, i), "(O&O&)", wcpy_to_text, &rules[i].pattern,
                         wcpy_to_dtype, &rules[i].dtype);
    options->dtype_rules = rules;
    options->dtype_rule_count = (size_t)count;
    return ok;
}

static wcast_status create(const char *name, const wcast_tensor *tensors, size_t count,
                           const sharding *part, const wcast_publisher_options *options,
                           wcast_publisher **publisher) {
    if (!part->shards)
        return wcast_publisher_create(name, tensors, count, options, publisher);
    return wcast_publisher_create_sharded(name, tensors, part->count == count ? part->shards : NULL,
                                          count, part->group, options, publisher);
}

/* The weights are Tensors, or a spec's rows. */
static PyObject *publisher_create(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    PyObject *weights = NULL;
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    size_t slots = 0;
    sharding part = {0};
    int resume = 0;
    if (!PyArg_ParseTuple(arguments, "O&OiO&O&d|O&p", wcpy_to_text, &name, &weights,
                          &options.memory, to_dtype_rules, &options, wcpy_to_count, &slots,
                          &options.ema_decay, to_sharding, &part, &resume)) {
        PyMem_Free((void *)options.dtype_rules);
        return NULL;
    }
    options.resume = resume;
    options.slots = slots < UINT32_MAX ? (uint32_t)slots : UINT32_MAX;

    wcpy_tensors *tensors = NULL;
    wcast_tensor *rows = NULL;
    size_t count = 0;
    wcpy_call call;
    PyObject *opened = NULL;
    bool ok = PyTuple_Check(weights) ? (rows = wcpy_read_spec(weights, &count)) != NULL
                                     : wcpy_to_tensors(weights, &tensors);
    if (ok && wcpy_begin(&call, tensors)) {
        wcast_publisher *publisher = NULL;
        wcast_status status = WCPY_BLOCKING(&call, create(name, tensors ? tensors->items : rows,
                                                          tensors ? tensors->count : count, &part,
                                                          &options, &publisher));
        opened = wcpy_leave_opened(&call, status, publisher_type, &kind, name, publisher);
    }
    PyMem_Free(rows);
    PyMem_Free((void *)options.dtype_rules);
    return opened;
}

static PyObject *publisher_attach(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&", wcpy_to_text, &name, wcpy_to_timeout, &timeout_ns) ||
        !wcpy_begin_joining(&call, name))
        return NULL;
    wcast_publisher *publisher = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_publisher_attach(name, timeout_ns, &publisher));
    return wcpy_leave_opened(&call, status, publisher_type, &kind, name, publisher);
}

static wcast_status publish(wcast_publisher *publisher, const wcpy_tensors *tensors,
                            wcast_publish_options *options, uint64_t *version) {
    if (!tensors)
        return wcast_publisher_begin(publisher, options);
    options->stream = tensors->stream;
    options->streams = tensors->streams;
    wcast_status status =
        wcast_publisher_publish(publisher, tensors->items, tensors->count, options, version);
    if (status == WCAST_OK && tensors->must_wait)
        status = wcast_publisher_flush(publisher, WCAST_FOREVER);
    return status;
}

/* The texts of a tuple of names, to be freed with PyMem_Free. */
static const char **list_names(PyObject *tuple, size_t *count) {
    Py_ssize_t size = PyTuple_Size(tuple);
    if (size < 0)
        return NULL;
    const char **names = PyMem_Calloc((size_t)size, sizeof *names);
    if (!names)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; names && i < size; i++) {
        if (!wcpy_to_text(PyTuple_GetItem(tuple, i), &names[i])) {
            PyMem_Free(names);
            return NULL;
        }
    }
    *count = (size_t)size;
    return names;
}

/* With None for the tensors, it begins a streamed publish and gives 0. It also gives 0, having done
 * nothing, if it is passed a guard which finds that something was replaced. */
static PyObject *publisher_publish(PyObject *self, PyObject *arguments) {
    wcpy_tensors *tensors = NULL;
    PyObject *weights = NULL;
    PyObject *only = NULL;
    wcpy_guard *guard = NULL;
    int keep = 0;
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    if (!PyArg_ParseTuple(arguments, "OOO&pO&z|O&", &weights, &only, wcpy_to_int64, &options.step,
                          &keep, wcpy_to_timeout, &options.timeout_ns, &options.meta, wcpy_to_guard,
                          &guard) ||
        (weights != Py_None && !wcpy_to_tensors(weights, &tensors)))
        return NULL;
    int is_replaced = guard ? wcpy_guard_is_replaced(guard) : 0;
    if (is_replaced)
        return is_replaced < 0 ? NULL : PyLong_FromLong(0);
    const char **names = NULL;
    if (only != Py_None && !(names = list_names(only, &options.only_count)))
        return NULL;
    options.only = names;
    options.keep = keep;
    uint64_t version = 0;
    wcpy_call call;
    wcast_publisher *publisher = wcpy_enter(&call, self, tensors);
    bool ok =
        publisher &&
        wcpy_leave(&call, WCPY_BLOCKING(&call, publish(publisher, tensors, &options, &version)));
    PyMem_Free(names);
    return ok ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *publisher_write(PyObject *self, PyObject *weights) {
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    wcast_publisher *publisher =
        wcpy_to_regions(weights, &tensors) ? wcpy_enter(&call, self, tensors) : NULL;
    if (!publisher)
        return NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_publisher_write(publisher, tensors->items, tensors->shards,
                                                   tensors->count, tensors->stream));
    return wcpy_leave(&call, status) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *publisher_commit(PyObject *self, PyObject *Py_UNUSED(none)) {
    uint64_t version = 0;
    wcpy_call call;
    wcast_publisher *publisher = wcpy_enter(&call, self, NULL);
    bool ok = publisher &&
              wcpy_leave(&call, WCPY_BLOCKING(&call, wcast_publisher_commit(publisher, &version)));
    return ok ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *publisher_cancel(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    wcast_publisher *publisher = wcpy_enter(&call, self, NULL);
    bool ok =
        publisher && wcpy_leave(&call, WCPY_BLOCKING(&call, wcast_publisher_cancel(publisher)));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *publisher_withdraw(PyObject *self, PyObject *text) {
    const char *reason = NULL;
    wcpy_call call;
    wcast_publisher *publisher = wcpy_to_text(text, &reason) ? wcpy_enter(&call, self, NULL) : NULL;
    bool ok = publisher &&
              wcpy_leave(&call, WCPY_BLOCKING(&call, wcast_publisher_withdraw(publisher, reason)));
    return ok ? Py_NewRef(Py_None) : NULL;
}

static wcast_status flush(void *publisher, int64_t timeout_ns, void *Py_UNUSED(context)) {
    return wcast_publisher_flush(publisher, timeout_ns);
}

static PyObject *publisher_flush(PyObject *self, PyObject *timeout) {
    int64_t timeout_ns = 0;
    bool ok = wcpy_to_timeout(timeout, &timeout_ns) && wcpy_wait(self, flush, timeout_ns, NULL);
    return ok ? Py_NewRef(Py_None) : NULL;
}

typedef struct audience {
    const char *role;
    size_t count;
} audience;

static wcast_status wait_for_readers(void *publisher, int64_t timeout_ns, void *context) {
    const audience *readers = context;
    return wcast_publisher_wait_for_role(publisher, readers->role, readers->count, timeout_ns);
}

static PyObject *publisher_wait_for_readers(PyObject *self, PyObject *arguments) {
    audience readers = {0};
    int64_t timeout_ns = 0;
    bool ok = PyArg_ParseTuple(arguments, "O&O&O&", wcpy_to_count, &readers.count, wcpy_to_text,
                               &readers.role, wcpy_to_timeout, &timeout_ns) &&
              wcpy_wait(self, wait_for_readers, timeout_ns, &readers);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static wcast_status release(void *publisher, int64_t timeout_ns, void *version) {
    return wcast_publisher_release(publisher, *(uint64_t *)version, timeout_ns);
}

static PyObject *publisher_release(PyObject *self, PyObject *arguments) {
    uint64_t version = 0;
    int64_t timeout_ns = 0;
    bool ok = PyArg_ParseTuple(arguments, "O&O&", wcpy_to_number, &version, wcpy_to_timeout,
                               &timeout_ns) &&
              wcpy_wait(self, release, timeout_ns, &version);
    return ok ? Py_NewRef(Py_None) : NULL;
}

static wcast_status list_kept(void *publisher, int64_t Py_UNUSED(timeout_ns), void *kept) {
    return wcast_publisher_kept(publisher, kept);
}

static PyObject *publisher_kept(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_kept kept = {0};
    return wcpy_wait(self, list_kept, WCAST_FOREVER, &kept) ? wcpy_from_kept(&kept) : NULL;
}

static PyObject *publisher_version(PyObject *self, PyObject *Py_UNUSED(none)) {
    uint64_t version = 0;
    wcpy_call call;
    wcast_publisher *publisher = wcpy_enter(&call, self, NULL);
    bool ok = publisher && wcpy_leave(&call, wcast_publisher_version(publisher, &version));
    return ok ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *publisher_layout(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    wcast_publisher *publisher = wcpy_enter(&call, self, NULL);
    if (!publisher)
        return NULL;
    const wcast_tensor *tensors = NULL;
    size_t count = 0;
    wcast_status status = wcast_publisher_tensors(publisher, &tensors, &count);
    return wcpy_leave_with(&call, status,
                           status == WCAST_OK ? wcpy_from_layout(tensors, count) : NULL);
}

static PyMethodDef methods[] = {
    {"create", publisher_create, METH_VARARGS | METH_STATIC, NULL},
    {"attach", publisher_attach, METH_VARARGS | METH_STATIC, NULL},
    {"publish", publisher_publish, METH_VARARGS, NULL},
    {"write", publisher_write, METH_O, NULL},
    {"commit", publisher_commit, METH_NOARGS, NULL},
    {"cancel", publisher_cancel, METH_NOARGS, NULL},
    {"withdraw", publisher_withdraw, METH_O, NULL},
    {"flush", publisher_flush, METH_O, NULL},
    {"wait_for_readers", publisher_wait_for_readers, METH_VARARGS, NULL},
    {"release", publisher_release, METH_VARARGS, NULL},
    {"kept", publisher_kept, METH_NOARGS, NULL},
    {"version", publisher_version, METH_NOARGS, NULL},
    {"layout", publisher_layout, METH_NOARGS, NULL},
    {0},
};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
static PyType_Spec spec = {"weightcast._native.Publisher", sizeof(wcpy_handle), 0, WCPY_TYPE_FLAGS,
                           slots};

bool wcpy_add_publisher(PyObject *module) {
    return wcpy_add_type(module, &spec, wcpy_handle_type, &publisher_type);
}
