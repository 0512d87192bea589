/* Looks at the files of the test's log, and damages them. */
#ifndef TESTS_REMOTE_STORED_H
#define TESTS_REMOTE_STORED_H

#include "remote/log/head.h"
#include "world.h"

enum { MOST_ENTRIES = 600 };

/* A head or an archive, read without the library. It is all zeros if it is missing or damaged. */
typedef struct stored_head {
    wc_head_fields is;
    wc_log_entry entries[MOST_ENTRIES];
} stored_head;

/* Valid until the next call of anything here. */
const stored_head *read_head(const char *key);

/* Whether the head has the version, in any way. */
bool log_has(wcast_version version);

/* The head's patch of that version, or else its keyframe; all zeros if there is none. */
wc_log_entry stored_entry(wcast_version version, bool is_patch);

file_path part_file(wc_log_entry entry, uint32_t part);

/* Rebuilds and checks every version that the log lists, and returns how many there are. No live
 * writer may prune it meanwhile. */
size_t check_log(void);

/* The same, and the log's learner must have finished with that version and left no stray file. */
size_t check_finished_log(wcast_version last);

/* Counts the files that neither the head nor its archives name. Hosts' reports do not count. */
size_t count_strays(bool prints);

bool file_exists(file_path path);

/* Returns how many bytes it has read, which is 0 if there is no such file. */
size_t read_file(file_path path, void *bytes, size_t room_bytes);

/* Readers get either the old bytes or the new. */
void write_file(file_path path, const void *bytes, size_t size_bytes);

/* Flips the bit with that index, which wraps around. It does nothing if there is no such file. */
void flip_bit(file_path path, uint64_t index);

#endif
