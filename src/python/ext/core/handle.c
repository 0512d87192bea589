/* Guards a library handle, which serves one thread at a time and must not be freed during a call.
 *
 * All state is under the GIL and a thread that must wait polls. Threads seldom meet here, and with
 * no lock there is none for a fork to inherit or for a signal handler to deadlock on. */
#include "core/extension.h"

#include <time.h>

enum { POLL_NS = 100000 };

static unsigned generation = 1;
static _Thread_local wcpy_call *innermost; /* calls nest when a signal handler makes one */

void wcpy_count_fork(void) {
    generation++;
}

unsigned wcpy_generation(void) {
    return generation;
}

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * WCAST_SECOND + now.tv_nsec;
}

/* Lets other threads run. False if a signal handler raised. */
static bool nap(void) {
    PyThreadState *thread = PyEval_SaveThread();
    nanosleep(&(struct timespec){.tv_nsec = POLL_NS}, NULL);
    PyEval_RestoreThread(thread);
    return PyErr_CheckSignals() == 0;
}

/* Once Python has begun to shut down, daemon threads never get the GIL again, so a call that one of
 * them is in never ends. */
static bool is_stuck(const wcpy_handle *handle) {
    return handle->users > 0 && !Py_IsInitialized();
}

static bool is_used_by_this_thread(const wcpy_handle *handle) {
    for (const wcpy_call *call = innermost; call; call = call->outer)
        if (call->handle == handle)
            return true;
    return false;
}

static bool refuse(const wcpy_handle *handle, const char *error, const char *reason) {
    wcpy_raise(error, "%s %R %s", handle->kind->noun, handle->name, reason);
    return false;
}

static bool is_usable(const wcpy_handle *handle) {
    if (handle->closing)
        return refuse(handle, "ClosedError", "is closed");
    if (handle->generation != generation)
        return refuse(handle, "Error", "belongs to the parent of this forked process");
    return true;
}

static bool wait_until_unused(wcpy_handle *handle) {
    if (is_used_by_this_thread(handle))
        return refuse(handle, "InvalidError",
                      "is in a call on this thread: a signal handler may only close it");
    if (is_stuck(handle))
        return refuse(handle, "ClosedError", "was in a daemon thread's call when Python shut down");
    bool ok = true;
    handle->waiters++;
    do
        ok = nap() && is_usable(handle);
    while (ok && handle->users > 0);
    handle->waiters--;
    return ok;
}

static wcast_status close_or_abandon(const wcpy_class *kind, void *object, bool finished) {
    return (finished || !kind->abandon ? kind->close : kind->abandon)(object);
}

static wcast_status close_object(wcpy_handle *handle) {
    void *object = handle->object;
    handle->object = NULL;
    if (!object || handle->generation != generation)
        return WCAST_OK;
    /* A close must run to its end, even inside the handler of a signal that interrupted a wait.
     * Only the wait for a remote may be ended, and only by an exception that comes during it. */
    bool is_firm = !handle->pushes || PyErr_Occurred();
    wcpy_call call = {handle, object, .outer = innermost, .closes = true};
    innermost = &call;
    wcpy_block(&call);
    if (is_firm)
        wcast_set_interrupt_check(NULL, NULL);
    wcast_status status =
        wcpy_unblock(&call, close_or_abandon(handle->kind, object, handle->finished));
    innermost = call.outer;
    return status;
}

static bool add_user(wcpy_handle *handle) {
    /* A new call also waits while others do, or a thread in a tight loop would starve them. */
    bool is_wanted = handle->users > 0 || handle->waiters > 0;
    bool ok =
        is_usable(handle) && (!is_wanted || handle->kind->concurrent || wait_until_unused(handle));
    handle->users += ok;
    return ok;
}

/* If this is inlined, gcc 12 warns that `innermost` dangles, though wcpy_leave always resets it. */
__attribute__((noinline)) bool wcpy_enter(wcpy_call *call, PyObject *self, wcpy_tensors *tensors) {
    wcpy_handle *handle = (wcpy_handle *)self;
    if (handle && !add_user(handle))
        return false;
    *call = (wcpy_call){handle, handle ? handle->object : NULL, .outer = innermost};
    innermost = call;
    if (tensors && !wcpy_tensors_borrow(tensors))
        return wcpy_leave(call, WCAST_OK); /* false, for the pending exception */
    call->tensors = tensors;
    return true;
}

