/* An actor's side of a trial, in a process of its own. */
#include <inttypes.h>
#include <stdio.h>

#include "cli/support/child.h"
#include "cli/support/model.h"
#include "cli/support/stop.h"
#include "cli/support/trial.h"

typedef struct actor {
    cli_actor_job job;
    cli_model model;
    wcast_subscriber *subscriber;
    wcast_version held;
} actor;

static bool subscribe(actor *self) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = self->job.device;
    options.timeout_ns = self->job.config.timeout_ns;
    wcast_transport transport;
    if (!cli_ok(wcast_subscriber_open(self->job.channel, &options, &self->subscriber)) ||
        !cli_ok(wcast_subscriber_transport(self->subscriber, &transport)))
        return false;
    cli_route route = {.route = transport.route};
    snprintf(route.reason, sizeof route.reason, "%s", transport.reason);
    return cli_send(CLI_PARENT, &route, sizeof route);
}

/* The learner keeps the time limit, and stops this process when it runs out. */
static bool pull_next(actor *self) {
    if (!cli_ok(wcast_subscriber_wait(self->subscriber, NULL, WCAST_FOREVER, NULL)))
        return false;
    cli_actor_times times = {.woken_ns = cli_now_ns()};
    if (!cli_ok(wcast_subscriber_pull(self->subscriber, self->model.tensors, self->model.count,
                                      NULL, &self->held)) ||
        !cli_ok(wcast_subscriber_flush(self->subscriber, WCAST_FOREVER)))
        return false;
    times.pulled_ns = cli_now_ns();
    return cli_send(CLI_PARENT, &times, sizeof times);
}

static bool check(actor *self) {
    uint64_t version = 0;
    if (!cli_receive(&version, sizeof version))
        return false;
    if (self->held.number != version || self->held.step != (int64_t)version)
        return cli_fail("version %" PRIu64 " arrived as version %" PRIu64 " with step %" PRId64,
                        version, self->held.number, self->held.step);
    return cli_model_check(&self->model, version) && cli_send(CLI_PARENT, &version, sizeof version);
}

static bool act(char **words __attribute__((unused))) {
    actor self = {0};
    const cli_trial_config *config = &self.job.config;
    bool ok = cli_receive(&self.job, sizeof self.job) &&
              cli_model_open(&self.model, config->path, config->width, self.job.device) &&
              subscribe(&self);
    for (long i = 0; ok && i < config->versions; i++)
        ok = pull_next(&self) && check(&self);
    ok = cli_still_ok(ok, wcast_subscriber_close(self.subscriber));
    cli_model_close(&self.model);
    return ok;
}

const cli_command cli_actor_command = {"_actor", NULL, act};
