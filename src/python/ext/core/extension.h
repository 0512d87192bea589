/* What the objects of the extension module share. Functions here need the GIL, and those that
 * return false or NULL have raised.
 *
 * A method that calls the library reads:
 *
 *     wcpy_call call;
 *     return wcpy_none_if(WCPY_CALL(&call, self, tensors, wcast_thing_verb(call.object, ...)));
 */
#ifndef WCPY_EXTENSION_H
#define WCPY_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include <weightcast/weightcast.h>

/* The headers of Python 3.12 take None for immortal even under an older limited API. A wheel that
 * was built with them would free None on 3.10 and 3.11. */
#undef Py_RETURN_NONE
#define Py_RETURN_NONE return Py_NewRef(Py_None)

/* module.c */

/* A type of the module. Any field but the name may be left out. */
typedef struct wcpy_class {
    const char *name, *doc;
    size_t size_bytes;
    PyMethodDef *methods, *functions; /* the functions go into the module itself */
    PyGetSetDef *properties;
    PyMemberDef *members;
    newfunc new; /* without it, only C code makes such objects */
    destructor dealloc;
    traverseproc traverse;
    reprfunc repr;

    /* A class with a `close` is a handle. Its struct begins with a wcpy_handle, and it inherits
     * close(), abandon(), flush(), a destructor and that size. */
    wcast_status (*close)(void *object);
    wcast_status (*abandon)(void *object); /* for any end but close(), if that differs */
    wcast_status (*flush)(void *object, int64_t timeout_ns);
    const char *noun; /* what messages call the object */
    const char *lost; /* the error class for WCAST_ERR_PEER_LOST, if it is not PeerLostError */
    bool concurrent;  /* the library lets several threads use one handle at once */
    void (*failed)(PyObject *self); /* is told of each failed call, a close included */

    PyTypeObject *type; /* set when the module is loaded */
} wcpy_class;

extern wcpy_class wcpy_handle_class, wcpy_tensors_class, wcpy_guard_class, wcpy_view_class,
    wcpy_pin_class, wcpy_window_class, wcpy_publisher_class, wcpy_subscriber_class,
    wcpy_reducer_class, wcpy_mean_std_class, wcpy_relay_class, wcpy_pool_class, wcpy_hold_class,
    wcpy_batcher_class, wcpy_batch_class, wcpy_fetcher_class, wcpy_watcher_class;
extern PyMethodDef wcpy_inspect_functions[], wcpy_checkpoint_functions[];

/* These define `name` as the library's function, but with a void pointer for the object. */
#define WCPY_CLOSER(name, function)                                                                \
    static wcast_status name(void *object) {                                                       \
        return function(object);                                                                   \
    }
#define WCPY_FLUSHER(name, function)                                                               \
    static wcast_status name(void *object, int64_t timeout_ns) {                                   \
        return function(object, timeout_ns);                                                       \
    }

/* What the extension takes from the package, and the names that it asks tensors for. */
extern struct wcpy_python {
    PyObject *classify, *export, *view_as_array, *announcers, *watch_storages;
    PyObject *version_counter, *data_ptr, *is_neg, *is_conj, *storage_offset;
} wcpy_python;

/* As `from module import name`. */
PyObject *wcpy_import(const char *module, const char *name);

/* The end of every destructor. */
void wcpy_free(PyObject *self);

/* errors.c */

/* Raises the class of that name in weightcast._errors, and returns NULL. The format is that of
 * PyUnicode_FromFormat. */
PyObject *wcpy_raise(const char *error, const char *format, ...);

/* Raises PeerLostError or a subclass for the library's last failure, with its `finished`. */
void wcpy_raise_lost(const char *error);

/* True for WCAST_OK. Else raises the status's class with the library's message, unless an
 * exception, such as a signal handler's, is already on its way. */
bool wcpy_ok(wcast_status status);

/* Clears a pending exception and returns true. One that is no Exception, such as KeyboardInterrupt,
 * stays pending and gives false. */
bool wcpy_forgive(void);

/* values.c: "O&" converters, which return 1 or raise and return 0, and their inverses. */

