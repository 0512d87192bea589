/* The stores under test. They are in a temporary folder, unless these variables say otherwise:
 *
 *     STORE_WRITTEN    the remote to write
 *     STORE_READ       another address of the same remote, through which to read */
#ifndef TESTS_STORE_KIT_H
#define TESTS_STORE_KIT_H

#include "remote/store/store.h"
#include "support/check.h"

extern wc_store writer, reader;
extern wc_bytes got;

/* An empty folder that lasts as long as the test. */
const char *scratch(void);

/* Opens both stores on a log that does not exist yet. */
void open_stores(const char *name);

/* The same, and makes the log by writing "first" as its "head". Returns that object's tag. */
wc_tag open_log(const char *name);

void open_store(wc_store *store, const char *remote, const char *name);

/* Whether `reader` gets that text. */
bool has_text(const char *key, const char *text);

/* The keys in a folder of the log, sorted, each with a space after it. */
const char *listed(const char *folder);

#endif
