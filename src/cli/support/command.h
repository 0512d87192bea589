/* The table of commands. A new one is a file that defines cli_NAME_command, and a row here. */
#ifndef CLI_COMMAND_H
#define CLI_COMMAND_H

#include <stdbool.h>

typedef struct cli_command {
    const char *name;
    const char *summary;       /* NULL for one that only cli_child_start runs, and no help lists */
    bool (*run)(char **words); /* those after the name; false comes with cli_fail's message */
} cli_command;

/* clang-format off */
#define CLI_COMMANDS(ROW) \
    ROW(demo)             \
    ROW(serve)            \
    ROW(save)             \
    ROW(ls)               \
    ROW(stat)             \
    ROW(gc)               \
    ROW(push)             \
    ROW(fetch)            \
    ROW(log)              \
    ROW(relay)            \
    ROW(doctor)           \
    ROW(actor)            \
    ROW(rank)             \
    ROW(relay_probe)      \
    ROW(probe)
/* clang-format on */

#define CLI_DECLARE(name) extern const cli_command cli_##name##_command;
CLI_COMMANDS(CLI_DECLARE)

#endif
