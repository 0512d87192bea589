/* See hints.h. */
#include "hints.h"

/* A TensorImpl begins with these words, and soon after holds a shape of up to five dimensions. */
enum { STORAGE_WORD = 2, COUNTER_WORD = 5, MAX_WORDS_TO_SHAPE = 16 };

bool wcpy_hints_learn(wcpy_hints *hints, PyObject *tensor, const int64_t *shape) {
    PyObject *address = PyObject_GetAttrString(tensor, "_cdata");
    const uintptr_t *words = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    /* A subclass may give any address, so it is read only if the shape is where it should be. */
    uintptr_t distance = (uintptr_t)shape - (uintptr_t)words;
    bool is_plausible = words && distance % sizeof *words == 0 &&
                        distance / sizeof *words > COUNTER_WORD &&
                        distance / sizeof *words <= MAX_WORDS_TO_SHAPE;
    *hints = is_plausible ? (wcpy_hints){(uintptr_t)words, words[STORAGE_WORD], words[COUNTER_WORD]}
                          : (wcpy_hints){0};
    return true;
}
