/* Figures as JSON. */
#include "cli/support/report.h"

const char *cli_report_state(const wcast_stats *stats) {
    return stats->owner_alive ? "live" : stats->participants ? "ownerless" : "dead";
}

static void put_reader(cli_json *json, const wcast_reader_stats *reader) {
    cli_json_open(json, NULL, '{');
    cli_json_int(json, "pid", reader->pid);
    cli_json_text(json, "role", reader->role);
    cli_json_text(json, "route", wcast_route_name(reader->route));
    cli_json_uint(json, "version", reader->version);
    cli_json_uint(json, "lag", reader->lag);
    cli_json_uint(json, "pins", reader->pins);
    cli_json_uint(json, "oldest_pinned", reader->oldest_pinned);
    cli_json_close(json, '}');
}

static void put_channel(cli_json *json, const wcast_channel_stats *channel) {
    cli_json_open(json, "channel", '{');
    cli_json_uint(json, "version", channel->version);
    cli_json_int(json, "step", channel->step);
    cli_json_uint(json, "tensors", channel->tensors);
    cli_json_uint(json, "slots", channel->slots);
    cli_json_uint(json, "slot_bytes", channel->slot_bytes);
    cli_json_text(json, "gpu", channel->gpu);
    cli_json_uint(json, "publishes", channel->publishes);
    cli_json_int(json, "publish_ns", channel->publish_ns);
    cli_json_int(json, "slot_wait_ns", channel->slot_wait_ns);
    cli_json_real(json, "publish_rate", channel->publish_rate);
    cli_json_int(json, "age_ns", channel->age_ns);
    cli_json_open(json, "kept", '[');
    for (size_t i = 0; i < channel->kept.count; i++)
        cli_json_uint(json, NULL, channel->kept.versions[i]);
    cli_json_close(json, ']');
    cli_json_value(json, "meta", channel->meta);
    cli_json_open(json, "readers", '[');
    for (const wcast_reader_stats *reader = channel->readers; reader; reader = reader->next)
        put_reader(json, reader);
    cli_json_close(json, ']');
    cli_json_close(json, '}');
}

void cli_report_json(cli_json *json, const char *name, const wcast_stats *stats) {
    cli_json_open(json, NULL, '{');
    cli_json_text(json, "name", name);
    cli_json_text(json, "kind", stats->kind);
    cli_json_uint(json, "participants", stats->participants);
    cli_json_bool(json, "owner_alive", stats->owner_alive);
    cli_json_int(json, "owner_pid", stats->owner_pid);
    cli_json_uint(json, "host_bytes", stats->host_bytes);
    cli_json_uint(json, "device_bytes", stats->device_bytes);
    if (stats->channel)
        put_channel(json, stats->channel);
    else
        cli_json_text(json, "channel", NULL);
    cli_json_close(json, '}');
}
