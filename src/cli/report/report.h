/* The three forms in which `ls` and `stat` print objects' figures. */
#ifndef CLI_REPORT_H
#define CLI_REPORT_H

#include "base/json_writer.h"
#include "cli/report/survey.h"

/* "live", "ownerless", or "dead" for what a killed job left. */
static inline const char *cli_report_state(const wcast_stats *stats) {
    return stats->owner_alive ? "live" : stats->participants ? "ownerless" : "dead";
}

/* Lines for people. Rates and times are those since `before`, a reading from `interval_ns` ago. If
 * that is NULL, they are those of the object's whole life. */
void cli_report_plain(const char *name, const wcast_stats *now, const wcast_stats *before,
                      int64_t interval_ns);

/* One JSON object, with the fields of inspect.h under their names. */
void cli_report_json(wc_json_writer *json, const char *name, const wcast_stats *stats);

/* Every object of the survey, in Prometheus's text format. */
void cli_report_prometheus(const cli_survey *survey);

#endif
