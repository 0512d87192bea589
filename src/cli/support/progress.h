/* One line on standard error that shows how far a long job is, if that is a terminal. */
#ifndef CLI_PROGRESS_H
#define CLI_PROGRESS_H

#include <weightcast/base.h>

/* With no total, the line has only the verb. */
void cli_progress_begin(const char *verb, size_t total_bytes);

/* Counts bytes as done, and fails with WCAST_ERR_INTERRUPTED once a stop has been requested. */
wcast_status cli_progress_add(size_t size_bytes);

/* Erases the line. */
void cli_progress_end(void);

#endif
