/* Reads several objects, so that one that is damaged or gone does not hide the others. */
#include "cli/report/survey.h"

#include <stdlib.h>
#include <string.h>

#include "cli/support/stop.h"
#include "cli/support/text.h"

const cli_object *cli_survey_find(const cli_survey *survey, const char *name) {
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->objects.at[i].name, name) == 0)
            return &survey->objects.at[i];
    return NULL;
}

/* Even a listing can repeat a name, if the object is made again while the folder is being read. */
static bool add(cli_survey *survey, const char *name, bool even_if_absent) {
    if (cli_survey_find(survey, name))
        return true;
    if (!cli_ok(wc_reserve(survey->objects, survey->count + 1)))
        return false;
    cli_object object = {0};
    object.status = wcast_stats_read(name, &object.stats);
    if (object.status == WCAST_ERR_NOT_FOUND && !even_if_absent)
        return true;
    object.name = strdup(name);
    object.message = object.stats ? NULL : strdup(wcast_last_error());
    survey->objects.at[survey->count++] = object;
    return (object.name && (object.stats || object.message)) || cli_fail_memory();
}

typedef struct listing {
    cli_survey *survey;
    bool ok;
} listing;

static void add_listed(const char *name, void *context) {
    listing *progress = context;
    progress->ok = progress->ok && add(progress->survey, name, false);
}

bool cli_survey_read(cli_survey *survey, cli_word_list names) {
    listing progress = {survey, true};
    survey->time_ns = cli_now_ns();
    if (names.count == 0)
        return cli_ok(wcast_objects_list(add_listed, &progress)) && progress.ok;
    for (size_t i = 0; i < names.count; i++)
        if (!add(survey, names.at[i], true))
            return false;
    return true;
}

void cli_survey_warn(const cli_survey *survey) {
    fflush(stdout);
    for (size_t i = 0; i < survey->count; i++)
        if (survey->objects.at[i].message)
            cli_print(stderr, "weightcast: %s\n", survey->objects.at[i].message);
}

bool cli_survey_check(const cli_survey *survey) {
    size_t unread = 0;
    for (size_t i = 0; i < survey->count; i++)
        unread += !survey->objects.at[i].stats;
    if (unread == 0)
        return true;
    if (survey->count == 1)
        return cli_fail("%s", survey->objects.at[0].message);
    cli_survey_warn(survey);
    return cli_fail("%zu of %zu objects could not be read", unread, survey->count);
}

void cli_survey_free(cli_survey *survey) {
    for (size_t i = 0; i < survey->count; i++) {
        free(survey->objects.at[i].name);
        free(survey->objects.at[i].message);
        wcast_stats_free(survey->objects.at[i].stats);
    }
    free(survey->objects.at);
    *survey = (cli_survey){0};
}
