/* Help, wrong usage and exit statuses. */
#include "cli/support/command.h"
#include "run.h"

static process command;

TEST(every_command_is_listed_and_has_help) {
#define ADDRESS(name) &cli_##name##_command,
    const cli_command *const all[] = {CLI_COMMANDS(ADDRESS) NULL};
    static process list;
    RUN(&list, 0, "--help");
    for (const cli_command *const *each = all; *each; each++) {
        if (!(*each)->summary) {
            CHECK(!strstr(list.out, (*each)->name));
            continue;
        }
        CHECK_HAS(list.out, (*each)->summary);
        RUN(&command, 0, (*each)->name, "--help");
        CHECK_HAS(command.out, "Usage: weightcast ");
        CHECK_HAS(command.out, (*each)->summary);
    }
    RUN(&command, 0, "--version");
    CHECK_HAS(command.out, wcast_release());
}

TEST(wrong_usage_exits_with_2_and_names_the_word) {
    static const char *const cases[][5] = {
        {"Usage: weightcast COMMAND"},
        {"no command \"\\x1b[2J\\xff\"", "\x1b[2J\xff"},
        {"no option --actor; see weightcast demo --help", "demo", "--actor"},
        {"--actors needs a value", "demo", "--actors"},
        {"--actors takes a whole number from 1 to 256, not \"0\"", "demo", "--actors", "0"},
        {"not \"3x\"", "demo", "--versions=3x"},
        {"not \"99999999999999999999\"", "demo", "--versions=99999999999999999999"},
        {"--memory takes host, cuda, cuda:N or auto", "demo", "--memory", "cuda:-1"},
        {"--json takes no value", "doctor", "--json=1"},
        {"--timeout takes a number of seconds", "save", "--timeout", "nan"},
        {"--dtype takes float64", "serve", "--dtype", "int8"},
        {"--prometheus cannot be combined with --json", "stat", "--json", "--prometheus"},
        {"--prometheus cannot be combined with --watch", "stat", "--prometheus", "--watch"},
        {"--version takes a whole number from 1", "save", "--version", "0"},
        {"--history takes all, not \"10\"", "push", "--history", "10"},
        {"REMOTE is missing", "fetch", "policy"},
        {"PATH is missing", "save", "policy"},
        {"\"b\" is one argument too many", "demo", "a", "b"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        RUN(&command, 2, cases[i][1], cases[i][2], cases[i][3]);
        CHECK_HAS(command.err, cases[i][0]);
        CHECK_EQ(strlen(command.out), 0);
    }
}

TEST(a_word_after_two_dashes_is_no_option) {
    RUN(&command, 1, "demo", "--memory", "host", "--", "--help");
    CHECK_HAS(command.err, "weightcast: --help: No such file or directory\n");
}
