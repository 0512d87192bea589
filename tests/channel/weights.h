/* A small model whose every word follows from a seed, so that a torn or mislabelled version shows,
 * and shorthands for the calls that nearly every test makes. */
#ifndef TESTS_CHANNEL_WEIGHTS_H
#define TESTS_CHANNEL_WEIGHTS_H

#include "support/memory.h"

#define NAME "policy"

enum { WEIGHT_COUNT = 4 };

/* Called "a" to "d". Must not move. */
typedef struct weights {
    wcast_tensor tensors[WEIGHT_COUNT];
    wcast_version since;
} weights;

void weights_create(weights *model, wcast_device device);
void weights_free(weights *model);
void weights_set(const wcast_tensor *tensors, uint64_t seed);
void weights_check(const wcast_tensor *tensors, uint64_t seed);

/* Gives it new memory on that device, set from seed 0. */
void tensor_move(wcast_tensor *tensor, wcast_device device);
void tensor_set(const wcast_tensor *tensor, uint64_t seed);
void tensor_check(const wcast_tensor *tensor, uint64_t seed);

/* Creates NAME with its slots in `memory`. */
wcast_publisher *create(const weights *model, wcast_device memory, uint32_t slots);
wcast_subscriber *subscribe(wcast_device device);

/* Sets the weights from the seed, publishes them with it as the step, and flushes. */
uint64_t publish(wcast_publisher *publisher, weights *model, uint64_t seed);

/* The same for one tensor. */
uint64_t publish_only(wcast_publisher *publisher, weights *model, int index, uint64_t seed);

/* Pulls what is new, flushes, and returns the version that the weights hold. */
uint64_t pull(wcast_subscriber *subscriber, weights *model);

/* Waits for that version, pulls it, and checks the weights against its step. */
void expect(wcast_subscriber *subscriber, weights *model, uint64_t version);

wcast_transport transport_of(wcast_subscriber *subscriber);

/* A learner with its weights and slots on one device, and an actor. Must not move. */
typedef struct job {
    weights learner, actor;
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
} job;

void job_start(job *run, wcast_device device, uint32_t slots);
void job_end(job *run);

#endif
