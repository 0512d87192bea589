/* Shared libraries that are opened on first use, so that one binary serves machines without them.
 */
#ifndef WC_BASE_LIBRARY_H
#define WC_BASE_LIBRARY_H

#include "base/status.h"

/* A function to look up, and where its address goes within a table of function pointers. */
typedef struct wc_symbol {
    const char *name;
    size_t offset;
} wc_symbol;

/* Define one statically, and set every field but `state`. */
typedef struct wc_library {
    const char *title;           /* for messages */
    const char *const *files;    /* sonames, best first, and then NULL */
    const wc_symbol *symbols;    /* ends with a NULL name */
    void *table;                 /* receives the addresses */
    wcast_status (*check)(void); /* of its version, through the filled table; may be NULL */
    const char *packages;        /* of the system's that hold it; NULL if NVIDIA's wheels do */

    _Atomic int state;
} wc_library;

/* Fills the table, once. A copy that the process has already loaded, such as PyTorch's, comes
 * before any other; then one that the loader finds; then one that pip has installed. Fails with
 * WCAST_ERR_UNAVAILABLE and the reason, and may then be tried again. The library is never unloaded.
 * Any thread may call it. */
wcast_status wc_library_load(wc_library *library);

#endif
