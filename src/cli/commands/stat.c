/* weightcast stat: objects' figures, once or again and again. */
#include <unistd.h>

#include "cli/report/report.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

static void print_plain(const cli_survey *now, const cli_survey *before) {
    const char *gap = !before->time_ns ? "" : isatty(STDOUT_FILENO) ? "\033[H\033[J" : "\n";
    for (size_t i = 0; i < now->count; i++) {
        const cli_object *object = &now->objects.at[i];
        if (!object->stats)
            continue;
        const cli_object *earlier = cli_survey_find(before, object->name);
        fputs(gap, stdout);
        cli_report_plain(object->name, object->stats, earlier ? earlier->stats : NULL,
                         now->time_ns - before->time_ns);
        gap = "\n";
    }
}

static void print_json(const cli_survey *survey) {
    for (size_t i = 0; i < survey->count; i++)
        if (survey->objects.at[i].stats)
            cli_report_json(&(wc_json_writer){.out = stdout}, survey->objects.at[i].name,
                            survey->objects.at[i].stats);
}

static bool show(cli_word_list names, bool as_json, bool watch) {
    cli_survey before = {0};
    bool ok;
    do {
        cli_survey now = {0};
        ok = cli_survey_read(&now, names);
        if (ok && as_json)
            print_json(&now);
        else if (ok)
            print_plain(&now, &before);
        ok = ok && cli_survey_check(&now) && cli_flush() && (!watch || cli_sleep(WCAST_SECOND));
        cli_survey_free(&before);
        before = now;
    } while (ok && watch);
    cli_survey_free(&before);
    return ok;
}

/* An object that is absent or unreadable is a sample here, and not a failure. Otherwise a script
 * that installs the output only on success would leave the last good figures in place. */
static bool show_metrics(cli_word_list names) {
    cli_survey survey = {0};
    bool ok = cli_survey_read(&survey, names);
    if (ok) {
        cli_report_prometheus(&survey);
        cli_survey_warn(&survey);
    }
    cli_survey_free(&survey);
    return ok;
}

static bool show_stats(char **words) {
    cli_word_list names = {.at = words};
    bool watch = false, as_json = false, as_metrics = false;
    CLI_PARSE(&cli_stat_command, words,
              cli_words("[NAME...]", &names, "objects, as ls lists them; by default all"),
              cli_flag("--watch", &watch, "report every second, until stopped"),
              cli_json_flag(&as_json),
              cli_flag("--prometheus", &as_metrics, "report in Prometheus's text format"));
    if (as_metrics && (as_json || watch)) {
        cli_set_error("--prometheus cannot be combined with %s", as_json ? "--json" : "--watch");
        cli_exit_usage(&cli_stat_command);
    }
    return as_metrics ? show_metrics(names) : show(names, as_json, watch);
}

const cli_command cli_stat_command = {"stat", "Show the figures of channels and other objects",
                                      show_stats};
