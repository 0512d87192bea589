/* The learner and actors of job.h. */
#include "job.h"

#include "channel/subscriber/subscriber.h"

#include <unistd.h>

learner learner_start_as(const char *name, wcast_device device,
                         const wcast_publisher_options *options, uint64_t stamp) {
    learner self = {.weights = payload_create(device), .stamp = stamp};
    CHECK_OK(wcast_publisher_create(name, self.weights.tensors, PAYLOAD_TENSORS, options,
                                    &self.publisher));
    return self;
}

learner learner_start(wcast_device device, uint32_t slots, uint64_t stamp) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = slots;
    return learner_start_as(NAME, device, &options, stamp);
}

wcast_status learner_try_publish(learner *self, const wcast_publish_options *given) {
    wcast_publish_options options = payload_change(&self->weights, PAYLOAD_ALL, self->stamp + 1);
    options.timeout_ns = given ? given->timeout_ns : 0;
    options.keep = given && given->keep;
    options.meta = given ? given->meta : NULL;
    wcast_status status = wcast_publisher_publish(self->publisher, self->weights.tensors,
                                                  PAYLOAD_TENSORS, &options, &self->number);
    self->stamp += status == WCAST_OK;
    return status == WCAST_OK ? wcast_publisher_flush(self->publisher, WCAST_FOREVER) : status;
}

uint64_t learner_publish(learner *self) {
    CHECK_OK(learner_try_publish(self, NULL));
    return self->number;
}

uint64_t learner_keep(learner *self, const char *meta) {
    CHECK_OK(learner_try_publish(
        self, &(wcast_publish_options){.timeout_ns = WCAST_FOREVER, .keep = true, .meta = meta}));
    return self->number;
}

uint64_t learner_publish_some(learner *self, unsigned mask) {
    wcast_publish_options options = payload_change(&self->weights, mask, ++self->stamp);
    CHECK_OK(wcast_publisher_publish(self->publisher, self->weights.tensors, PAYLOAD_TENSORS,
                                     &options, &self->number));
    CHECK_OK(wcast_publisher_flush(self->publisher, WCAST_FOREVER));
    return self->number;
}

void learner_end(learner *self) {
    CHECK_OK(wcast_publisher_close(self->publisher));
    payload_free(&self->weights);
}

actor actor_start(const char *name, wcast_device device) {
    actor self = {.weights = payload_create(device)};
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = device;
    CHECK_OK(wcast_subscriber_open(name, &options, &self.subscriber));
    return self;
}

wcast_status actor_pull_number(actor *self, uint64_t number) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.version = number;
    wcast_status status = wcast_subscriber_pull(self->subscriber, self->weights.tensors,
                                                PAYLOAD_TENSORS, &options, &self->held);
    if (status != WCAST_OK)
        return status;
    CHECK_OK(wcast_subscriber_flush(self->subscriber, WCAST_FOREVER));
    CHECK_EQ(payload_read(self->weights.tensors), self->held.step);
    CHECK(number == 0 || self->held.number == number);
    return WCAST_OK;
}

uint64_t actor_pull(actor *self) {
    CHECK_OK(actor_pull_number(self, 0));
    return self->held.number;
}

uint64_t actor_follow(actor *self, uint64_t stamp) {
    while (actor_pull(self) && self->held.step != payload_stamps(PAYLOAD_ALL, stamp, 0))
        usleep(2000);
    return self->held.number;
}

uint64_t actor_follow_to_end(actor *self) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    options.wait = true;
    for (bool more = true;; actor_pull(self)) {
        CHECK_OK(wcast_subscriber_follow(self->subscriber, &self->held, &options, &more));
        if (!more)
            return self->held.number;
    }
}

wcast_route actor_route(const actor *self) {
    wcast_transport transport;
    CHECK_OK(wcast_subscriber_transport(self->subscriber, &transport));
    return transport.route;
}

void actor_await_route(const actor *self, wcast_route route) {
    while (actor_route(self) != route)
        usleep(2000);
}

bool actor_has_publisher(const actor *self) {
    bool alive = false;
    CHECK_OK(wcast_subscriber_publisher_alive(self->subscriber, &alive));
    return alive;
}

wcast_learner_state actor_learner(const actor *self) {
    return wc_route_learner(&self->subscriber->route, self->subscriber->home);
}

void actor_end(actor *self) {
    CHECK_OK(wcast_subscriber_close(self->subscriber));
    payload_free(&self->weights);
}

uint32_t slots_of(const char *name) {
    const wcast_stats *stats;
    CHECK_OK(wcast_stats_read(name, &stats));
    uint32_t count = stats->channel->slots;
    wcast_stats_free(stats);
    return count;
}
