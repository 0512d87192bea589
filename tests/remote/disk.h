/* Slows, fails and counts this process's requests to the remote, by wrapping calls at link time. */
#ifndef TESTS_REMOTE_DISK_H
#define TESTS_REMOTE_DISK_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

extern struct disk {
    _Atomic size_t held_put_bytes; /* unless it is 0, a put of at least this many waits */
    _Atomic long allowed_gets;     /* of parts; at 0 they wait, and a negative one never ends */
    _Atomic bool holds_syncs;      /* of parts, which come before each backup of the head */
    _Atomic int held_puts, held_gets, held_syncs; /* that are waiting now */
    _Atomic int write_error;  /* unless it is 0, every write fails with this errno */
    _Atomic int lost_replies; /* this many replacements of the head are made, and yet fail */

    _Atomic long got_parts, got_bytes;
    _Atomic long most_private_bytes; /* of this process, at any request for a large part */
} disk;

/* The process's resident memory that no file backs. */
long private_bytes(void);

#endif
