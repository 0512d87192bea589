/* Figures as lines and tables for people. */
#include <inttypes.h>
#include <string.h>

#include "cli/report/report.h"
#include "cli/support/text.h"

enum { META_SHOWN_BYTES = 200 };

static void print_readers(const wcast_reader_stats *reader) {
    if (reader)
        printf("\n%8s  %-12s%10s%8s%6s%15s  %s\n", "reader", "route", "version", "lag", "pins",
               "oldest pinned", "role");
    for (; reader; reader = reader->next)
        cli_print(stdout, "%8d  %-12s%10" PRIu64 "%8" PRIu64 "%6u%15" PRIu64 "  %s\n", reader->pid,
                  wcast_route_name(reader->route), reader->version, reader->lag, reader->pins,
                  reader->oldest_pinned, *reader->role ? reader->role : "-");
}

static void print_hosts(const wcast_host_stats *host) {
    if (host)
        printf("\n%8s%10s%8s  %-8s%12s  %s\n", "readers", "version", "lag", "state", "last report",
               "host");
    for (; host; host = host->next)
        cli_print(stdout, "%8u%10" PRIu64 "%8" PRIu64 "  %-8s%12s  %s\n", host->readers,
                  host->version, host->lag, host->alive ? "alive" : "silent",
                  cli_duration((double)host->silent_ns).text, host->name);
}

static void print_meta(const char *meta) {
    size_t size = strlen(meta), shown = size < META_SHOWN_BYTES ? size : META_SHOWN_BYTES;
    while (shown > 0 && !wc_is_utf8(meta, shown))
        shown--;
    cli_print(stdout, "meta        %.*s", (int)shown, meta);
    if (shown < size)
        printf("... (%s; --json has it all)", cli_bytes((double)size).text);
    putchar('\n');
}

static void print_kept(const wcast_kept *kept) {
    for (size_t i = 0; i < kept->count; i++)
        printf("%s%" PRIu64 "%s", i == 0 ? "kept        " : ", ", kept->versions[i],
               i + 1 == kept->count ? "\n" : "");
}

static void print_channel(const wcast_channel_stats *now, const wcast_channel_stats *before,
                          int64_t interval_ns, bool has_learner) {
    const wcast_channel_stats none = {0};
    if (!before || before->publishes > now->publishes)
        before = &none;
    double publishes = (double)(now->publishes - before->publishes);
    cli_print(stdout, "slots       %u of %s on %s, %zu tensor%s\n", now->slots,
              cli_bytes((double)now->slot_bytes).text, now->gpu ? now->gpu : "the host",
              now->tensors, cli_plural(now->tensors));
    if (has_learner)
        printf("learner     %s, run %" PRIu64 "\n", wcast_learner_state_name(now->learner),
               now->run);
    printf("version     %" PRIu64 ", step %" PRId64 ", %s old\n", now->version, now->step,
           cli_duration((double)now->age_ns).text);
    if (now->meta)
        print_meta(now->meta);
    print_kept(&now->kept);
    if (now->is_pushed)
        printf("pushed      version %" PRIu64 "\n", now->pushed_version);
    printf("publishes   %.1f a second, %s each\n",
           before == &none ? now->publish_rate : publishes * WCAST_SECOND / (double)interval_ns,
           cli_duration(
               publishes ? ((double)now->publish_ns - (double)before->publish_ns) / publishes : 0)
               .text);
    printf("slot waits  %s\n",
           cli_duration((double)now->slot_wait_ns - (double)before->slot_wait_ns).text);
}

static void print_reducer(const wcast_reducer_stats *reducer) {
    printf("reduction   %s", reducer->reduction);
    if (reducer->max_workers)
        printf(", with room for %u worker%s", reducer->max_workers,
               cli_plural(reducer->max_workers));
    printf("\nfolds       %" PRIu64 ", and %u contribution%s pending\n", reducer->folds,
           reducer->pending, cli_plural(reducer->pending));
    if (reducer->workers)
        printf("\n%8s  %s\n", "worker", "pending");
    for (const wcast_worker_stats *worker = reducer->workers; worker; worker = worker->next)
        printf("%8d  %s\n", worker->pid, worker->pending ? "yes" : "no");
}

static void print_pool(const wcast_pool_stats *pool) {
    printf("sets        %u: %u free, %u held, %u sent as tickets, %u queued\n", pool->sets,
           pool->free, pool->held, pool->sent, pool->queued);
    if (pool->shut_down)
        puts("shut down   yes");
    if (pool->holders)
        printf("\n%8s%6s\n", "holder", "sets");
    for (const wcast_holder_stats *holder = pool->holders; holder; holder = holder->next)
        printf("%8d%6u\n", holder->pid, holder->sets);
}

static void print_batcher(const wcast_batcher_stats *batcher) {
    if (batcher->server_pid)
        printf("server      pid %d\n", batcher->server_pid);
    else
        puts("server      none");
    printf("clients     %u\n\n%10s%9s%8s%9s%9s%9s%14s  %s\n", batcher->clients, "batch size",
           "buffers", "spares", "clients", "waiting", "serving", "longest wait", "label");
    for (const wcast_label_stats *label = batcher->labels; label; label = label->next)
        cli_print(stdout, "%10u%9u%8u%9u%9u%9u%14s  %s\n", label->batch_size, label->buffers,
                  label->spare_buffers, label->clients, label->waiting, label->serving,
                  cli_duration((double)label->longest_wait_ns).text, label->name);
}

void cli_report_plain(const char *name, const wcast_stats *now, const wcast_stats *before,
                      int64_t interval_ns) {
    cli_print(stdout, "%-12s%s\n", now->kind, name);
    printf("state       %s, %u handle%s", cli_report_state(now), now->participants,
           cli_plural(now->participants));
    if (now->owner_alive)
        printf(", owner pid %d", now->owner_pid);
    printf("\nmemory      %s on the host, %s on a GPU\n", cli_bytes((double)now->host_bytes).text,
           cli_bytes((double)now->device_bytes).text);
    if (now->channel)
        print_channel(now->channel, before ? before->channel : NULL, interval_ns, !now->reducer);
    else if (strcmp(now->kind, "channel") == 0)
        puts("version     none, and no tensors yet");
    if (now->reducer)
        print_reducer(now->reducer);
    if (now->channel) {
        print_readers(now->channel->readers);
        print_hosts(now->channel->hosts);
    }
    if (now->pool)
        print_pool(now->pool);
    if (now->batcher)
        print_batcher(now->batcher);
}
