/* Figures as JSON. */
#include "cli/report/report.h"
#include "cli/support/text.h"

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

static void put_host(wc_json_writer *json, const wcast_host_stats *host) {
    wc_json_open(json, NULL, '{');
    wc_json_put_text(json, "name", host->name);
    wc_json_put_uint(json, "version", host->version);
    wc_json_put_uint(json, "readers", host->readers);
    wc_json_put_uint(json, "lag", host->lag);
    wc_json_put_bool(json, "alive", host->alive);
    wc_json_put_int(json, "silent_ns", host->silent_ns);
    wc_json_close(json, '}');
}

static void put_channel(wc_json_writer *json, const wcast_channel_stats *channel) {
    wc_json_open(json, "channel", '{');
    wc_json_put_text(json, "run", cli_run(channel->run).text);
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
    wc_json_put_bool(json, "is_pushed", channel->is_pushed);
    wc_json_put_uint(json, "pushed_version", channel->pushed_version);
    wc_json_open(json, "hosts", '[');
    for (const wcast_host_stats *host = channel->hosts; host; host = host->next)
        put_host(json, host);
    wc_json_close(json, ']');
    wc_json_close(json, '}');
}

static void put_reducer(wc_json_writer *json, const wcast_reducer_stats *reducer) {
    wc_json_open(json, "reducer", '{');
    wc_json_put_text(json, "reduction", reducer->reduction);
    wc_json_put_uint(json, "max_workers", reducer->max_workers);
    wc_json_put_uint(json, "pending", reducer->pending);
    wc_json_put_uint(json, "folds", reducer->folds);
    wc_json_open(json, "workers", '[');
    for (const wcast_worker_stats *worker = reducer->workers; worker; worker = worker->next) {
        wc_json_open(json, NULL, '{');
        wc_json_put_int(json, "pid", worker->pid);
        wc_json_put_bool(json, "pending", worker->pending);
        wc_json_close(json, '}');
    }
    wc_json_close(json, ']');
    wc_json_close(json, '}');
}

static void put_pool(wc_json_writer *json, const wcast_pool_stats *pool) {
    wc_json_open(json, "pool", '{');
    wc_json_put_uint(json, "sets", pool->sets);
    wc_json_put_uint(json, "free", pool->free);
    wc_json_put_uint(json, "held", pool->held);
    wc_json_put_uint(json, "sent", pool->sent);
    wc_json_put_uint(json, "queued", pool->queued);
    wc_json_put_bool(json, "shut_down", pool->shut_down);
    wc_json_open(json, "holders", '[');
    for (const wcast_holder_stats *holder = pool->holders; holder; holder = holder->next) {
        wc_json_open(json, NULL, '{');
        wc_json_put_int(json, "pid", holder->pid);
        wc_json_put_uint(json, "sets", holder->sets);
        wc_json_close(json, '}');
    }
    wc_json_close(json, ']');
    wc_json_close(json, '}');
}

static void put_label(wc_json_writer *json, const wcast_label_stats *label) {
    wc_json_open(json, NULL, '{');
    wc_json_put_text(json, "name", label->name);
    wc_json_put_uint(json, "batch_size", label->batch_size);
    wc_json_put_uint(json, "buffers", label->buffers);
    wc_json_put_uint(json, "spare_buffers", label->spare_buffers);
    wc_json_put_uint(json, "clients", label->clients);
    wc_json_put_uint(json, "waiting", label->waiting);
    wc_json_put_uint(json, "serving", label->serving);
    wc_json_put_int(json, "longest_wait_ns", label->longest_wait_ns);
    wc_json_close(json, '}');
}

static void put_batcher(wc_json_writer *json, const wcast_batcher_stats *batcher) {
    wc_json_open(json, "batcher", '{');
    wc_json_put_int(json, "server_pid", batcher->server_pid);
    wc_json_put_uint(json, "clients", batcher->clients);
    wc_json_open(json, "labels", '[');
    for (const wcast_label_stats *label = batcher->labels; label; label = label->next)
        put_label(json, label);
    wc_json_close(json, ']');
    wc_json_close(json, '}');
}

static void put_null(wc_json_writer *json, const char *key) {
    wc_json_put_text(json, key, NULL);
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
    stats->channel ? put_channel(json, stats->channel) : put_null(json, "channel");
    stats->reducer ? put_reducer(json, stats->reducer) : put_null(json, "reducer");
    stats->pool ? put_pool(json, stats->pool) : put_null(json, "pool");
    stats->batcher ? put_batcher(json, stats->batcher) : put_null(json, "batcher");
    wc_json_close(json, '}');
}
