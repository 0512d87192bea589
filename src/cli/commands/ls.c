/* weightcast ls: one line for each object. */
#include <inttypes.h>

#include "cli/report/report.h"
#include "cli/support/text.h"

#define ROW "%-10s%-11s%8s%10s%10s%10s  %s\n"

static void print_row(const char *name, const wcast_stats *stats) {
    char handles[16], version[24] = "-";
    snprintf(handles, sizeof handles, "%u", stats->participants);
    if (stats->channel)
        snprintf(version, sizeof version, "%" PRIu64, stats->channel->version);
    cli_print(stdout, ROW, stats->kind, cli_report_state(stats), handles, version,
              cli_bytes((double)stats->host_bytes).text,
              cli_bytes((double)stats->device_bytes).text, name);
}

static void print_table(const cli_survey *survey) {
    printf(ROW, "kind", "state", "handles", "version", "host", "device", "name");
    for (size_t i = 0; i < survey->count; i++)
        if (survey->objects.at[i].stats)
            print_row(survey->objects.at[i].name, survey->objects.at[i].stats);
}

static void print_json(const cli_survey *survey) {
    wc_json_writer json = {.out = stdout};
    wc_json_open(&json, NULL, '[');
    for (size_t i = 0; i < survey->count; i++)
        if (survey->objects.at[i].stats)
            cli_report_json(&json, survey->objects.at[i].name, survey->objects.at[i].stats);
    wc_json_close(&json, ']');
}

static bool ls(char **words) {
    bool as_json = false;
    CLI_PARSE(&cli_ls_command, words, cli_json_flag(&as_json));
    cli_survey survey = {0};
    bool ok = cli_survey_read(&survey, (cli_word_list){0});
    if (ok)
        (as_json ? print_json : print_table)(&survey);
    ok = ok && cli_survey_check(&survey);
    cli_survey_free(&survey);
    return ok;
}

const cli_command cli_ls_command = {"ls", "List this user's channels and other objects", ls};
