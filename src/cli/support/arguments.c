/* Parses a command's words, and prints its help. */
#include "cli/support/arguments.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "cli/support/text.h"

static bool parse_flag(const cli_argument *argument, const char *text) {
    *(bool *)argument->target = true;
    return !text || cli_fail("no value");
}

static bool parse_text(const cli_argument *argument, const char *text) {
    *(const char **)argument->target = text;
    return true;
}

static bool parse_word(const cli_argument *argument, const char *text) {
    cli_word_list *list = argument->target;
    list->at[list->count++] = (char *)text;
    return true;
}

static bool read_number(const char *text, long min, long max, long *number) {
    char *end = NULL;
    errno = 0;
    *number = strtol(text, &end, 10);
    return end != text && *end == '\0' && errno == 0 && *number >= min && *number <= max;
}

static bool parse_number(const cli_argument *argument, const char *text) {
    return read_number(text, argument->min, argument->max, argument->target) ||
           cli_fail("a whole number from %ld to %ld", argument->min, argument->max);
}

static bool parse_seconds(const cli_argument *argument, const char *text) {
    char *end = NULL;
    double time_ns = strtod(text, &end) * WCAST_SECOND;
    if (end == text || *end != '\0' || !(time_ns >= 0))
        return cli_fail("a number of seconds, or inf");
    *(int64_t *)argument->target = time_ns < 0x1p62 ? (int64_t)time_ns : WCAST_FOREVER;
    return true;
}

static bool parse_device(const cli_argument *argument, const char *text) {
    wcast_device *device = argument->target;
    long ordinal = 0;
    if (strcasecmp(text, "host") == 0 || strcasecmp(text, "cpu") == 0)
        *device = WCAST_HOST;
    else if (strcasecmp(text, "auto") == 0)
        *device = WCAST_DEVICE_AUTO;
    else if (strcasecmp(text, "cuda") == 0 ||
             (strncasecmp(text, "cuda:", 5) == 0 && read_number(text + 5, 0, INT16_MAX, &ordinal)))
        *device = WCAST_CUDA((wcast_device)ordinal);
    else
        return cli_fail("host, cuda, cuda:N or auto");
    return true;
}

static bool parse_float_dtype(const cli_argument *argument, const char *text) {
    wcast_dtype dtype = *(wcast_dtype *)argument->target = wcast_dtype_from_name(text);
    return (dtype >= WCAST_FLOAT64 && dtype <= WCAST_BFLOAT16) ||
           cli_fail("float64, float32, float16 or bfloat16");
}

cli_argument cli_flag(const char *name, bool *target, const char *help) {
    return (cli_argument){name, NULL, help, parse_flag, target, 0, 0};
}

cli_argument cli_text(const char *name, const char *value, const char **target, const char *help) {
    return (cli_argument){name, value, help, parse_text, target, 0, 0};
}

cli_argument cli_words(const char *name, cli_word_list *target, const char *help) {
    return (cli_argument){name, NULL, help, parse_word, target, 0, 0};
}

cli_argument cli_number(const char *name, long *target, long min, long max, const char *help) {
    return (cli_argument){name, "N", help, parse_number, target, min, max};
}

cli_argument cli_seconds(const char *name, int64_t *target_ns, const char *help) {
    return (cli_argument){name, "SECONDS", help, parse_seconds, target_ns, 0, 0};
}

cli_argument cli_device_option(const char *name, wcast_device *target, const char *help) {
    return (cli_argument){name, "WHERE", help, parse_device, target, 0, 0};
}

cli_argument cli_float_dtype(const char *name, wcast_dtype *target, const char *help) {
    return (cli_argument){name, "DTYPE", help, parse_float_dtype, target, 0, 0};
}

cli_argument cli_json_flag(bool *target) {
    return cli_flag("--json", target, "report as JSON");
}

static bool is_option(const char *word) {
    return word[0] == '-' && word[1] != '\0';
}

bool cli_asks_for_help(const char *word) {
    return strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0;
}

static _Noreturn void exit_with_help(const cli_command *command, const cli_argument *table) {
    printf("Usage: weightcast %s", command->name);
    for (const cli_argument *row = table; row->name; row++)
        if (!is_option(row->name))
            printf(" %s", row->name);
    printf(" [OPTIONS]\n\n%s.\n\n", command->summary ? command->summary : "For internal use");
    for (const cli_argument *row = table; row->name; row++) {
        int width =
            printf("  %s %s", row->name, is_option(row->name) && row->value ? row->value : "");
        printf("%*s%s\n", width < 22 ? 22 - width : 1, "", row->help);
    }
    exit(0);
}

void cli_exit_usage(const cli_command *command) {
    cli_set_error("%s; see weightcast %s --help", cli_error(), command->name);
    cli_print_error();
    exit(CLI_WRONG_USAGE);
}

static bool take_value(const cli_argument *row, const char *text) {
    return row->parse(row, text) ||
           cli_fail("%s takes %s, not \"%s\"", row->name, cli_error(), text);
}

/* Takes the option at *words, and moves on to its value if that is the next word. */
static bool take_option(const cli_argument *table, char ***words) {
    const char *word = **words;
    size_t length = strcspn(word, "=");
    for (const cli_argument *row = table; row->name; row++) {
        if (strncmp(row->name, word, length) != 0 || row->name[length] != '\0')
            continue;
        if (word[length] == '=')
            return take_value(row, word + length + 1);
        if (!row->value)
            return row->parse(row, NULL);
        return *++*words ? take_value(row, **words) : cli_fail("%s needs a value", row->name);
    }
    return cli_fail("there is no option %s", word);
}

/* The first operand from `row` on, or the table's end. */
static const cli_argument *next_operand(const cli_argument *row) {
    while (row->name && is_option(row->name))
        row++;
    return row;
}

static bool take_words(const cli_command *command, char **words, const cli_argument *table) {
    const cli_argument *operand = next_operand(table);
    for (bool in_options = true; *words; words++) {
        if (in_options && strcmp(*words, "--") == 0) {
            in_options = false;
        } else if (in_options && is_option(*words)) {
            if (cli_asks_for_help(*words))
                exit_with_help(command, table);
            if (!take_option(table, &words))
                return false;
        } else if (!operand->name) {
            return cli_fail("\"%s\" is one argument too many", *words);
        } else if (take_value(operand, *words)) {
            operand = operand->parse == parse_word ? operand : next_operand(operand + 1);
        } else {
            return false;
        }
    }
    return !operand->name || operand->name[0] == '[' || cli_fail("%s is missing", operand->name);
}

void cli_parse(const cli_command *command, char **words, const cli_argument *table) {
    if (!take_words(command, words, table))
        cli_exit_usage(command);
}
