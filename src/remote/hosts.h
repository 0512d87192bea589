/* What the hosts that fetch tell the learner's. Each writes one small report to the remote. The
 * pusher copies the reports to a table in shared memory, the child segment NAME@hosts, where any
 * publisher or observer on its host can read them. docs/reference/log-format.md has their bytes. */
#ifndef WC_REMOTE_HOSTS_H
#define WC_REMOTE_HOSTS_H

#include "base/clock.h"
#include "channel/protocol/participants.h"
#include "remote/log/head.h"

#define WC_REPORTS_FOLDER "hosts/"

enum { WC_MAX_REPORTED_ROLES = 8 };

/* A host's subscribers of one role. Each number is of a version that they have used, or 0. */
typedef struct wc_role_report {
    wc_role role;
    uint64_t newest, oldest;
    uint32_t count;        /* 0 if this row is not used */
    uint32_t newest_count; /* those that have used `newest` */
} wc_role_report;

typedef struct wc_host_report {
    char magic[8];
    uint32_t format;
    uint32_t crc; /* of all that follows */
    uint64_t host;
    uint64_t beat;        /* differs from one report to the next */
    uint64_t run, number; /* of its mirror, and of the newest version there or 0 */
    uint64_t damaged;     /* the id of an entry that it could not use, or 0 */
    char name[64];
    wc_role_report roles[WC_MAX_REPORTED_ROLES];
} wc_host_report;
static_assert(sizeof(wc_host_report) == 568, "as the format says");

/* A row is written in relaxed order while others may read it, and the report's checksum tells a
 * reader if it has got parts of two. */
typedef struct wc_host_row {
    _Atomic int64_t changed_ns; /* when its report was last seen to have changed */
    _Atomic int64_t alive_until_ns;
    _Atomic uint64_t words[sizeof(wc_host_report) / sizeof(uint64_t)];
} wc_host_row;

/* It counts only while its owner, the pusher, lives. */
typedef struct wc_host_table {
    _Atomic uint64_t pushed_run, pushed_number; /* of the newest version in the log */
    _Atomic int64_t awaited_ns;                 /* when a publisher last looked for readers */
    wc_futex awaited;
    _Atomic uint32_t row_count;
    wc_host_row rows[WCAST_MAX_HOSTS];
} wc_host_table;
static_assert(sizeof(wc_host_table) == 32 + 584 * WCAST_MAX_HOSTS, "shared layout");

extern const wc_kind wc_hosts_kind;

static inline wc_path wc_hosts_path(const wc_channel *channel) {
    return wc_path_child_segment(&channel->segment.path, wc_hosts_kind.name);
}

wc_key wc_report_key(uint64_t host);

/* Fills in what the channel says of its version and its live subscribers. */
void wc_host_report_readers(wc_host_report *report, const wc_channel *channel);

/* Sets the first three fields. */
void wc_host_report_seal(wc_host_report *report);
bool wc_host_report_is_sound(const wc_host_report *report);

/* A zeroed report empties the row. */
void wc_host_row_write(wc_host_row *row, const wc_host_report *report);

static inline bool wc_host_row_is_alive(const wc_host_row *row) {
    return wc_now_ns() < atomic_load(&row->alive_until_ns);
}

/* False if the row is empty. Every text in the report ends in a NUL. */
bool wc_host_row_read(const wc_host_row *row, wc_host_report *report);

static inline uint32_t wc_host_table_size(const wc_host_table *table) {
    uint32_t count = atomic_load(&table->row_count);
    return count < WCAST_MAX_HOSTS ? count : WCAST_MAX_HOSTS;
}

/* For a publisher that waits: how many subscribers of other hosts, with that role, have used
 * `version` or a later one. It makes the pusher read reports more often for a moment. `hosts` is
 * the publisher's own handle on the table, which this opens once there is one. */
size_t wc_hosts_count_readers(wc_segment *hosts, const wc_channel *channel, const wc_role *role,
                              uint64_t version);

#endif