int wcpy_to_text(PyObject *object, void *text);       /* str -> const char *, which it owns */
int wcpy_to_path(PyObject *object, void *path);       /* bytes or None -> the same, or NULL */
int wcpy_to_timeout(PyObject *object, void *timeout); /* seconds or None -> int64_t ns */
int wcpy_to_dtype(PyObject *object, void *dtype);     /* a name or None -> wcast_dtype */
int wcpy_to_int64(PyObject *object, void *number);    /* an index -> int64_t */
int wcpy_to_count(PyObject *object, void *count);     /* an index of at least 0 -> size_t */
int wcpy_to_uint32(PyObject *object, void *number);   /* the same -> uint32_t */
int wcpy_to_number(PyObject *object, void *number);   /* a version's, or None for 0 -> uint64_t */

/* For METH_FASTCALL methods. With cold caches, PyArg_ParseTuple is a cost that a small model feels,
 * so the methods that move a version call the converters themselves. */
#define WCPY_FAST_METHOD(name, function)                                                           \
    { name, (PyCFunction)(void (*)(void))(function), METH_FASTCALL, NULL }
bool wcpy_has_arguments(Py_ssize_t count, Py_ssize_t wanted);
int wcpy_to_instance(PyObject *object, const wcpy_class *kind, void *pointer);

/* A tuple of str -> wcpy_names, whose array the caller frees with PyMem_Free. None gives NULL. */
typedef struct wcpy_names {
    const char **at;
    size_t count;
} wcpy_names;
int wcpy_to_names(PyObject *object, void *names);

