/* A learner and actors for the relay's tests. Every version's step says what its bytes must be. */
#ifndef TESTS_RELAY_JOB_H
#define TESTS_RELAY_JOB_H

#include "faults/payload.h"

#define NAME "policy"

/* What a relay sends for one version of these weights. Their table takes less. */
enum { VERSION_BYTES = 9024 };

typedef struct learner {
    payload weights;
    wcast_publisher *publisher;
    uint64_t stamp, number; /* of its last version */
} learner;

/* Its weights and slots are both on `device`. Its stamps follow `stamp`. */
learner learner_start(wcast_device device, uint32_t slots, uint64_t stamp);

/* The same under another name, and with those options unless they are NULL. */
learner learner_start_as(const char *name, wcast_device device,
                         const wcast_publisher_options *options, uint64_t stamp);

/* Publishes the next stamp and flushes. Fails the test if that has to wait for a slot. */
uint64_t learner_publish(learner *self);

/* The same with that meta and `keep`, taken from *given unless it is NULL. Returns the failure. */
wcast_status learner_try_publish(learner *self, const wcast_publish_options *given);
uint64_t learner_keep(learner *self, const char *meta);

/* Publishes the next stamp for only the tensors in `mask`. */
uint64_t learner_publish_some(learner *self, unsigned mask);

void learner_end(learner *self);

typedef struct actor {
    payload weights;
    wcast_subscriber *subscriber;
    wcast_version held;
} actor;

actor actor_start(const char *name, wcast_device device);

/* Pulls, checks that the weights are the whole of the version they claim, and gives its number. */
uint64_t actor_pull(actor *self);

/* The same for the version with that number. */
wcast_status actor_pull_number(actor *self, uint64_t number);

/* Pulls until it has the version with that stamp, and gives its number. */
uint64_t actor_follow(actor *self, uint64_t stamp);

/* Follows until the learner has finished, and gives the last number. */
uint64_t actor_follow_to_end(actor *self);

wcast_route actor_route(const actor *self);
void actor_await_route(const actor *self, wcast_route route);
bool actor_has_publisher(const actor *self);
wcast_learner_state actor_learner(const actor *self);
void actor_end(actor *self);

/* How many slots the channel of that name has now. */
uint32_t slots_of(const char *name);

#endif
