/* Figures as JSON. */
#include <inttypes.h>

#include "cli/report/report.h"

static void put_reader(wc_json_writer *json, const wcast_reader_stats *reader) {
    wc_json_open(json, NULL, '{');
    wc_json_put_int(json, "pid", reader->pid);
    wc_json_put_text(json, "role", reader->role);
    wc_json_put_text(json, "route", wcast_route_name(reader->route));
    wc_json_put_uint(json, "version", reader->version);
    wc_json_put_uint(json, "lag", reader->lag);
    wc_json_put_uint(json, "pins", reader->pins);
    wc_json_put_uint(json, "oldest_pinned", reader->oldest_pinned);
    wc_json_close(json, '}');
}

static void put_channel(wc_json_writer *json, const wcast_channel_stats *channel) {
    char run[24]; /* as text, because many parsers would round a number of 64 bits */
    snprintf(run, sizeof run, "%" PRIu64, channel->run);
    wc_json_open(json, "channel", '{');
    wc_json_put_text(json, "run", run);
    wc_json_put_text(json, "learner", wcast_learner_state_name(channel->learner));
    wc_json_put_uint(json, "version", channel->version);
    wc_json_put_int(json, "step", channel->step);
    wc_json_put_uint(json, "tensors", channel->tensors);
    wc_json_put_uint(json, "slots", channel->slots);
    wc_json_put_uint(json, "slot_bytes", channel->slot_bytes);
    wc_json_put_text(json, "gpu", channel->gpu);
    wc_json_put_uint(json, "publishes", channel->publishes);
    wc_json_put_int(json, "publish_ns", channel->publish_ns);
    wc_json_put_int(json, "slot_wait_ns", channel->slot_wait_ns);
    wc_json_put_real(json, "publish_rate", channel->publish_rate);
    wc_json_put_int(json, "age_ns", channel->age_ns);
    wc_json_open(json, "kept", '[');
    for (size_t i = 0; i < channel->kept.count; i++)
        wc_json_put_uint(json, NULL, channel->kept.versions[i]);
    wc_json_close(json, ']');
    wc_json_put_value(json, "meta", channel->meta);
    wc_json_open(json, "readers", '[');
    for (const wcast_reader_stats *reader = channel->readers; reader; reader = reader->next)
        put_reader(json, reader);
    wc_json_close(json, ']');
    wc_json_close(json, '}');
}

void cli_report_json(wc_json_writer *json, const char *name, const wcast_stats *stats) {
    wc_json_open(json, NULL, '{');
    wc_json_put_text(json, "name", name);
    wc_json_put_text(json, "kind", stats->kind);
    wc_json_put_uint(json, "participants", stats->participants);
    wc_json_put_bool(json, "owner_alive", stats->owner_alive);
    wc_json_put_int(json, "owner_pid", stats->owner_pid);
    wc_json_put_uint(json, "host_bytes", stats->host_bytes);
    wc_json_put_uint(json, "device_bytes", stats->device_bytes);
    if (stats->channel)
        put_channel(json, stats->channel);
    else
        wc_json_put_text(json, "channel", NULL);
    wc_json_close(json, '}');
}
