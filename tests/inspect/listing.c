/* `ls` and `stat` read the folder once, however many objects it has. */
#include "cli/report/survey.h"
#include "support/check.h"

#include <dirent.h>

static int readings;

DIR *__real_opendir(const char *path);
DIR *__wrap_opendir(const char *path);

DIR *__wrap_opendir(const char *path) {
    readings++;
    return __real_opendir(path);
}

/* Some names begin with others, and their files sort among those of the others. */
TEST(one_reading_of_the_folder_gives_each_object_its_own_files) {
    static const char *const names[] = {"a", "a!", "a.0", "a0", "ab", "b"};
    enum { COUNT = sizeof names / sizeof *names, STEP_BYTES = 1 << 20 };
    wcast_publisher *publishers[COUNT];
    for (int i = 0; i < COUNT; i++) {
        int64_t size_bytes = (int64_t)(i + 1) * STEP_BYTES;
        wcast_tensor tensor = {.name = "x", .dtype = WCAST_UINT8, .rank = 1, .shape = &size_bytes};
        CHECK_OK(wcast_publisher_create(names[i], &tensor, 1, NULL, &publishers[i]));
    }
    cli_survey survey = {0};
    readings = 0;
    CHECK(cli_survey_read(&survey, (cli_word_list){0}));
    CHECK_EQ(readings, 1);
    CHECK_EQ(survey.count, COUNT);
    for (int i = 0; i < COUNT; i++) {
        const wcast_stats *listed = survey.objects.at[i].stats, *named;
        CHECK(strcmp(survey.objects.at[i].name, names[i]) == 0);
        CHECK_EQ(listed->host_bytes / STEP_BYTES, listed->channel->slots * (i + 1));
        CHECK_OK(wcast_stats_read(names[i], &named));
        CHECK_EQ(named->host_bytes, listed->host_bytes);
        wcast_stats_free(named);
    }
    CHECK_EQ(readings, 1 + COUNT);
    cli_survey_free(&survey);
    for (int i = 0; i < COUNT; i++)
        CHECK_OK(wcast_publisher_close(publishers[i]));
}
