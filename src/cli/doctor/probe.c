/* The doctor's probes: starting one, and the child that carries it out. */
#include "cli/doctor/doctor.h"
#include "cli/support/child.h"
#include "cli/support/model.h"

static const cli_trial_config config = {.width = 8, .versions = 2, .timeout_ns = 60 * WCAST_SECOND};

bool cli_probe_run(cli_probe probe, cli_route *route) {
    cli_child child = {0};
    int64_t timeout_ns = 2 * config.timeout_ns; /* so that the child can first say what hung */
    bool ok = cli_child_start(&child, &cli_probe_command, &probe, sizeof probe) &&
              cli_child_receive(&child, route, sizeof *route, timeout_ns) &&
              cli_child_join(&child, timeout_ns);
    cli_child_stop(&child);
    return ok;
}

/* Publishes version 1, overwrites it with version 2, and pulls version 1 back. */
static bool round_trip(cli_model *model, wcast_publisher **publisher,
                       wcast_subscriber **subscriber) {
    char name[CLI_TRIAL_NAME_SIZE];
    cli_trial_name(name);
    return cli_model_set(model, 1) &&
           cli_ok(wcast_publisher_create(name, model->tensors, model->count, NULL, publisher)) &&
           cli_ok(wcast_publisher_publish(*publisher, model->tensors, model->count, NULL, NULL)) &&
           cli_ok(wcast_publisher_flush(*publisher, config.timeout_ns)) &&
           cli_model_set(model, 2) && cli_ok(wcast_subscriber_open(name, NULL, subscriber)) &&
           cli_ok(wcast_subscriber_pull(*subscriber, model->tensors, model->count, NULL, NULL)) &&
           cli_ok(wcast_subscriber_flush(*subscriber, config.timeout_ns)) &&
           cli_model_check(model, 1);
}

static bool probe_alone(wcast_device device) {
    cli_model model;
    wcast_publisher *publisher = NULL;
    wcast_subscriber *subscriber = NULL;
    bool ok = cli_model_open(&model, config.path, config.width, device) &&
              round_trip(&model, &publisher, &subscriber);
    ok = cli_still_ok(ok, wcast_subscriber_close(subscriber));
    ok = cli_still_ok(ok, wcast_publisher_close(publisher));
    cli_model_close(&model);
    return ok;
}

static bool run_probe(char **words __attribute__((unused))) {
    cli_probe probe;
    if (!cli_receive(&probe, sizeof probe))
        return false;
    cli_trial_actor actor = {.device = probe.actor};
    cli_trial trial = {
        .config = config, .device = probe.learner, .actors = &actor, .actor_count = 1};
    return (probe.in_one_process ? probe_alone(probe.learner) : cli_trial_run(&trial)) &&
           cli_send(CLI_PARENT, &actor.transport, sizeof actor.transport);
}

const cli_command cli_probe_command = {"_probe", NULL, run_probe};
