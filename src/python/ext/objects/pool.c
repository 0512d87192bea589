/* The handle behind weightcast.Pool, and Hold, which releases its set when its views are gone. */
#include "core/extension.h"

typedef struct hold_object {
    PyObject ob_base;
    const wcast_buffer_set *set;
    unsigned generation;
} hold_object;

static PyObject *hold_new(const wcast_buffer_set *set) {
    hold_object *self = (hold_object *)PyType_GenericAlloc(wcpy_hold_class.type, 0);
    if (!self) {
        wcast_buffer_set_release(set);
        return NULL;
    }
    self->set = set;
    self->generation = wcpy_generation();
    return (PyObject *)self;
}

static const wcast_buffer_set *set_of(PyObject *hold) {
    return ((hold_object *)hold)->set;
}

static void hold_dealloc(PyObject *self) {
    wcast_buffer_set_release(set_of(self));
    wcpy_free(self);
}

static PyObject *hold_views(PyObject *self, PyObject *Py_UNUSED(none)) {
    if (((hold_object *)self)->generation != wcpy_generation())
        return wcpy_raise("Error", "the set belongs to the parent of this forked process");
    return wcpy_views_new(set_of(self)->tensors, set_of(self)->count, false, self);
}

static PyObject *hold_send(PyObject *self, PyObject *Py_UNUSED(none)) {
    uint64_t ticket = 0;
    bool ok = wcpy_ok(wcast_buffer_set_send(set_of(self), &ticket));
    return ok ? PyLong_FromUnsignedLongLong(ticket) : NULL;
}

static PyObject *hold_put(PyObject *self, PyObject *Py_UNUSED(none)) {
    return wcpy_none_if(wcpy_ok(wcast_buffer_set_put(set_of(self))));
}

static PyObject *hold_write(PyObject *self, PyObject *argument) {
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    return wcpy_none_if(wcpy_to_tensors(argument, &tensors) &&
                        WCPY_CALL(&call, NULL, tensors,
                                  wcast_buffer_set_write(set_of(self), tensors->items,
                                                         tensors->count, tensors->stream)));
}

static wcast_status upload(const wcast_buffer_set *set, const wcpy_tensors *tensors) {
    wcast_status status =
        wcast_buffer_set_upload(set, tensors->items, tensors->count, tensors->stream);
    return status == WCAST_OK && tensors->must_wait ? wcast_buffer_set_flush(set, WCAST_FOREVER)
                                                    : status;
}

static PyObject *hold_upload(PyObject *self, PyObject *argument) {
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    return wcpy_none_if(wcpy_to_tensors(argument, &tensors) &&
                        WCPY_CALL(&call, NULL, tensors, upload(set_of(self), tensors)));
}

static PyObject *hold_index(PyObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(set_of(self)->index);
}

WCPY_CLOSER(close_pool, wcast_pool_close)
WCPY_CLOSER(abandon_pool, wcast_pool_abandon)

static PyObject *pool_create(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    wcpy_tensors *spec = NULL;
    wcast_pool_options options = WCAST_POOL_OPTIONS_INIT;
    int spills = false;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&O&O&|p", wcpy_to_text, &name, wcpy_to_tensors, &spec,
                          wcpy_to_uint32, &options.sets, wcpy_to_timeout, &options.expiry_ns,
                          &spills) ||
        !wcpy_enter(&call, NULL, spec))
        return NULL;
    options.spills = spills;
    wcast_pool *pool = NULL;
    wcast_status status =
        WCPY_BLOCKING(&call, wcast_pool_create(name, spec->items, spec->count, &options, &pool));
    return wcpy_leave_opened(&call, status, &wcpy_pool_class, name, pool);
}

static PyObject *pool_attach(PyObject *Py_UNUSED(type), PyObject *arguments) {
    const char *name = NULL;
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!PyArg_ParseTuple(arguments, "O&O&", wcpy_to_text, &name, wcpy_to_timeout, &timeout_ns))
        return NULL;
    wcpy_enter_joining(&call, name);
    wcast_pool *pool = NULL;
    wcast_status status = WCPY_BLOCKING(&call, wcast_pool_attach(name, timeout_ns, &pool));
    return wcpy_leave_opened(&call, status, &wcpy_pool_class, name, pool);
}

