/* The learner and actors of job.h. */
#include "job.h"

#include <unistd.h>

learner learner_start(wcast_device device, uint32_t slots, uint64_t stamp) {
    learner self = {.weights = payload_create(device), .stamp = stamp};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = slots;
    CHECK_OK(wcast_publisher_create(NAME, self.weights.tensors, PAYLOAD_TENSORS, &options,
                                    &self.publisher));
    return self;
}

uint64_t learner_publish(learner *self) {
    wcast_publish_options options = payload_change(&self->weights, PAYLOAD_ALL, ++self->stamp);
    options.timeout_ns = 0;
    uint64_t version = 0;
    CHECK_OK(wcast_publisher_publish(self->publisher, self->weights.tensors, PAYLOAD_TENSORS,
                                     &options, &version));
    CHECK_OK(wcast_publisher_flush(self->publisher, WCAST_FOREVER));
    return version;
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

uint64_t actor_pull(actor *self) {
    CHECK_OK(wcast_subscriber_pull(self->subscriber, self->weights.tensors, PAYLOAD_TENSORS, NULL,
                                   &self->held));
    CHECK_OK(wcast_subscriber_flush(self->subscriber, WCAST_FOREVER));
    CHECK_EQ(payload_read(self->weights.tensors), self->held.step);
    return self->held.number;
}

uint64_t actor_follow(actor *self, uint64_t stamp) {
    while (actor_pull(self) && self->held.step != payload_stamps(PAYLOAD_ALL, stamp, 0))
        usleep(2000);
    return self->held.number;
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

void actor_end(actor *self) {
    CHECK_OK(wcast_subscriber_close(self->subscriber));
    payload_free(&self->weights);
}
