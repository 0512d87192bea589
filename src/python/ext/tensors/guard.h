/* A Guard tells whether anything in some weights was replaced or written since the last pull, in a
 * small part of the time that flattening them again would take.
 *
 * It sees a replacement by comparing the containers that hold the tensors, such as the dicts inside
 * modules, with a record of their contents. It sees a write by comparing each PyTorch tensor's
 * version counter, address and geometry with marks that the last pull left. Whatever it finds, it
 * goes on reporting until that record or those marks are made anew. */
#ifndef WCPY_GUARD_H
#define WCPY_GUARD_H

#include "core/extension.h"

typedef struct wcpy_guard wcpy_guard;

/* The two questions give 1 for yes and 0 for no, or raise and give -1. */

/* A module's hooks matter only when there is something to copy, and they are most of the work. */
int wcpy_guard_is_replaced(wcpy_guard *guard, bool with_hooks);

/* Without `with_places` it reads only the counters. That is enough before a copy, because the
 * library itself notices a destination that has moved. */
int wcpy_guard_is_written(wcpy_guard *guard, bool with_places);

/* Tells PyTorch that a pull has written the tensors, and brings the marks up to date. If the
 * tensors are known to lie where they did, that reads nothing from them. */
bool wcpy_guard_record_pull(wcpy_guard *guard, bool is_in_place);

#endif
