/* The handle behind weightcast.Publisher. */
#include "tensors/guard.h"

WCPY_CLOSER(close_publisher, wcast_publisher_close)
WCPY_CLOSER(abandon_publisher, wcast_publisher_abandon)
WCPY_FLUSHER(flush_publisher, wcast_publisher_flush)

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

/* A rank of a sharded learner also gives a wcast_shard for each tensor, its wcast_group, and a
 * function that is called while it waits for the others. */
static PyObject *publisher_create(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcpy_tensors *from = NULL;
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    const wcast_shard *shards = NULL;
    Py_ssize_t shard_bytes = 0;
    wcast_group group = {0};
    wcast_remote_options remote = WCAST_REMOTE_OPTIONS_INIT;
    size_t slots = 0;
    int resume = 0, keeps_all = 0;
    wcpy_call call;
    PyObject *check = NULL, *opened = NULL;
    if (PyArg_ParseTuple(arguments, "O&O&iO&O&dpO&p|y#IIKO", wcpy_to_text, &name, wcpy_to_tensors,
                         &from, &options.memory, to_dtype_rules, &options, wcpy_to_count, &slots,
                         &options.ema_decay, &resume, wcpy_to_path, &options.remote, &keeps_all,
                         &shards, &shard_bytes, &group.rank, &group.rank_count, &group.id,
                         &check) &&
        wcpy_enter(&call, NULL, from)) {
        call.check = check;
        options.resume = resume;
        remote.keeps_all = keeps_all;
        options.remote_options = &remote;
        options.slots = slots < UINT32_MAX ? (uint32_t)slots : UINT32_MAX;
        shards = (size_t)shard_bytes == from->count * sizeof *shards ? shards : NULL;
        wcast_publisher *publisher = NULL;
        wcast_status status = WCPY_BLOCKING(
            &call,
            group.rank_count
                ? wcast_publisher_create_sharded(name, from->items, shards, from->count, group,
                                                 &options, &publisher)
                : wcast_publisher_create(name, from->items, from->count, &options, &publisher));
        opened = wcpy_leave_opened(&call, status, &wcpy_publisher_class, name, publisher);
    }
    if (opened)
        ((wcpy_handle *)opened)->pushes = options.remote != NULL;
    PyMem_Free((void *)options.dtype_rules);
    return opened;
}

static PyObject *publisher_attach(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    int64_t timeout_ns = 0;
    int observes = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&p", wcpy_to_text, &name, wcpy_to_timeout, &timeout_ns,
                          &observes))
        return NULL;
    wcpy_enter_joining(&call, name);
    wcast_publisher *publisher = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, (observes ? wcast_publisher_observe
                                       : wcast_publisher_attach)(name, timeout_ns, &publisher));
    return wcpy_leave_opened(&call, status, &wcpy_publisher_class, name, publisher);
}

static wcast_status publish(const wcpy_call *call, wcast_publish_options *options,
                            uint64_t *version) {
    const wcpy_tensors *tensors = call->tensors;
    if (!tensors)
        return wcast_publisher_begin(call->object, options);
    options->stream = tensors->stream;
    options->streams = tensors->streams;
    return wcpy_flush_if_needed(call, wcast_publisher_publish(call->object, tensors->items,
                                                              tensors->count, options, version));
}

/* publish(tensors, only, step, keep, timeout, meta, guard). With None for the tensors, it begins a
 * streamed publish and gives 0. It also gives 0, having done nothing, if the guard is not None and
 * finds that something was replaced. */
