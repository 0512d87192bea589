/* The line that serve and save print about the version that they handled. */
#ifndef CLI_SUMMARY_H
#define CLI_SUMMARY_H

#include <weightcast/subscriber.h>

typedef struct cli_summary {
    const char *verb; /* opens the line for people */
    const char *channel, *path;
    wcast_version version;
    size_t count, size_bytes;
} cli_summary;

bool cli_summary_print(const cli_summary *summary, bool as_json);

#endif
