/* A private copy of a pinned slot, which takes the slot's place in a forked child.
 *
 * The child inherits every tensor that points into the slot, but not the pin, so the publisher may
 * soon write there. It cannot pin for itself in time, nor know that it should. The parent
 * therefore makes the copy while its own pin holds, and all its children share those pages. */
#ifndef WCPY_STANDIN_H
#define WCPY_STANDIN_H

#include <stddef.h>
#include <stdint.h>

/* Start from a zeroed one. */
typedef struct wcpy_standin {
    char *pages; /* the slot's */
    size_t size_bytes;
    char *copy; /* NULL until it is made, or if memory ran out; `pages` once it stands in */
} wcpy_standin;

/* Before a fork: copies the pages under these addresses, unless it has already. */
void wcpy_standin_make(wcpy_standin *standin, const void *data, size_t size_bytes);

/* In the child. Without a copy it makes the pages unreadable: a crash beats a torn version. */
void wcpy_standin_install(wcpy_standin *standin);

/* Frees the copy, so no tensor may point at pages that it stands in for. */
void wcpy_standin_free(wcpy_standin *standin);

#endif
