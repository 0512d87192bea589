/* A file that appears whole or not at all: it is written aside, and then renamed into place. */
#ifndef CLI_ATOMIC_FILE_H
#define CLI_ATOMIC_FILE_H

#include <stdbool.h>

typedef struct cli_atomic_file {
    int fd; /* write here */
    int folder;
    char *path;             /* the destination, with links followed, or its folder */
    const char *name;       /* the destination's last part */
    const char *new_folder; /* NULL, or a folder to be made in that one, for the file */
    char temporary[40];     /* its name until the commit, if it has one */
} cli_atomic_file;

/* Close it even if this fails. */
bool cli_atomic_file_open(cli_atomic_file *file, const char *path);

/* The same for the file `name` in a folder, which the commit makes if there is none. A symbolic
 * link of that name is replaced and not followed: in the hub's cache, several models share its
 * target. */
bool cli_atomic_file_open_in(cli_atomic_file *file, const char *folder, const char *name);

/* Puts the bytes on the disk, and then the file in its place. */
bool cli_atomic_file_commit(cli_atomic_file *file);

/* Leaves nothing of a file that was not committed. */
void cli_atomic_file_close(cli_atomic_file *file);

#endif
