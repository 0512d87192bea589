/* One line on standard error that shows how far a long job is, if that is a terminal. */
#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include <stddef.h>

/* With no total, the line has only the verb. */
void cli_progress_begin(const char *verb, size_t total_bytes);

/* Does nothing unless a line is shown. */
void cli_progress_add(size_t size_bytes);

/* Erases the line. */
void cli_progress_end(void);

#endif