void wcpy_enter_joining(wcpy_call *call, const char *name) {
    wcpy_enter(call, NULL, NULL);
    call->awaited = name;
    call->started_ns = now_ns();
}

/* Raises the exception for a failed status, and returns whether the status is a success. */
static bool report(wcpy_handle *handle, wcast_status status) {
    if (status != WCAST_OK && handle && handle->kind->failed)
        handle->kind->failed((PyObject *)handle);
    if (status == WCAST_OK || !handle || PyErr_Occurred())
        return wcpy_ok(status);
    if (status == WCAST_ERR_INTERRUPTED && handle->closing)
        return refuse(handle, "ClosedError", "was closed during the call");
    if (status == WCAST_ERR_PEER_LOST && handle->kind->lost)
        wcpy_raise_lost(handle->kind->lost);
    return wcpy_ok(status);
}

bool wcpy_leave(wcpy_call *call, wcast_status status) {
    wcpy_handle *handle = call->handle;
    /* A handler may have raised during a wait that then succeeded after all. */
    bool ok = report(handle, status) && !PyErr_Occurred();
    if (call->tensors)
        ok = wcpy_tensors_return(call->tensors, ok && !call->only_looks) && ok;
    if (handle && handle->closing && handle->users == 1) {
        status = close_object(handle);
        ok = ok && report(handle, status) && !PyErr_Occurred();
    }
    if (handle)
        handle->users--;
    innermost = call->outer;
    return ok;
}

PyObject *wcpy_leave_with(wcpy_call *call, wcast_status status, PyObject *result) {
    if (!wcpy_leave(call, status))
        Py_CLEAR(result);
    return result;
}

/* False if the Python function raised, as it does when Ctrl-C comes while it runs. */
static bool warn_if_overdue(wcpy_call *call) {
    double seconds = (double)(now_ns() - call->started_ns) / WCAST_SECOND;
    PyObject *warn = wcpy_import("weightcast._waiting", "warn_if_overdue");
    PyObject *warned = warn ? PyObject_CallFunction(warn, "sd", call->awaited, seconds) : NULL;
    if (warned == Py_True)
        call->awaited = NULL;
    Py_XDECREF(warned);
    Py_XDECREF(warn);
    return !PyErr_Occurred();
}

static bool passes_check(const wcpy_call *call) {
    Py_XDECREF(PyObject_CallNoArgs(call->check));
    return !PyErr_Occurred();
}

/* The library calls this between the sleeps of a wait, without the GIL. */
static bool should_stop(void *context) {
    wcpy_call *call = context;
    PyEval_RestoreThread(call->thread);
    bool stop = PyErr_Occurred() || PyErr_CheckSignals() < 0 ||
                (call->awaited && !warn_if_overdue(call)) || (call->check && !passes_check(call));
    if (call->handle && !call->closes)
        stop |= call->handle->closing || (call->yields && call->handle->waiters > 0);
    wcpy_block(call); /* sets the check anew: a handler's own calls have removed it */
    return stop;
}

void wcpy_block(wcpy_call *call) {
    wcast_set_interrupt_check(should_stop, call);
    call->thread = PyEval_SaveThread();
}

wcast_status wcpy_unblock(wcpy_call *call, wcast_status status) {
    PyEval_RestoreThread(call->thread);
    wcast_set_interrupt_check(NULL, NULL);
    return status;
}

wcast_status wcpy_flush_if_needed(const wcpy_call *call, wcast_status status) {
    bool must_wait = status == WCAST_OK && call->tensors->must_wait;
    return must_wait ? call->handle->kind->flush(call->object, WCAST_FOREVER) : status;
}

