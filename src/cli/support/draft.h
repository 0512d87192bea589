/* A file that appears whole or not at all: it is written aside, and then renamed into place. */
#ifndef CLI_DRAFT_H
#define CLI_DRAFT_H

#include <stdbool.h>

typedef struct cli_draft {
    int fd; /* write here */
    int folder;
    char *path;             /* the destination, with links followed, or its folder */
    const char *name;       /* the destination's last part */
    const char *new_folder; /* NULL, or a folder to be made in that one, for the file */
    char temporary[40];     /* the draft's name in the folder, if it has one */
} cli_draft;

/* Close the draft even if this fails. */
bool cli_draft_open(cli_draft *draft, const char *path);

/* The same for the file `name` in a folder, which the commit makes if there is none. A symbolic
 * link of that name is replaced and not followed: in the hub's cache, several models share its
 * target. */
bool cli_draft_open_in(cli_draft *draft, const char *folder, const char *name);

/* Puts the bytes on the disk, and then the file in its place. */
bool cli_draft_commit(cli_draft *draft);

/* Leaves nothing of a draft that was not committed. */
void cli_draft_close(cli_draft *draft);

#endif
