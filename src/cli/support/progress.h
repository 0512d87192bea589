/* One line on standard error that shows how far a long job is, if that is a terminal. */
#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include <weightcast/base.h>

/* With no total, the line has only the verb. */
void cli_progress_show(const char *verb, uint64_t done_bytes, uint64_t total_bytes);

/* Erases the line, if one is shown. */
void cli_progress_end(void);

/* Prints a warning in place of the line. It suits wcast_set_warning_handler. */
void cli_progress_warn(const char *message);

#endif
