/* weightcast log: lists the versions that a remote has, and can rebuild and check each. */
#include <inttypes.h>
#include <stdlib.h>
#include <weightcast/remote.h>

#include "base/json_writer.h"
#include "cli/support/arguments.h"
#include "cli/support/progress.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

typedef enum verdict { UNCHECKED = 0, WHOLE, DAMAGED, PRUNED } verdict;

static const char *const verdict_names[] = {
    [WHOLE] = "whole", [DAMAGED] = "damaged", [PRUNED] = "pruned"};

typedef struct listing {
    const char *name;
    const wcast_log_contents *contents;
    verdict *verdicts; /* one for each entry */
    size_t count, damaged;
} listing;

static void show_progress(const wcast_progress *progress, void *verb) {
    cli_progress_show(verb, progress->done_bytes, progress->total_bytes);
}

/* Damage does not end the check, since a later keyframe may be whole. */
static bool verify_all(listing *list, wcast_log *log) {
    size_t i = 0;
    for (const wcast_log_entry *entry = list->contents->entries; entry; entry = entry->next, i++) {
        char verb[64];
        snprintf(verb, sizeof verb, "verifying %zu of %zu", i + 1, list->count);
        cli_progress_show(verb, 0, 0);
        const wcast_snapshot *snapshot = NULL;
        wcast_status status = wcast_log_read(log, &entry->version, show_progress, verb, &snapshot);
        if (status == WCAST_ERR_REFUSED) {
            cli_progress_end();
            cli_print(stderr, "weightcast: version %" PRIu64 ": %s\n", entry->version.number,
                      wcast_last_error());
            list->verdicts[i] = DAMAGED;
            list->damaged++;
        } else if (status == WCAST_OK || status == WCAST_ERR_NOT_FOUND) {
            list->verdicts[i] = status == WCAST_OK ? WHOLE : PRUNED;
        } else {
            return cli_ok(status);
        }
        if (!cli_may_go_on())
            return false;
    }
    return true;
}

static cli_phrase stored_size(uint64_t size_bytes) {
    return size_bytes ? cli_bytes((double)size_bytes) : (cli_phrase){"-"};
}

static void print_table(const listing *list, bool is_verified) {
    const wcast_log_contents *contents = list->contents;
    cli_print(stdout, "log         %s\n", list->name);
    printf("learner     %s\nhistory     %s\n", wcast_learner_state_name(contents->learner),
           contents->keeps_all ? "all" : "recent and kept versions");
    printf("\n%-20s%10s%12s%10s%10s%6s%s\n", "run", "version", "step", "keyframe", "patch", "kept",
           is_verified ? "  check" : "");
    size_t i = 0;
    for (const wcast_log_entry *entry = contents->entries; entry; entry = entry->next, i++)
        printf("%-20" PRIu64 " %9" PRIu64 " %11" PRId64 "%10s%10s%6s%s%s\n",
               entry->version.channel_id, entry->version.number, entry->version.step,
               stored_size(entry->keyframe_bytes).text, stored_size(entry->patch_bytes).text,
               entry->is_kept ? "yes" : "no", is_verified ? "  " : "",
               is_verified ? verdict_names[list->verdicts[i]] : "");
}

static void put_entry(wc_json_writer *json, const wcast_log_entry *entry, verdict check) {
    wc_json_open(json, NULL, '{');
    wc_json_put_text(json, "run", cli_run(entry->version.channel_id).text);
    wc_json_put_uint(json, "version", entry->version.number);
    wc_json_put_int(json, "step", entry->version.step);
    wc_json_put_uint(json, "keyframe_bytes", entry->keyframe_bytes);
    wc_json_put_uint(json, "patch_bytes", entry->patch_bytes);
    wc_json_put_bool(json, "is_kept", entry->is_kept);
    wc_json_put_text(json, "check", verdict_names[check]);
    wc_json_close(json, '}');
}

static void print_json(const listing *list) {
    wc_json_writer json = {.out = stdout};
    wc_json_open(&json, NULL, '{');
    wc_json_put_text(&json, "channel", list->name);
    wc_json_put_text(&json, "learner", wcast_learner_state_name(list->contents->learner));
    wc_json_put_bool(&json, "keeps_all", list->contents->keeps_all);
    wc_json_open(&json, "versions", '[');
    size_t i = 0;
    for (const wcast_log_entry *entry = list->contents->entries; entry; entry = entry->next)
        put_entry(&json, entry, list->verdicts[i++]);
    wc_json_close(&json, ']');
    wc_json_close(&json, '}');
}

static bool show(const char *name, wcast_log *log, bool verifies, bool as_json) {
    listing list = {.name = name, .contents = wcast_log_list(log)};
    for (const wcast_log_entry *entry = list.contents->entries; entry; entry = entry->next)
        list.count++;
    list.verdicts = calloc(list.count + 1, sizeof *list.verdicts);
    if (!list.verdicts)
        return cli_fail_memory();
    bool ok = !verifies || verify_all(&list, log);
    cli_progress_end();
    if (ok && as_json)
        print_json(&list);
    else if (ok)
        print_table(&list, verifies);
    free(list.verdicts);
    return ok && (list.damaged == 0 || cli_fail("%zu of %zu version%s cannot be rebuilt",
                                                list.damaged, list.count, cli_plural(list.count)));
}

static bool show_log(char **words) {
    const char *name = NULL, *remote = NULL;
    bool verifies = false, as_json = false;
    CLI_PARSE(
        &cli_log_command, words, cli_text("NAME", NULL, &name, "the channel"),
        cli_text("REMOTE", NULL, &remote, "a folder, s3://BUCKET/PREFIX or https://HOST/PATH"),
        cli_flag("--verify", &verifies, "rebuild and check every version"),
        cli_json_flag(&as_json));
    wcast_log *log = NULL;
    bool ok =
        cli_ok(wcast_log_open(name, remote, NULL, &log)) && show(name, log, verifies, as_json);
    wcast_log_close(log);
    return ok;
}

const cli_command cli_log_command = {"log", "List the versions that a remote has", show_log};
