/* Finds the command, runs it, and turns its result into a message and an exit status. */
#include <stdio.h>
#include <string.h>

#include "cli/support/arguments.h"
#include "cli/support/child.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

#define ADDRESS(name) &cli_##name##_command,
static const cli_command *const commands[] = {CLI_COMMANDS(ADDRESS) NULL};

static void print_help(FILE *out) {
    fputs("Usage: weightcast COMMAND [ARGUMENTS]\n\n"
          "Broadcasts model weights from a learner to actor processes.\n\n",
          out);
    for (const cli_command *const *command = commands; *command; command++)
        if ((*command)->summary)
            fprintf(out, "  %-8s%s\n", (*command)->name, (*command)->summary);
    fputs("\nEach command takes --help. weightcast --version prints the release.\n", out);
}

static int finish(bool ok) {
    if (ok && cli_flush())
        return 0;
    cli_raise_stop();
    cli_print_error();
    return 1;
}

static int run(const cli_command *command, char **words) {
    bool is_child = !command->summary;
    bool ok = cli_catch_stop(is_child) && command->run(words);
    if (!ok && is_child && cli_send_error())
        return 1;
    return finish(ok);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        print_help(stderr);
        return CLI_WRONG_USAGE;
    }
    const char *name = argv[1];
    for (const cli_command *const *command = commands; *command; command++)
        if (strcmp(name, (*command)->name) == 0)
            return run(*command, argv + 2);
    if (strcmp(name, "--version") == 0) {
        printf("weightcast %s\n", wcast_release());
        return finish(true);
    }
    if (cli_asks_for_help(name) || strcmp(name, "help") == 0) {
        print_help(stdout);
        return finish(true);
    }
    cli_set_error("there is no command \"%s\"; see weightcast --help", name);
    cli_print_error();
    return CLI_WRONG_USAGE;
}
