/* Makes and checks a host's report, and reads the table of reports. */
#include "remote/hosts.h"

#include "base/clock.h"
#include "kernels/host/isa.h"

#include <inttypes.h>
#include <stdio.h>

#define MAGIC "WCHOST\0"

enum { FORMAT = 1, WORDS = sizeof(wc_host_report) / sizeof(uint64_t), READ_TRIES = 16 };

const wc_kind wc_hosts_kind = {"hosts", sizeof(wc_host_table)};

wc_key wc_report_key(uint64_t host) {
    wc_key key;
    snprintf(key.text, sizeof key.text, WC_REPORTS_FOLDER "%016" PRIx64 ".report", host);
    return key;
}

/* NULL if the host has too many roles to report this one. */
static wc_role_report *row_for(wc_host_report *report, const wc_role *role) {
    for (wc_role_report *row = report->roles; row < report->roles + WC_MAX_REPORTED_ROLES; row++) {
        if (row->count == 0)
            *row = (wc_role_report){.role = *role, .oldest = UINT64_MAX};
        if (strcmp(row->role.text, role->text) == 0)
            return row;
    }
    return NULL;
}

void wc_host_report_readers(wc_host_report *report, const wc_channel *channel) {
    memset(report->roles, 0, sizeof report->roles);
    report->run = atomic_load(&channel->control->id);
    for (wc_participant each = {0}; wc_channel_next_participant(channel, &each);) {
        bool counts = each.kind == WC_PARTICIPANT_READER && *each.role.text &&
                      wc_roster_alive(&channel->segment, each.id);
        wc_role_report *row = counts ? row_for(report, &each.role) : NULL;
        if (!row)
            continue;
        if (each.seen > row->newest)
            *row = (wc_role_report){row->role, each.seen, row->oldest, row->count, 0};
        row->newest_count += each.seen == row->newest;
        row->oldest = each.seen < row->oldest ? each.seen : row->oldest;
        row->count++;
    }
    if (atomic_load(&channel->control->id) != report->run)
        memset(report->roles, 0, sizeof report->roles); /* the numbers may be of either run */
}

static uint32_t crc_of(const wc_host_report *report) {
    size_t start = offsetof(wc_host_report, host);
    return wc_host_isa()->crc32c(0, (const char *)report + start, sizeof *report - start);
}

void wc_host_report_seal(wc_host_report *report) {
    memcpy(report->magic, MAGIC, sizeof report->magic);
    report->format = FORMAT;
    report->crc = crc_of(report);
}

bool wc_host_report_is_sound(const wc_host_report *report) {
    return memcmp(report->magic, MAGIC, sizeof report->magic) == 0 && report->format == FORMAT &&
           report->crc == crc_of(report);
}

void wc_host_row_write(wc_host_row *row, const wc_host_report *report) {
    uint64_t words[WORDS];
    memcpy(words, report, sizeof words);
    for (size_t i = 0; i < WORDS; i++)
        atomic_store_explicit(&row->words[i], words[i], memory_order_relaxed);
}

bool wc_host_row_read(const wc_host_row *row, wc_host_report *report) {
    for (int tries = 0; tries < READ_TRIES; tries++) {
        uint64_t words[WORDS];
        for (size_t i = 0; i < WORDS; i++)
            words[i] = atomic_load_explicit(&row->words[i], memory_order_relaxed);
        memcpy(report, words, sizeof words);
        if (words[0] == 0)
            return false;
        if (!wc_host_report_is_sound(report))
            continue;
        report->name[sizeof report->name - 1] = '\0';
        for (int i = 0; i < WC_MAX_REPORTED_ROLES; i++)
            report->roles[i].role.text[WCAST_MAX_ROLE] = '\0';
        return true;
    }
    return false;
}

static wc_host_table *open_table(wc_segment *hosts, const wc_channel *channel) {
    if (!atomic_load(&channel->control->was_pushed))
        return NULL;
    wc_path path = wc_hosts_path(channel);
    if (!hosts->locks.open && wc_segment_open(hosts, &path, &wc_hosts_kind, 1, NULL) != WCAST_OK)
        return NULL;
    return wc_owner_alive(hosts) ? hosts->body : NULL;
}

size_t wc_hosts_count_readers(wc_segment *hosts, const wc_channel *channel, const wc_role *role,
                              uint64_t version) {
    wc_host_table *table = open_table(hosts, channel);
    if (!table)
        return 0;
    atomic_store(&table->awaited_ns, wc_now_ns());
    wc_futex_wake(&table->awaited);
    uint64_t run = atomic_load(&channel->control->id);
    size_t count = 0;
    for (uint32_t i = 0; i < wc_host_table_size(table); i++) {
        wc_host_report report;
        if (!wc_host_row_is_alive(&table->rows[i]) || !wc_host_row_read(&table->rows[i], &report) ||
            report.run != run)
            continue;
        for (const wc_role_report *row = report.roles; row < report.roles + WC_MAX_REPORTED_ROLES;
             row++)
            if (strcmp(row->role.text, role->text) == 0 && row->newest >= version)
                count += row->oldest >= version ? row->count : row->newest_count;
    }
    return count;
}
