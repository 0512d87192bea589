/* A command's arguments as a table, from which both the parsing and the help come. */
#ifndef CLI_ARGUMENTS_H
#define CLI_ARGUMENTS_H

#include <weightcast/tensor.h>

#include "cli/support/command.h"

enum { CLI_WRONG_USAGE = 2 };

typedef struct cli_argument {
    const char *name;  /* "--option", "OPERAND" or "[OPTIONAL_OPERAND]" */
    const char *value; /* what the help calls an option's value; NULL if it takes none */
    const char *help;
    bool (*parse)(const struct cli_argument *argument, const char *text); /* says what it takes */
    void *target; /* keeps its value if the argument is not given */
    long min, max;
} cli_argument;

/* The words of an operand that takes all that remain. `at` must have room for them. It may point
 * to the very words that are being parsed, whose start is then overwritten. */
typedef struct cli_word_list {
    char **at;
    size_t count;
} cli_word_list;

/* The rows of a table. */
cli_argument cli_flag(const char *name, bool *target, const char *help);
cli_argument cli_text(const char *name, const char *value, const char **target, const char *help);
cli_argument cli_words(const char *name, cli_word_list *target, const char *help);
cli_argument cli_number(const char *name, long *target, long min, long max, const char *help);
cli_argument cli_seconds(const char *name, int64_t *target_ns, const char *help);
cli_argument cli_device_option(const char *name, wcast_device *target, const char *help);
cli_argument cli_float_dtype(const char *name, wcast_dtype *target, const char *help);
cli_argument cli_json_flag(bool *target);

/* Parses the words by the rows that follow. Options stand anywhere before "--", as "--name value"
 * or "--name=value". Exits after --help or wrong usage, so call it before acquiring anything. */
#define CLI_PARSE(command, words, ...)                                                             \
    cli_parse(command, words, (const cli_argument[]){__VA_ARGS__, {0}})
void cli_parse(const cli_command *command, char **words, const cli_argument *table);

/* Prints cli_error() and a pointer to the help, and exits. */
_Noreturn void cli_exit_usage(const cli_command *command);

bool cli_asks_for_help(const char *word);

#endif
