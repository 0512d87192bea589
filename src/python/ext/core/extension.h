/* What the objects of the extension module share. Functions here need the GIL, and those that
 * return false or NULL have raised.
 *
 * A method that may block reads:
 *
 *     wcpy_call call;
 *     wcast_thing *thing = wcpy_enter(&call, self, tensors);
 *     if (!thing)
 *         return NULL;
 *     wcast_status status = WCPY_BLOCKING(&call, wcast_thing_verb(thing, tensors->items, ...));
 *     return wcpy_leave(&call, status) ? result : NULL;
 */
#ifndef WCPY_EXTENSION_H
#define WCPY_EXTENSION_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <weightcast/weightcast.h>

/* module.c */

/* Makes a type, adds it to the module and stores it in *type for good. `base` may be NULL. */
bool wcpy_add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base, PyTypeObject **type);

/* The end of every tp_dealloc. */
void wcpy_free(PyObject *self);

/* For types whose objects only C code makes. */
#define WCPY_TYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

/* Each adds one file's types and functions to the module. */
bool wcpy_add_handle(PyObject *module);
bool wcpy_add_tensors(PyObject *module);
bool wcpy_add_guard(PyObject *module);
bool wcpy_add_view(PyObject *module);
bool wcpy_add_inspect(PyObject *module);
bool wcpy_add_batcher(PyObject *module);
bool wcpy_add_pool(PyObject *module);
bool wcpy_add_pin(PyObject *module);
bool wcpy_add_window(PyObject *module);
bool wcpy_add_publisher(PyObject *module);
bool wcpy_add_subscriber(PyObject *module);
bool wcpy_add_reducer(PyObject *module);
bool wcpy_add_relay(PyObject *module);

/* errors.c */

/* Raises the class of that name in weightcast._errors, and returns NULL. The format is that of
 * PyUnicode_FromFormat. */
PyObject *wcpy_raise(const char *error, const char *format, ...);

/* True for WCAST_OK. Else raises the status's class with the library's message, unless an
 * exception, such as a signal handler's, is already on its way. */
bool wcpy_ok(wcast_status status);

/* Clears a pending exception and returns true. One that is no Exception, such as KeyboardInterrupt,
 * stays pending and gives false. */
bool wcpy_forgive(void);

/* values.c: "O&" converters, which return 1 or raise and return 0, and their inverses. */

int wcpy_to_text(PyObject *object, void *text);       /* str -> const char *, which it owns */
int wcpy_to_timeout(PyObject *object, void *timeout); /* seconds or None -> int64_t ns */
int wcpy_to_dtype(PyObject *object, void *dtype);     /* a name or None -> wcast_dtype */
int wcpy_to_int64(PyObject *object, void *number);    /* an index -> int64_t */
int wcpy_to_count(PyObject *object, void *count);     /* an index of at least 0 -> size_t */
int wcpy_to_uint32(PyObject *object, void *number);   /* the same -> uint32_t */
int wcpy_to_number(PyObject *object, void *number);   /* a version's, or None for 0 -> uint64_t */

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

int wcpy_to_tensors(PyObject *object, void *tensors); /* Tensors -> wcpy_tensors * */
int wcpy_to_regions(PyObject *object, void *tensors); /* the same, and they may have shards */

/* Looks afresh at where each tensor lies. wcpy_enter does this for the tensors that it is given. */
bool wcpy_tensors_borrow(wcpy_tensors *tensors);

/* Ends a borrow, and with `written` tells PyTorch that destinations have changed. */
bool wcpy_tensors_return(wcpy_tensors *tensors, bool written);

/* view.c: the library's tensors, as DLPack objects. */

/* A View that keeps `owner` alive, as does every tensor made from it. */
PyObject *wcpy_view_new(const wcast_tensor *tensor, bool read_only, PyObject *owner);

/* spec.c */

/* ((name, shape, dtype name), ...) as tensors without data, to be freed with PyMem_Free. */
wcast_tensor *wcpy_read_spec(PyObject *rows, size_t *count);

/* {name: a writable View}, each of which keeps `owner` alive. */
PyObject *wcpy_views_new(const wcast_tensor *tensors, size_t count, PyObject *owner);

/* pin.c */

/* A Pin that releases the snapshot when it and its views are gone, or now if this fails. */
PyObject *wcpy_pin_new(const wcast_snapshot *snapshot);

/* If `owner` is a Pin, tells it that the caller of __dlpack__ has named this stream. */
void wcpy_pin_note_reader(PyObject *owner, void *stream);