static PyObject *publisher_publish(PyObject *self, PyObject *const *given, Py_ssize_t count) {
    wcpy_tensors *tensors = NULL;
    wcpy_names only = {0};
    wcpy_guard *guard = NULL;
    int keep = 0, is_replaced = 0;
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    bool ok = wcpy_has_arguments(count, 7) &&
              (given[0] == Py_None || wcpy_to_tensors(given[0], &tensors)) &&
              wcpy_to_names(given[1], &only) && wcpy_to_int64(given[2], &options.step) &&
              (keep = PyObject_IsTrue(given[3])) >= 0 &&
              wcpy_to_timeout(given[4], &options.timeout_ns) &&
              (given[5] == Py_None || wcpy_to_text(given[5], &options.meta)) &&
              (given[6] == Py_None || wcpy_to_instance(given[6], &wcpy_guard_class, &guard)) &&
              (!guard || (is_replaced = wcpy_guard_is_replaced(guard, true)) >= 0);
    options.only = only.at;
    options.only_count = only.count;
    options.keep = keep;
    uint64_t version = 0;
    wcpy_call call;
    ok = ok && (is_replaced || WCPY_CALL(&call, self, tensors, publish(&call, &options, &version)));
    PyMem_Free((void *)only.at);
    return ok ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *publisher_write(PyObject *self, PyObject *weights) {
    wcpy_tensors *from = NULL;
    wcpy_call call;
    return wcpy_none_if(wcpy_to_instance(weights, &wcpy_tensors_class, &from) &&
                        WCPY_CALL(&call, self, from,
                                  wcast_publisher_write(call.object, from->items, from->shards,
                                                        from->count, from->stream)));
}

static PyObject *publisher_commit(PyObject *self, PyObject *Py_UNUSED(none)) {
    uint64_t version = 0;
    wcpy_call call;
    bool ok = WCPY_CALL(&call, self, NULL, wcast_publisher_commit(call.object, &version));
    return ok ? PyLong_FromUnsignedLongLong(version) : NULL;
}

static PyObject *publisher_cancel(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    return wcpy_none_if(WCPY_CALL(&call, self, NULL, wcast_publisher_cancel(call.object)));
}

static PyObject *publisher_withdraw(PyObject *self, PyObject *text) {
    const char *reason = NULL;
    wcpy_call call;
    return wcpy_none_if(
        wcpy_to_text(text, &reason) &&
        WCPY_CALL(&call, self, NULL, wcast_publisher_withdraw(call.object, reason)));
}

static PyObject *publisher_wait_for_readers(PyObject *self, PyObject *arguments) {
    const char *role = NULL;
    size_t count = 0;
    wcpy_wait wait = {0};
    if (PyArg_ParseTuple(arguments, "O&O&O&", wcpy_to_count, &count, wcpy_to_text, &role,
                         wcpy_to_timeout, &wait.left_ns))
        while (wcpy_wait_again(&wait, self))
            wait.status =
                wcast_publisher_wait_for_role(wait.call.object, role, count, wait.left_ns);
    return wcpy_none_if(wait.ok);
}

static PyObject *publisher_release(PyObject *self, PyObject *arguments) {
    uint64_t version = 0;
    wcpy_wait wait = {0};
    if (PyArg_ParseTuple(arguments, "O&O&", wcpy_to_number, &version, wcpy_to_timeout,
                         &wait.left_ns))
        while (wcpy_wait_again(&wait, self))
            wait.status = wcast_publisher_release(wait.call.object, version, wait.left_ns);
    return wcpy_none_if(wait.ok);
}

static PyObject *publisher_kept(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcast_kept kept = {0};
    wcpy_wait wait = {0};
    while (wcpy_wait_again(&wait, self))
        wait.status = wcast_publisher_kept(wait.call.object, &kept);
    return wait.ok ? wcpy_from_kept(&kept) : NULL;
}

static PyObject *publisher_version(PyObject *self, PyObject *Py_UNUSED(none)) {
    uint64_t version = 0;
    wcpy_call call;
    bool ok = wcpy_enter(&call, self, NULL) &&
              wcpy_leave(&call, wcast_publisher_version(call.object, &version));
    return ok ? PyLong_FromUnsignedLongLong(version) : NULL;
}

/* It only loads a word, so it need not wait for its turn. It gives 0 once the handle is closed. */
static PyObject *publisher_run(PyObject *self, PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLongLong(wcast_publisher_run(((wcpy_handle *)self)->object));
}

static PyObject *publisher_layout(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    const wcast_tensor *tensors = NULL;
    size_t count = 0;
    wcast_status status = wcast_publisher_tensors(call.object, &tensors, &count);
    return wcpy_leave_with(&call, status, wcpy_from_layout(tensors, count));
}

static PyMethodDef methods[] = {
    {"create", publisher_create, METH_VARARGS | METH_STATIC, NULL},
    {"attach", publisher_attach, METH_VARARGS | METH_STATIC, NULL},
    WCPY_FAST_METHOD("publish", publisher_publish),
    {"write", publisher_write, METH_O, NULL},
    {"commit", publisher_commit, METH_NOARGS, NULL},
    {"cancel", publisher_cancel, METH_NOARGS, NULL},
    {"withdraw", publisher_withdraw, METH_O, NULL},
    {"wait_for_readers", publisher_wait_for_readers, METH_VARARGS, NULL},
    {"release", publisher_release, METH_VARARGS, NULL},
    {"kept", publisher_kept, METH_NOARGS, NULL},
    {"version", publisher_version, METH_NOARGS, NULL},
    {"run", publisher_run, METH_NOARGS, NULL},
    {"layout", publisher_layout, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_publisher_class = {"weightcast._native.Publisher", .methods = methods,
                                   .close = close_publisher,       .abandon = abandon_publisher,
                                   .flush = flush_publisher,       .noun = "publisher"};
