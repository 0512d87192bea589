/* Figures in Prometheus's text format, version 0.0.4.
 *
 * The format wants all samples of a metric in one group, under one HELP and one TYPE. So the one
 * function that states an object's samples runs over all objects once for each metric, and only the
 * samples of that metric are printed.
 *
 * No label holds a pid. Pids are not unique among PID namespaces, and each restart would begin new
 * series. Readers are counted by role instead. */
#include <string.h>

#include "cli/report/report.h"
#include "cli/support/text.h"

/* Each metric's name after "weightcast_", and its help. One that ends in "_total" is a counter, and
 * the others are gauges. */
#define METRICS(X)                                                                                 \
    X(object_state, "1 for the state that the object is in, and 0 for the others.")                \
    X(object_info, "1, with the object's kind as a label.")                                        \
    X(object_handles, "Live handles that have the object open.")                                   \
    X(object_host_bytes, "The size of the object's files, without those of its mirrors.")          \
    X(object_device_bytes, "The size of the object's slots on a GPU.")                             \
    X(channel_info, "1, with the channel's run and the GPU of its slots as labels.")               \
    X(channel_learner_state, "1 for the state that the learner is in, and 0 for the others.")      \
    X(channel_version, "The number of the newest version.")                                        \
    X(channel_step, "The step of the newest version.")                                             \
    X(channel_version_age_seconds, "The time since the newest version reached this host.")         \
    X(channel_tensors, "Tensors in each version.")                                                 \
    X(channel_slots, "Slots that exist.")                                                          \
    X(channel_slot_bytes, "The size of one slot.")                                                 \
    X(channel_kept_versions, "Versions that are kept until they are released.")                    \
    X(channel_publishes_total, "Versions that have been published on this host.")                  \
    X(channel_publish_seconds_total, "Time from taking a slot until its version was visible.")     \
    X(channel_slot_wait_seconds_total, "Time that publishers have waited for a slot.")             \
    X(channel_readers, "Live readers with that role.")                                             \
    X(channel_reader_max_lag_versions, "How far the slowest reader with that role is behind.")     \
    X(channel_reader_pins, "Pins that the readers with that role hold on slots.")                  \
    X(channel_pushed, "1 if a process of this host stores the versions in a remote, and else 0.")  \
    X(channel_pushed_version, "The number of the newest version in the remote.")                   \
    X(channel_host_up, "1 if that host's reports to the remote still change, and else 0.")         \
    X(channel_host_version, "The number of the newest version that has reached that host.")        \
    X(channel_host_readers, "Subscribers on that host.")                                           \
    X(channel_host_lag_versions, "How far that host, or its slowest subscriber, is behind.")       \
    X(channel_host_silent_seconds, "The time since that host's report last changed.")              \
    X(reducer_info, "1, with the reduction as a label.")                                           \
    X(reducer_workers, "Live workers.")                                                            \
    X(reducer_pending_contributions, "Contributions that await a fold.")                           \
    X(reducer_folds_total, "Folds and loads that made a version.")                                 \
    X(pool_sets, "Sets in that state.")                                                            \
    X(pool_holders, "Live handles that hold any set.")                                             \
    X(pool_shut_down, "1 if the pool has been shut down, and else 0.")                             \
    X(batcher_server_up, "1 if a server is serving, and else 0.")                                  \
    X(batcher_clients, "Live clients.")                                                            \
    X(batcher_label_batch_size_rows, "Rows in a full batch.")                                      \
    X(batcher_label_buffers, "Buffers that the label was made with.")                              \
    X(batcher_label_spare_buffers, "Buffers added because stopped clients held the others.")       \
    X(batcher_label_clients, "Live clients that have a request in the label's buffers.")           \
    X(batcher_label_requests, "Requests in that state.")                                           \
    X(batcher_label_longest_wait_seconds, "How long the oldest waiting request has waited.")

#define ENUMERATOR(name, help) name,
typedef enum metric { METRICS(ENUMERATOR) METRIC_COUNT } metric;

#define ROW(name, help) {"weightcast_" #name, help},
static const struct { const char *name, *help; } metrics[] = {METRICS(ROW)};

/* One run over the objects. */
typedef struct pass {
    metric wanted;
    bool has_heading;
    const char *object; /* the name of the one whose samples are being stated */
} pass;

/* A sample's labels besides the object's name, as keys and values in turn. */
#define LABELS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Says whether all of the text could be printed. The format has no escape for a byte that is not
 * UTF-8, or for a control character other than a newline, so each of those becomes U+FFFD. */