/* The snapshot of a Pin that this process made. */
const wcast_snapshot *wcpy_pin_snapshot(PyObject *pin);

/* The first of the tensors that lies in a pinned slot or a read-only window, or NULL. */
const wcast_tensor *wcpy_first_pinned(const wcast_tensor *tensors, size_t count);

/* window.c */

/* The same for windows alone. */
const wcast_tensor *wcpy_first_shown(const wcast_tensor *tensors, size_t count);

/* The same for one stretch of memory. */
static inline const wcast_tensor *wcpy_first_within(const wcast_tensor *tensors, size_t count,
                                                    const void *data, size_t size_bytes) {
    for (size_t i = 0; i < count; i++)
        if ((uintptr_t)tensors[i].data - (uintptr_t)data < size_bytes)
            return &tensors[i];
    return NULL;
}

/* handle.c: a library handle that threads, signal handlers and forked children cannot misuse. */

typedef struct wcpy_kind {
    const char *noun; /* what messages call the object */
    wcast_status (*close)(void *object);
    wcast_status (*abandon)(void *object); /* for any end but close(); NULL means `close` */
    const char *lost; /* the error class for WCAST_ERR_PEER_LOST; NULL means PeerLostError */
    bool concurrent;  /* the library lets several threads use one handle at once */
    void (*failed)(PyObject *self); /* NULL, or is told of each failed call, a close included */
} wcpy_kind;

/* The first member of each object's own struct. The GIL guards it. */
typedef struct wcpy_handle {
    PyObject ob_base;
    const wcpy_kind *kind;
    void *object; /* NULL once closed */
    PyObject *name;
    unsigned generation; /* of the process that opened it */
    unsigned users;      /* calls in progress */
    unsigned waiters;    /* threads that wait for those to end */
    bool closing;        /* no new call may begin */
    bool finished;       /* close() came first, not abandon() or the destructor */
} wcpy_handle;

/* The base of such objects' types, which gives them close(), abandon() and a destructor. */
extern PyTypeObject *wcpy_handle_type;

/* A number that rises in the child at each fork, and so tells what was inherited. Never 0. */
unsigned wcpy_generation(void);

/* One call into the library. */
typedef struct wcpy_call {
    wcpy_handle *handle;
    wcpy_tensors *tensors;
    struct wcpy_call *outer; /* the call on this thread that a signal handler interrupted */
    PyThreadState *thread;
    const char *awaited; /* an object that may not exist, until a warning has said so */
    int64_t started_ns;  /* of the wait for it */
    bool only_looks;     /* set by a call that takes destinations and does not write them */
    bool yields;         /* end the wait when another thread wants the handle */
} wcpy_call;

/* Waits until no other thread uses the handle, borrows the tensors unless they are NULL, and
 * returns the library's object. wcpy_leave must follow if it succeeds. */
void *wcpy_enter(wcpy_call *call, PyObject *self, wcpy_tensors *tensors);

/* Begins a call that has no handle. wcpy_leave or wcpy_leave_opened must follow if it succeeds. */
bool wcpy_begin(wcpy_call *call, wcpy_tensors *tensors);

/* The same for a call that waits for the object `name` to exist. A long wait is logged. */
bool wcpy_begin_joining(wcpy_call *call, const char *name);

/* Ends the call, raising if `status` is a failure. The object may be closed from here on. */
bool wcpy_leave(wcpy_call *call, wcast_status status);

/* Ends a call whose result was built from the object's memory: returns that, or drops it. */
PyObject *wcpy_leave_with(wcpy_call *call, wcast_status status, PyObject *result);

/* Ends a call that opened `object`, and wraps that in a new `type`, zeroed beyond its handle. */
PyObject *wcpy_leave_opened(wcpy_call *call, wcast_status status, PyTypeObject *type,
                            const wcpy_kind *kind, const char *name, void *object);

/* Evaluates a library call without the GIL. Ctrl-C, or a close on another thread, ends its wait. */
#define WCPY_BLOCKING(call, expression) (wcpy_block(call), wcpy_unblock(call, (expression)))
void wcpy_block(wcpy_call *call);
wcast_status wcpy_unblock(wcpy_call *call, wcast_status status);

/* Makes a whole call of `wait`. Whenever another thread wants the handle, it ends the wait, lets
 * that thread make its call, and begins the wait again. */
typedef wcast_status wcpy_waiter(void *object, int64_t timeout_ns, void *context);
bool wcpy_wait(PyObject *self, wcpy_waiter *wait, int64_t timeout_ns, void *context);

#endif
