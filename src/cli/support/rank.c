/* Running a rank, and starting and watching a host's ranks. Each has a process, so that one which
 * hangs inside NCCL can be ended, and none has a context on another's GPU. */
#include "cli/support/rank.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/json_writer.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

#define RECONNECT_PAUSE_NS (WCAST_SECOND / 4)
#define WATCH_SLICE_MS 100

/* `trouble` is NULL for good news. Ranks share their output, so each line is one write. */
static void report(const cli_rank *rank, const char *event, const char *trouble) {
    if (rank->on_trial)
        return;
    cli_phrase device = cli_device(rank->options.device);
    if (rank->as_json) {
        wc_json_writer json = {.out = stdout};
        wc_json_open(&json, NULL, '{');
        wc_json_put_text(&json, "channel", rank->name);
        wc_json_put_int(&json, "rank", rank->rank);
        wc_json_put_int(&json, "ranks", rank->rank_count);
        wc_json_put_text(&json, "device", device.text);
        wc_json_put_text(&json, "event", event);
        wc_json_put_text(&json, "detail", trouble);
        wc_json_close(&json, '}');
    } else {
        cli_print(trouble ? stderr : stdout, "rank %d of %d on %s is %s%s%s\n", rank->rank,
                  rank->rank_count, device.text, event, trouble ? ": " : "",
                  trouble ? trouble : "");
    }
    fflush(stdout);
    fflush(stderr);
}

/* Returns what ended the link, or WCAST_OK after a stop. */
static wcast_status serve_link(const cli_rank *rank, wcast_relay *relay) {
    wcast_nccl_options nccl = WCAST_NCCL_OPTIONS_INIT;
    nccl.rank = rank->rank;
    nccl.rank_count = rank->rank_count;
    nccl.id_file = rank->id_file;
    nccl.pause_ns = rank->pause_ns;
    wcast_status status = wcast_relay_connect_nccl(relay, &nccl);
    if (status == WCAST_OK)
        report(rank, "connected", NULL);
    while (status == WCAST_OK && cli_may_go_on()) {
        status = wcast_relay_step(relay, true, NULL);
        if (status == WCAST_ERR_TIMEOUT) {
            report(rank, "blocked", wcast_last_error());
            status = WCAST_OK;
        }
    }
    return cli_may_go_on() ? status : WCAST_OK;
}

bool cli_rank_run(const cli_rank *rank) {
    setvbuf(stderr, NULL, _IOLBF, 0);
    wcast_relay *relay = NULL;
    wcast_status status = wcast_relay_open(rank->name, &rank->options, &relay);
    while (status == WCAST_OK && cli_may_go_on()) {
        status = serve_link(rank, relay);
        if (status == WCAST_ERR_PEER_LOST && !rank->on_trial) {
            report(rank, "disconnected", wcast_last_error());
            cli_sleep(RECONNECT_PAUSE_NS);
            status = WCAST_OK;
        }
    }
    bool ok = cli_ok(status);
    return cli_still_ok(ok, wcast_relay_close(relay));
}

static bool run_child(char **words __attribute__((unused))) {
    cli_rank rank;
    return cli_receive(&rank, sizeof rank) && cli_rank_run(&rank);
}

const cli_command cli_rank_command = {"_rank", NULL, run_child};

bool cli_host_ranks_start(cli_host_ranks *ranks, const cli_rank *pattern) {
    cli_rank rank = *pattern;
    const char *folder = getenv("WEIGHTCAST_DIR");
    snprintf(rank.id_file, sizeof rank.id_file, "%s/.weightcast-nccl-%d-%lld",
             folder && *folder ? folder : "/dev/shm", getpid(), (long long)cli_now_ns());
    snprintf(ranks->id_file, sizeof ranks->id_file, "%s", rank.id_file);
    rank.rank_count = ranks->count;
    for (rank.rank = 0; rank.rank < ranks->count; rank.rank++) {
        rank.options.device = ranks->devices[rank.rank];
        if (!cli_child_start(&ranks->children[rank.rank], &cli_rank_command, &rank, sizeof rank))
            return false;
    }
    return true;
}

bool cli_host_ranks_watch(cli_host_ranks *ranks, int64_t timeout_ns) {
    struct pollfd links[CLI_MAX_GPUS + 1];
    for (int i = 0; i < ranks->count; i++)
        links[i] = (struct pollfd){ranks->children[i].link, POLLIN, 0};
    int64_t started_ns = cli_now_ns();
    do {
        poll(links, (nfds_t)ranks->count, WATCH_SLICE_MS);
        for (int i = 0; i < ranks->count && cli_may_go_on(); i++) {
            if (!links[i].revents)
                continue;
            cli_child_receive(&ranks->children[i], &(char){0}, 1, 0); /* it sends only its end */
            return cli_fail("rank %d on %s: %s", i, cli_device(ranks->devices[i]).text,
                            cli_error());
        }
    } while (cli_may_go_on() && (timeout_ns < 0 || cli_now_ns() - started_ns < timeout_ns));
    return true;
}

void cli_host_ranks_stop(cli_host_ranks *ranks) {
    for (int i = 0; i < ranks->count; i++) /* all at once, or the rest would report a loss */
        if (ranks->children[i].pid != 0)
            kill(ranks->children[i].pid, SIGTERM);
    for (int i = 0; i < ranks->count; i++)
        cli_child_stop(&ranks->children[i]);
    if (*ranks->id_file)
        unlink(ranks->id_file);
}