static bool print_escaped(const char *text) {
    bool is_exact = true;
    for (const char *end = text + strlen(text); text < end;) {
        uint32_t code = 0;
        size_t length = wc_utf8_decode(text, (size_t)(end - text), &code);
        if (*text == '\n' || *text == '"' || *text == '\\') {
            printf("\\%c", *text == '\n' ? 'n' : *text);
        } else if (length == 0 || wc_is_control(code)) {
            fputs("\xef\xbf\xbd", stdout);
            is_exact = false;
        } else {
            fwrite(text, 1, length, stdout);
        }
        text += length ? length : 1;
    }
    return is_exact;
}

/* If the value lost anything, a second label has its bytes, so that no two series are alike. */
static void print_label(char before, const char *key, const char *value) {
    printf("%c%s=\"", before, key);
    if (!print_escaped(value)) {
        printf("\",%s_hex=\"", key);
        for (; *value; value++)
            printf("%02x", (unsigned char)*value);
    }
    putchar('"');
}

static void print_heading(metric which) {
    const char *name = metrics[which].name;
    printf("# HELP %s %s\n# TYPE %s %s\n", name, metrics[which].help, name,
           strcmp(strrchr(name, '_'), "_total") == 0 ? "counter" : "gauge");
}

/* `labels` may be NULL. Sixteen digits hold every whole number that Prometheus can. */
static void sample(pass *out, metric which, const char *const *labels, double value) {
    if (which != out->wanted)
        return;
    if (!out->has_heading)
        print_heading(which);
    out->has_heading = true;
    fputs(metrics[which].name, stdout);
    print_label('{', "name", out->object);
    for (; labels && *labels; labels += 2)
        print_label(',', labels[0], labels[1]);
    printf("} %.16g\n", value);
}

static double seconds(int64_t time_ns) {
    return (double)time_ns / WCAST_SECOND;
}

static const wcast_reader_stats *find_role(const wcast_reader_stats *reader, const char *role) {
    while (reader && strcmp(reader->role, role) != 0)
        reader = reader->next;
    return reader;
}

static void sample_role(pass *out, const wcast_reader_stats *list, const char *role) {
    uint64_t readers = 0, pins = 0, lag = 0;
    for (const wcast_reader_stats *each = list; each; each = each->next) {
        if (strcmp(each->role, role) != 0)
            continue;
        readers++;
        pins += each->pins;
        lag = each->lag > lag ? each->lag : lag;
    }
    const char *const *labels = LABELS("role", role);
    sample(out, channel_reader_pins, labels, (double)pins);
    if (!*role) /* a relay or a mirror, which is listed only while it pins */
        return;
    sample(out, channel_readers, labels, (double)readers);
    sample(out, channel_reader_max_lag_versions, labels, (double)lag);
}

/* Containers may share a host name, and a host that has restarted is listed twice for a while. So
 * the live hosts of one name are one series, which has the worst of their figures. If none lives,
 * it has those of the last that reported. */
static wcast_host_stats merge_hosts(const wcast_host_stats *first) {
    wcast_host_stats all = *first;
    for (const wcast_host_stats *each = first->next; each; each = each->next) {
        if (strcmp(each->name, all.name) != 0)
            continue;
        if (each->alive && all.alive) {
            all.readers += each->readers;
            all.version = each->version < all.version ? each->version : all.version;
            all.lag = each->lag > all.lag ? each->lag : all.lag;
            all.silent_ns = each->silent_ns > all.silent_ns ? each->silent_ns : all.silent_ns;
        } else if (!all.alive && (each->alive || each->silent_ns < all.silent_ns)) {
            all = *each;
        }
    }
    return all;
}

static const wcast_host_stats *find_host(const wcast_host_stats *host, const char *name) {
    while (host && strcmp(host->name, name) != 0)
        host = host->next;
    return host;
}

static void sample_remote(pass *out, const wcast_channel_stats *channel) {
    sample(out, channel_pushed, NULL, channel->is_pushed);
    if (channel->is_pushed)
        sample(out, channel_pushed_version, NULL, (double)channel->pushed_version);
    for (const wcast_host_stats *each = channel->hosts; each; each = each->next) {
        if (find_host(channel->hosts, each->name) != each)
            continue;
        wcast_host_stats host = merge_hosts(each);
        const char *const *labels = LABELS("host", host.name);
        sample(out, channel_host_up, labels, host.alive);
        sample(out, channel_host_version, labels, (double)host.version);
        sample(out, channel_host_readers, labels, host.readers);
        sample(out, channel_host_lag_versions, labels, (double)host.lag);
        sample(out, channel_host_silent_seconds, labels, seconds(host.silent_ns));
    }
}

