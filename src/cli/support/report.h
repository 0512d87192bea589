/* An object's figures as `ls` and `stat` both give them. */
#ifndef CLI_REPORT_H
#define CLI_REPORT_H

#include <weightcast/inspect.h>

#include "base/json_writer.h"

/* "live", "ownerless", or "dead" for what a killed job left. */
const char *cli_report_state(const wcast_stats *stats);

/* One JSON object, with the fields of inspect.h under their names. */
void cli_report_json(wc_json_writer *json, const char *name, const wcast_stats *stats);

#endif
