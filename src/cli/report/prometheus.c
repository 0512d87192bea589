/* Figures in Prometheus's text format, version 0.0.4.
 *
 * The format wants all samples of a metric in one group, under one HELP and one TYPE. So the one
 * function that states an object's samples runs over all objects once for each metric, and only the
 * samples of that metric are printed.
 *
 * No label holds a pid. Pids are not unique among PID namespaces, and each restart would begin new
 * series. Readers are counted by role instead. */
#include <inttypes.h>
#include <string.h>

#include "base/text.h"
#include "cli/report/report.h"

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
    X(channel_reader_pins, "Pins that the readers with that role hold on slots.")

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

static void sample_role(pass *out, const wcast_reader_stats *first) {
    uint64_t readers = 0, pins = 0, lag = 0;
    for (const wcast_reader_stats *each = first; each; each = find_role(each->next, first->role)) {
        readers++;
        pins += each->pins;
        lag = each->lag > lag ? each->lag : lag;
    }
    const char *const *labels = LABELS("role", first->role);
    sample(out, channel_reader_pins, labels, (double)pins);
    if (!*first->role) /* a relay or a mirror, which is listed only while it pins */
        return;
    sample(out, channel_readers, labels, (double)readers);
    sample(out, channel_reader_max_lag_versions, labels, (double)lag);
}

static void sample_channel(pass *out, const wcast_channel_stats *channel) {
    char run[24];
    snprintf(run, sizeof run, "%" PRIu64, channel->run);
    sample(out, channel_info, LABELS("run", run, "gpu", channel->gpu ? channel->gpu : ""), 1);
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
            sample_role(out, reader);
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
}

void cli_report_prometheus(const cli_survey *survey) {
    for (metric wanted = 0; wanted < METRIC_COUNT; wanted++) {
        pass out = {.wanted = wanted};
        for (size_t i = 0; i < survey->count; i++)
            sample_object(&out, &survey->objects.at[i]);
    }
}
