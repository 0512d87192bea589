/* Reads several objects, so that one that is damaged or gone does not hide the others. */
#include "cli/report/survey.h"

#include <stdlib.h>
#include <string.h>

#include "cli/support/stop.h"
#include "cli/support/text.h"
#include "inspect/listing.h"

const cli_object *cli_survey_find(const cli_survey *survey, const char *name) {
    for (size_t i = 0; i < survey->count; i++)
        if (strcmp(survey->objects.at[i].name, name) == 0)
            return &survey->objects.at[i];
    return NULL;
}

/* Without `files` the user has named the object, so it is added even if it is absent. */
static bool add(cli_survey *survey, const char *name, const wc_listing *files) {
    if (!cli_ok(wc_reserve(survey->objects, survey->count + 1)))
        return false;
    cli_object object = {0};
    object.status =
        files ? wc_stats_read(files, name, &object.stats) : wcast_stats_read(name, &object.stats);
    if (object.status == WCAST_ERR_NOT_FOUND && files)
        return true;
    object.name = strdup(name);
    object.message = object.stats ? NULL : strdup(wcast_last_error());
    survey->objects.at[survey->count++] = object;
    return (object.name && (object.stats || object.message)) || cli_fail_memory();
}

typedef struct reading {
    cli_survey *survey;
    wc_listing files;
    bool ok;
} reading;

static void add_listed(const char *name, void *context) {
    reading *progress = context;
    progress->ok = progress->ok && add(progress->survey, name, &progress->files);
}

static bool add_all(cli_survey *survey) {
    reading progress = {.survey = survey};
    progress.ok = cli_ok(wc_listing_read_all(&progress.files));
    wc_objects_list(&progress.files, add_listed, &progress);
    wc_listing_free(&progress.files);
    return progress.ok;
}

bool cli_survey_read(cli_survey *survey, cli_word_list names) {
    survey->time_ns = cli_now_ns();
    if (names.count == 0)
        return add_all(survey);
    for (size_t i = 0; i < names.count; i++)
        if (!cli_survey_find(survey, names.at[i]) && !add(survey, names.at[i], NULL))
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