bool wcpy_wait_again(wcpy_wait *wait, PyObject *self) {
    wcpy_call *call = &wait->call;
    if (!call->handle) {
        wait->deadline_ns = now_ns() + wait->left_ns;
    } else {
        bool has_yielded =
            wcpy_unblock(call, wait->status) == WCAST_ERR_INTERRUPTED && !call->handle->closing;
        bool ok = wcpy_leave(call, has_yielded ? WCAST_OK : wait->status);
        wait->ok = ok && !has_yielded;
        if (!ok || !has_yielded)
            return false;
        int64_t left_ns = wait->deadline_ns - now_ns();
        if (wait->left_ns > 0)
            wait->left_ns = left_ns > 0 ? left_ns : 0;
    }
    if (!wcpy_enter(call, self, NULL))
        return false;
    call->yields = true;
    wcpy_block(call);
    return true;
}

static PyObject *handle_flush(PyObject *self, PyObject *timeout) {
    const wcpy_class *kind = ((wcpy_handle *)self)->kind;
    wcpy_wait wait = {0};
    if (!kind->flush)
        return wcpy_raise("InvalidError", "a %s has nothing to flush", kind->noun);
    if (wcpy_to_timeout(timeout, &wait.left_ns))
        while (wcpy_wait_again(&wait, self))
            wait.status = kind->flush(wait.call.object, wait.left_ns);
    return wcpy_none_if(wait.ok);
}

/* Calls in progress see `closing` and end, and the last of them closes the object. */
static PyObject *handle_abandon(PyObject *self, PyObject *Py_UNUSED(none)) {
    wcpy_handle *handle = (wcpy_handle *)self;
    handle->closing = true;
    if (is_used_by_this_thread(handle) || is_stuck(handle))
        Py_RETURN_NONE;
    while (handle->users > 0 && handle->generation == generation)
        if (!nap())
            return NULL;
    handle->users++; /* so that a second close returns no sooner than this one */
    wcast_status status = close_object(handle);
    handle->users--;
    return wcpy_none_if(report(handle, status) && !PyErr_Occurred());
}

static PyObject *handle_close(PyObject *self, PyObject *none) {
    wcpy_handle *handle = (wcpy_handle *)self;
    handle->finished |= !handle->closing;
    return handle_abandon(self, none);
}

static PyObject *handle_require_open(PyObject *self, PyObject *Py_UNUSED(none)) {
    const wcpy_handle *handle = (wcpy_handle *)self;
    return wcpy_none_if(!handle->closing || is_usable(handle));
}

void wcpy_handle_dealloc(PyObject *self) {
    wcpy_handle *handle = (wcpy_handle *)self;
    /* A destructor cannot raise, yet a warning during the close runs Python code. */
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    handle->pushes = false;
    close_object(handle);
    PyErr_Restore(type, value, traceback);
    Py_XDECREF(handle->name);
    wcpy_free(self);
}

PyObject *wcpy_leave_opened(wcpy_call *call, wcast_status status, const wcpy_class *kind,
                            const char *name, void *object) {
    PyObject *text = wcpy_leave(call, status) ? wcpy_from_text(name) : NULL;
    wcpy_handle *handle = text ? (wcpy_handle *)PyType_GenericAlloc(kind->type, 0) : NULL;
    if (handle) {
        *handle = (wcpy_handle){handle->ob_base, kind, object, text, .generation = generation};
        return (PyObject *)handle;
    }
    Py_XDECREF(text);
    if (status == WCAST_OK)
        close_or_abandon(kind, object, false);
    return NULL;
}

static PyMethodDef methods[] = {
    {"close", handle_close, METH_NOARGS, NULL},
    {"abandon", handle_abandon, METH_NOARGS, NULL},
    {"flush", handle_flush, METH_O, NULL},
    {"require_open", handle_require_open, METH_NOARGS, NULL},
    {0},
};
static PyMemberDef members[] = {{"closed", T_BOOL, offsetof(wcpy_handle, closing), READONLY, NULL},
                                {0}};
wcpy_class wcpy_handle_class = {"weightcast._native.Handle", .size_bytes = sizeof(wcpy_handle),
                                .methods = methods, .members = members,
                                .dealloc = wcpy_handle_dealloc};