static PyObject *wait_for_set(PyObject *self, PyObject *timeout,
                              wcast_status (*take)(wcast_pool *, int64_t,
                                                   const wcast_buffer_set **)) {
    int64_t timeout_ns = 0;
    wcpy_call call;
    if (!wcpy_to_timeout(timeout, &timeout_ns) || !wcpy_enter(&call, self, NULL))
        return NULL;
    const wcast_buffer_set *set = NULL;
    wcast_status status = WCPY_BLOCKING(&call, take(call.object, timeout_ns, &set));
    return wcpy_leave_with(&call, status, set ? hold_new(set) : NULL);
}

static PyObject *pool_acquire(PyObject *self, PyObject *timeout) {
    return wait_for_set(self, timeout, wcast_pool_acquire);
}

static PyObject *pool_get(PyObject *self, PyObject *timeout) {
    return wait_for_set(self, timeout, wcast_pool_get);
}

static int to_ticket(PyObject *object, void *ticket) {
    PyObject *number = PyNumber_Index(object);
    *(uint64_t *)ticket = number ? PyLong_AsUnsignedLongLong(number) : 0;
    Py_XDECREF(number);
    if (!PyErr_Occurred())
        return 1;
    PyErr_Clear();
    wcpy_raise("InvalidError", "a ticket is the int that send() gave, not %R", object);
    return 0;
}

static PyObject *pool_redeem(PyObject *self, PyObject *argument) {
    uint64_t ticket = 0;
    wcpy_call call;
    if (!to_ticket(argument, &ticket) || !wcpy_enter(&call, self, NULL))
        return NULL;
    const wcast_buffer_set *set = NULL;
    wcast_status status = wcast_pool_redeem(call.object, ticket, &set);
    return wcpy_leave_with(&call, status, set ? hold_new(set) : NULL);
}

static PyObject *pool_recover(PyObject *self, PyObject *arguments) {
    uint64_t ticket = 0;
    wcpy_tensors *tensors = NULL;
    wcpy_call call;
    return wcpy_none_if(
        PyArg_ParseTuple(arguments, "O&O&", to_ticket, &ticket, wcpy_to_tensors, &tensors) &&
        WCPY_CALL(&call, self, tensors,
                  wcast_pool_recover(call.object, ticket, tensors->items, tensors->count,
                                     tensors->stream)));
}

static PyObject *pool_pin(PyObject *self, PyObject *arguments) {
    wcast_device device = WCAST_HOST;
    wcpy_call call;
    return wcpy_none_if(PyArg_ParseTuple(arguments, "i", &device) &&
                        WCPY_CALL(&call, self, NULL, wcast_pool_pin(call.object, device)));
}

static PyObject *pool_shutdown(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    return wcpy_none_if(WCPY_CALL(&call, self, NULL, wcast_pool_shutdown(call.object)));
}

static PyObject *pool_describe(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_call call;
    if (!wcpy_enter(&call, self, NULL))
        return NULL;
    wcast_pool_info info = {0};
    wcast_status status = wcast_pool_describe(call.object, &info);
    return wcpy_leave_with(&call, status,
                           Py_BuildValue("KIN", (unsigned long long)info.id, info.sets,
                                         wcpy_from_layout(info.tensors, info.count)));
}

static PyMethodDef hold_methods[] = {
    {"views", hold_views, METH_NOARGS, NULL}, {"put", hold_put, METH_NOARGS, NULL},
    {"write", hold_write, METH_O, NULL},      {"send", hold_send, METH_NOARGS, NULL},
    {"upload", hold_upload, METH_O, NULL},    {0},
};
static PyGetSetDef hold_properties[] = {{.name = "index", .get = hold_index}, {0}};
wcpy_class wcpy_hold_class = {"weightcast._native.Hold", .size_bytes = sizeof(hold_object),
                              .methods = hold_methods, .properties = hold_properties,
                              .dealloc = hold_dealloc};

static PyMethodDef methods[] = {
    {"create", pool_create, METH_VARARGS | METH_STATIC, NULL},
    {"attach", pool_attach, METH_VARARGS | METH_STATIC, NULL},
    {"acquire", pool_acquire, METH_O, NULL},
    {"get", pool_get, METH_O, NULL},
    {"redeem", pool_redeem, METH_O, NULL},
    {"recover", pool_recover, METH_VARARGS, NULL},
    {"pin", pool_pin, METH_VARARGS, NULL},
    {"shutdown", pool_shutdown, METH_NOARGS, NULL},
    {"describe", pool_describe, METH_NOARGS, NULL},
    {0},
};
wcpy_class wcpy_pool_class = {"weightcast._native.Pool", .methods = methods, .close = close_pool,
                              .abandon = abandon_pool,   .noun = "pool",     .concurrent = true};
