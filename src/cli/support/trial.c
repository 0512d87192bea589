/* The learner's side of a trial. */
#include "cli/support/trial.h"

#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/support/child.h"
#include "cli/support/model.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

typedef struct learner {
    cli_trial *trial;
    cli_model model;
    wcast_publisher *publisher;
    cli_child *children;
    int64_t
        *times_ns; /* rows of one per version: publishes, then each actor's pulls and latencies */
    cli_actor_job job;
    uint64_t version;
    int64_t started_ns; /* when its publish began */
} learner;

void cli_trial_name(char name[CLI_TRIAL_NAME_SIZE]) {
    snprintf(name, CLI_TRIAL_NAME_SIZE, "trial-%d-%" PRIx64, getpid(), cli_now_ns());
}

static int64_t *publish_times(const learner *self) {
    return self->times_ns;
}

static int64_t *pull_times(const learner *self, long actor) {
    return self->times_ns + (1 + 2 * actor) * self->job.config.versions;
}

static int64_t *latencies(const learner *self, long actor) {
    return pull_times(self, actor) + self->job.config.versions;
}

static int ascending(const void *a, const void *b) {
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

static cli_timing summarise(int64_t *times_ns, long count) {
    qsort(times_ns, (size_t)count, sizeof *times_ns, ascending);
    return (cli_timing){(times_ns[(count - 1) / 2] + times_ns[count / 2]) / 2, times_ns[count - 1]};
}

static bool receive(learner *self, long actor, void *message, size_t size) {
    return cli_child_receive(&self->children[actor], message, size, self->job.config.timeout_ns);
}

static bool start(learner *self, long actor) {
    self->job.device = self->trial->actors[actor].device;
    return cli_child_start(&self->children[actor], &cli_actor_command, &self->job,
                           sizeof self->job);
}

static bool await_route(learner *self, long actor) {
    return receive(self, actor, &self->trial->actors[actor].transport, sizeof(cli_route));
}

static bool await_pull(learner *self, long actor) {
    cli_actor_times times;
    if (!receive(self, actor, &times, sizeof times))
        return false;
    pull_times(self, actor)[self->version - 1] = times.pulled_ns - times.woken_ns;
    latencies(self, actor)[self->version - 1] = times.pulled_ns - self->started_ns;
    return true;
}

static bool order_check(learner *self, long actor) {
    return cli_send(self->children[actor].link, &self->version, sizeof self->version);
}

static bool await_check(learner *self, long actor) {
    return receive(self, actor, &(uint64_t){0}, sizeof(uint64_t));
}

static bool finish(learner *self, long actor) {
    cli_trial_actor *result = &self->trial->actors[actor];
    result->pull = summarise(pull_times(self, actor), self->job.config.versions);
    result->latency = summarise(latencies(self, actor), self->job.config.versions);
    return cli_child_join(&self->children[actor], self->job.config.timeout_ns);
}

static bool for_each_actor(learner *self, bool (*step)(learner *, long actor)) {
    for (long actor = 0; actor < self->trial->actor_count; actor++)
        if (!step(self, actor))
            return cli_fail("actor %ld on %s: %s", actor,
                            cli_device(self->trial->actors[actor].device).text, cli_error());
    return true;
}

static bool publish(learner *self) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.step = (int64_t)self->version;
    options.timeout_ns = self->job.config.timeout_ns;
    self->started_ns = cli_now_ns();
    bool ok = cli_ok(wcast_publisher_publish(self->publisher, self->model.tensors,
                                             self->model.count, &options, NULL)) &&
              cli_ok(wcast_publisher_flush(self->publisher, options.timeout_ns));
    publish_times(self)[self->version - 1] = cli_now_ns() - self->started_ns;
    return ok;
}

static bool run_versions(learner *self) {
    for (self->version = 1; self->version <= (uint64_t)self->job.config.versions; self->version++)
        if (!cli_model_set(&self->model, self->version) || !publish(self) ||
            !for_each_actor(self, await_pull) || !for_each_actor(self, order_check) ||
            !for_each_actor(self, await_check))
            return false;
    self->trial->publish = summarise(publish_times(self), self->job.config.versions);
    return true;
}

static bool set_up(learner *self) {
    cli_trial *trial = self->trial;
    size_t actors = (size_t)trial->actor_count;
    self->children = calloc(actors, sizeof *self->children);
    self->times_ns = calloc((1 + 2 * actors) * (size_t)trial->config.versions, sizeof(int64_t));
    if (!self->children || !self->times_ns)
        return cli_fail_memory();
    if (!cli_model_open(&self->model, trial->config.path, trial->config.width, trial->device))
        return false;
    trial->count = self->model.count;
    trial->size_bytes = self->model.size_bytes;
    cli_trial_name(self->job.channel);
    return cli_ok(wcast_publisher_create(self->job.channel, self->model.tensors, self->model.count,
                                         NULL, &self->publisher));
}

bool cli_trial_run(cli_trial *trial) {
    learner self = {.trial = trial, .job.config = trial->config};
    bool ok = set_up(&self) && for_each_actor(&self, start) && for_each_actor(&self, await_route) &&
              run_versions(&self) && for_each_actor(&self, finish);
    /* The last to close a channel removes it, and an actor that had to be killed would not. */
    for (long actor = 0; self.children && actor < trial->actor_count; actor++)
        cli_child_stop(&self.children[actor]);
    ok = cli_still_ok(ok, wcast_publisher_close(self.publisher));
    cli_model_close(&self.model);
    free(self.times_ns);
    free(self.children);
    return ok;
}