static void sample_channel(pass *out, const wcast_channel_stats *channel) {
    cli_phrase run = cli_run(channel->run);
    sample(out, channel_info, LABELS("run", run.text, "gpu", channel->gpu ? channel->gpu : ""), 1);
    for (wcast_learner_state state = 0; state <= WCAST_LEARNER_UNREACHABLE; state++)
        sample(out, channel_learner_state, LABELS("state", wcast_learner_state_name(state)),
               state == channel->learner);
    sample(out, channel_version, NULL, (double)channel->version);
    sample(out, channel_step, NULL, (double)channel->step);
    if (channel->publishes > 0)
        sample(out, channel_version_age_seconds, NULL, seconds(channel->age_ns));
    sample(out, channel_tensors, NULL, (double)channel->tensors);
    sample(out, channel_slots, NULL, channel->slots);
    sample(out, channel_slot_bytes, NULL, (double)channel->slot_bytes);
    sample(out, channel_kept_versions, NULL, (double)channel->kept.count);
    sample(out, channel_publishes_total, NULL, (double)channel->publishes);
    sample(out, channel_publish_seconds_total, NULL, seconds(channel->publish_ns));
    sample(out, channel_slot_wait_seconds_total, NULL, seconds(channel->slot_wait_ns));
    for (const wcast_reader_stats *reader = channel->readers; reader; reader = reader->next)
        if (find_role(channel->readers, reader->role) == reader)
            sample_role(out, reader, reader->role);
    sample_remote(out, channel);
}

static void sample_reducer(pass *out, const wcast_reducer_stats *reducer) {
    uint32_t workers = 0;
    for (const wcast_worker_stats *worker = reducer->workers; worker; worker = worker->next)
        workers++;
    sample(out, reducer_info, LABELS("reduction", reducer->reduction), 1);
    sample(out, reducer_workers, NULL, workers);
    sample(out, reducer_pending_contributions, NULL, reducer->pending);
    sample(out, reducer_folds_total, NULL, (double)reducer->folds);
}

static void sample_pool(pass *out, const wcast_pool_stats *pool) {
    uint32_t holders = 0;
    for (const wcast_holder_stats *holder = pool->holders; holder; holder = holder->next)
        holders++;
    sample(out, pool_sets, LABELS("state", "free"), pool->free);
    sample(out, pool_sets, LABELS("state", "held"), pool->held);
    sample(out, pool_sets, LABELS("state", "sent"), pool->sent);
    sample(out, pool_sets, LABELS("state", "queued"), pool->queued);
    sample(out, pool_holders, NULL, holders);
    sample(out, pool_shut_down, NULL, pool->shut_down);
}

static void sample_batcher(pass *out, const wcast_batcher_stats *batcher) {
    sample(out, batcher_server_up, NULL, batcher->server_pid != 0);
    sample(out, batcher_clients, NULL, batcher->clients);
    for (const wcast_label_stats *label = batcher->labels; label; label = label->next) {
        const char *const *labels = LABELS("label", label->name);
        sample(out, batcher_label_batch_size_rows, labels, label->batch_size);
        sample(out, batcher_label_buffers, labels, label->buffers);
        sample(out, batcher_label_spare_buffers, labels, label->spare_buffers);
        sample(out, batcher_label_clients, labels, label->clients);
        sample(out, batcher_label_requests, LABELS("label", label->name, "state", "waiting"),
               label->waiting);
        sample(out, batcher_label_requests, LABELS("label", label->name, "state", "serving"),
               label->serving);
        sample(out, batcher_label_longest_wait_seconds, labels, seconds(label->longest_wait_ns));
    }
}

static void sample_object(pass *out, const cli_object *object) {
    static const char *const states[] = {"live", "ownerless", "dead", "absent", "unreadable", NULL};
    const wcast_stats *stats = object->stats;
    const char *state = stats                                   ? cli_report_state(stats)
                        : object->status == WCAST_ERR_NOT_FOUND ? "absent"
                                                                : "unreadable";
    out->object = object->name;
    for (const char *const *each = states; *each; each++)
        sample(out, object_state, LABELS("state", *each), strcmp(*each, state) == 0);
    if (!stats)
        return;
    sample(out, object_info, LABELS("kind", stats->kind), 1);
    sample(out, object_handles, NULL, stats->participants);
    sample(out, object_host_bytes, NULL, (double)stats->host_bytes);
    sample(out, object_device_bytes, NULL, (double)stats->device_bytes);
    if (stats->channel)
        sample_channel(out, stats->channel);
    if (stats->reducer)
        sample_reducer(out, stats->reducer);
    if (stats->pool)
        sample_pool(out, stats->pool);
    if (stats->batcher)
        sample_batcher(out, stats->batcher);
}

void cli_report_prometheus(const cli_survey *survey) {
    for (metric wanted = 0; wanted < METRIC_COUNT; wanted++) {
        pass out = {.wanted = wanted};
        for (size_t i = 0; i < survey->count; i++)
            sample_object(&out, &survey->objects.at[i]);
    }
}
