/* ls, gc and stat, as plain tuples in the order of weightcast._inspect's fields. */
#include "core/extension.h"

static void append_name(const char *name, void *list) {
    if (*(PyObject **)list)
        wcpy_append(list, wcpy_from_text(name));
}

static PyObject *names_from(wcast_status (*each)(wcast_visitor *, void *)) {
    PyObject *names = PyList_New(0);
    if (names && !wcpy_ok(each(append_name, &names)))
        Py_CLEAR(names);
    return names;
}

static PyObject *list_objects(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return names_from(wcast_objects_list);
}

static PyObject *collect_objects(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return names_from(wcast_objects_collect);
}

static PyObject *from_hosts(const wcast_host_stats *each) {
    PyObject *hosts = PyList_New(0);
    for (; hosts && each; each = each->next)
        wcpy_append(&hosts, Py_BuildValue("NKIKNL", wcpy_from_text(each->name), each->version,
                                          each->readers, each->lag, PyBool_FromLong(each->alive),
                                          each->silent_ns));
    return hosts;
}

static PyObject *from_channel(const wcast_channel_stats *channel) {
    if (!channel)
        Py_RETURN_NONE;
    PyObject *readers = PyList_New(0);
    for (const wcast_reader_stats *reader = channel->readers; readers && reader;
         reader = reader->next)
        wcpy_append(&readers, Py_BuildValue("isKKIKN", reader->pid, wcast_route_name(reader->route),
                                            reader->version, reader->lag, reader->pins,
                                            reader->oldest_pinned, wcpy_from_text(reader->role)));
    return Py_BuildValue(
        "KLKIKNKLLdLNNzKsNKN", channel->version, channel->step, channel->tensors, channel->slots,
        channel->slot_bytes, channel->gpu ? wcpy_from_text(channel->gpu) : Py_NewRef(Py_None),
        channel->publishes, channel->publish_ns, channel->slot_wait_ns, channel->publish_rate,
        channel->age_ns, readers, wcpy_from_kept(&channel->kept), channel->meta, channel->run,
        wcast_learner_state_name(channel->learner), PyBool_FromLong(channel->is_pushed),
        channel->pushed_version, from_hosts(channel->hosts));
}

static PyObject *from_reducer(const wcast_reducer_stats *reducer) {
    if (!reducer)
        Py_RETURN_NONE;
    PyObject *workers = PyList_New(0);
    for (const wcast_worker_stats *each = reducer->workers; workers && each; each = each->next)
        wcpy_append(&workers, Py_BuildValue("iN", each->pid, PyBool_FromLong(each->pending)));
    return Py_BuildValue("sIIKN", reducer->reduction, reducer->max_workers, reducer->pending,
                         reducer->folds, workers);
}

static PyObject *from_pool(const wcast_pool_stats *pool) {
    if (!pool)
        Py_RETURN_NONE;
    PyObject *holders = PyList_New(0);
    for (const wcast_holder_stats *each = pool->holders; holders && each; each = each->next)
        wcpy_append(&holders, Py_BuildValue("iI", each->pid, each->sets));
    return Py_BuildValue("IIIIINN", pool->sets, pool->free, pool->held, pool->sent, pool->queued,
                         PyBool_FromLong(pool->shut_down), holders);
}

static PyObject *from_batcher(const wcast_batcher_stats *batcher) {
    if (!batcher)
        Py_RETURN_NONE;
    PyObject *labels = PyList_New(0);
    for (const wcast_label_stats *each = batcher->labels; labels && each; each = each->next)
        wcpy_append(&labels, Py_BuildValue("NIIIIIIL", wcpy_from_text(each->name), each->batch_size,
                                           each->buffers, each->spare_buffers, each->clients,
                                           each->waiting, each->serving, each->longest_wait_ns));
    return Py_BuildValue("iIN", batcher->server_pid, batcher->clients, labels);
}

static PyObject *read_stats(PyObject *Py_UNUSED(module), PyObject *argument) {
    const char *name = NULL;
    const wcast_stats *stats = NULL;
    if (!wcpy_to_text(argument, &name) || !wcpy_ok(wcast_stats_read(name, &stats)))
        return NULL;
    PyObject *fields = Py_BuildValue("NINiKKNNNN", wcpy_from_text(stats->kind), stats->participants,
                                     PyBool_FromLong(stats->owner_alive), stats->owner_pid,
                                     stats->host_bytes, stats->device_bytes,
                                     from_channel(stats->channel), from_reducer(stats->reducer),
                                     from_pool(stats->pool), from_batcher(stats->batcher));
    wcast_stats_free(stats);
    return fields;
}

PyMethodDef wcpy_inspect_functions[] = {
    {"ls", list_objects, METH_NOARGS, "The names of this user's objects, live or not."},
    {"gc", collect_objects, METH_NOARGS, "Removes what killed jobs left, and returns the names."},
    {"stat", read_stats, METH_O, NULL},
    {0},
};