static inline PyObject *wcpy_none_if(bool ok) {
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* Steals `item`. If that is NULL or cannot be added, it frees the list and sets *list to NULL. */
void wcpy_append(PyObject **list, PyObject *item);

PyObject *wcpy_from_kept(const wcast_kept *kept); /* a list of numbers */
PyObject *wcpy_from_text(const char *text);       /* bytes that are not UTF-8 become escapes */
PyObject *wcpy_from_device(wcast_device device);
PyObject *wcpy_from_shape(const wcast_tensor *tensor);

/* [(name, shape, dtype name), ...] */
PyObject *wcpy_from_layout(const wcast_tensor *tensors, size_t count);

/* tensors.c: the caller's tensors, as the library takes them. */

typedef struct wcpy_tensors {
    PyObject ob_base;
    size_t count;
    const wcast_shard *shards; /* NULL if all are whole */

    /* Valid while borrowed. */
    wcast_tensor *items;
    wcast_device device;   /* their first GPU, or else the host */
    wcast_streams streams; /* their framework's current one on each GPU */
    void *stream;   /* for calls that take only one: any of those that is not a default stream */
    bool must_wait; /* the framework names no stream, so queued work must end with the call */
} wcpy_tensors;

int wcpy_to_tensors(PyObject *object, void *tensors); /* Tensors without shards -> wcpy_tensors * */

/* Looks afresh at where each tensor lies. wcpy_enter does this for the tensors that it is given. */
bool wcpy_tensors_borrow(wcpy_tensors *tensors);

/* Ends a borrow, and with `written` tells PyTorch that destinations have changed. */
bool wcpy_tensors_return(wcpy_tensors *tensors, bool written);

/* view.c: the library's tensors, as DLPack objects. */

/* A View that keeps `owner` alive, as does every tensor made from it. */
PyObject *wcpy_view_new(const wcast_tensor *tensor, bool read_only, PyObject *owner);

/* {name: View}, each of which keeps `owner` alive. */
PyObject *wcpy_views_new(const wcast_tensor *tensors, size_t count, bool read_only,
                         PyObject *owner);

/* pin.c */

/* A Pin that releases the snapshot when it and its views are gone, or now if this fails. */
PyObject *wcpy_pin_new(const wcast_snapshot *snapshot);

/* If `owner` is a Pin, tells it that the caller of __dlpack__ has named this stream. */
void wcpy_pin_note_reader(PyObject *owner, void *stream);

/* The snapshot of a Pin that this process made. */
const wcast_snapshot *wcpy_pin_snapshot(PyObject *pin);

/* Whether the address lies in a pinned slot or a read-only window. */
bool wcpy_is_read_only(const void *address);

/* window.c: the same for windows alone. */
bool wcpy_is_in_window(const void *address);

/* handle.c: a library handle that threads, signal handlers and forked children cannot misuse. */

/* The first member of each object's own struct. The GIL guards it. */
typedef struct wcpy_handle {
    PyObject ob_base;
    const wcpy_class *kind;
    void *object; /* NULL once closed */
    PyObject *name;
    unsigned generation; /* of the process that opened it */
    unsigned users;      /* calls in progress */
    unsigned waiters;    /* threads that wait for those to end */
    bool closing;        /* no new call may begin */
    bool finished;       /* close() came first, not abandon() or the destructor */
    bool pushes;         /* its close waits for a remote, so Ctrl-C may end that */
} wcpy_handle;

void wcpy_handle_dealloc(PyObject *self);

/* A number that rises in the child at each fork, and so tells what was inherited. Never 0. */
unsigned wcpy_generation(void);
void wcpy_count_fork(void);

/* One call into the library. */
typedef struct wcpy_call {
    wcpy_handle *handle;
    void *object; /* the library's */
    wcpy_tensors *tensors;
    struct wcpy_call *outer; /* the call on this thread that a signal handler interrupted */
    PyThreadState *thread;
    const char *awaited; /* an object that may not exist, until a warning has said so */
    int64_t started_ns;  /* of the wait for it */
    PyObject *check;     /* NULL, or a function that ends a wait by raising */
    bool only_looks;     /* set by a call that takes destinations and does not write them */
    bool yields;         /* end the wait when another thread wants the handle */
    bool closes;         /* it is the handle's close */
} wcpy_call;

/* Waits until no other thread uses the handle, and borrows the tensors. Either may be NULL. If it
 * succeeds, wcpy_leave or one of its kin must follow. */
bool wcpy_enter(wcpy_call *call, PyObject *self, wcpy_tensors *tensors);

/* Enters a call, without a handle, that waits for `name` to exist. A long wait is logged. */
void wcpy_enter_joining(wcpy_call *call, const char *name);

/* Ends the call, raising if `status` is a failure. The object may be closed from here on. */
bool wcpy_leave(wcpy_call *call, wcast_status status);

/* Ends a call whose result was built from the object's memory: returns that, or drops it. */
PyObject *wcpy_leave_with(wcpy_call *call, wcast_status status, PyObject *result);

/* Ends a call that opened `object`, and wraps that in a new handle, which is otherwise zeroed. */
PyObject *wcpy_leave_opened(wcpy_call *call, wcast_status status, const wcpy_class *kind,
                            const char *name, void *object);

/* Evaluates a library call without the GIL. Ctrl-C, or a close on another thread, ends its wait. */
#define WCPY_BLOCKING(call, expression) (wcpy_block(call), wcpy_unblock(call, (expression)))
void wcpy_block(wcpy_call *call);
wcast_status wcpy_unblock(wcpy_call *call, wcast_status status);

/* A whole call, which gives whether it succeeded. */
#define WCPY_CALL(call, self, tensors, expression)                                                 \
    (wcpy_enter(call, self, tensors) && wcpy_leave(call, WCPY_BLOCKING(call, expression)))

/* Goes around a library call that queues work on the call's tensors, and waits for that work if
 * their framework names no stream. */
wcast_status wcpy_flush_if_needed(const wcpy_call *call, wcast_status status);

/* A wait that lets other threads in. Whenever one wants the handle, the wait ends, that thread
 * makes its call, and the wait begins again. The body of the loop runs without the GIL:
 *
 *     wcpy_wait wait = {.left_ns = timeout_ns};
 *     while (wcpy_wait_again(&wait, self))
 *         wait.status = wcast_thing_wait(wait.call.object, wait.left_ns);
 *     return wcpy_none_if(wait.ok);
 */
typedef struct wcpy_wait {
    wcpy_call call;
    int64_t left_ns, deadline_ns;
    wcast_status status;
    bool ok;
} wcpy_wait;
bool wcpy_wait_again(wcpy_wait *wait, PyObject *self);

#endif
