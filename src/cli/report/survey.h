/* One reading of several objects, from which `ls` and `stat` print. */
#ifndef CLI_SURVEY_H
#define CLI_SURVEY_H

#include <weightcast/inspect.h>

#include "base/util.h"
#include "cli/support/arguments.h"

typedef struct cli_object {
    char *name;
    wcast_status status;      /* of reading it */
    const wcast_stats *stats; /* NULL if that failed */
    char *message;            /* NULL unless it failed */
} cli_object;

/* A zeroed one is empty. No name is in it twice. */
typedef struct cli_survey {
    WC_ARRAY(cli_object) objects;
    size_t count;
    int64_t time_ns; /* when it was read */
} cli_survey;

/* Reads the named objects into an empty survey. If there are no names, it reads all of this user's
 * objects, and leaves out those that go meanwhile. An object that cannot be read is not a failure.
 * The survey must be freed in any case. */
bool cli_survey_read(cli_survey *survey, cli_word_list names);

/* NULL if there is none of that name. */
const cli_object *cli_survey_find(const cli_survey *survey, const char *name);

/* Prints to standard error why each object that has no figures could not be read. */
void cli_survey_warn(const cli_survey *survey);

/* Fails if any object could not be read, and says why for each. */
bool cli_survey_check(const cli_survey *survey);

void cli_survey_free(cli_survey *survey);

#endif
