/* The parts that scenes and victims play on a channel: learners that publish payloads, and actors
 * that check everything they read against a record of what was published. */
#ifndef TESTS_FAULTS_CAST_H
#define TESTS_FAULTS_CAST_H

#include "payload.h"
#include "sweep.h"

typedef struct learner {
    wcast_publisher *publisher;
    payload weights;
    int64_t timeout_ns; /* of its publishes and releases; 0 when it is opened */
} learner;

/* Neither waits for another process. */
wcast_status learner_create(learner *self, wcast_device memory, uint32_t slots);
wcast_status learner_attach(learner *self);

/* Both change the tensors in `mask`, and flush. With this bit in it, the version is kept. */
enum { AND_KEEP = PAYLOAD_ALL + 1 };
wcast_status learner_publish(learner *self, unsigned mask);
wcast_status learner_publish_in_place(learner *self, unsigned mask);

/* Claims a slot and writes all over it. The second also gives it back. */
wcast_status learner_scribble(learner *self);
wcast_status learner_cancel(learner *self);

/* It may fail only for an injected failure in moving its last version to the host. */
void learner_close(learner *self);
bool close_has_failed(void);

typedef struct actor {
    wcast_subscriber *subscriber;
    payload weights;
    wcast_version held;
} actor;

/* The timeout is for the channel and its mirror, now and after a take-over. */
wcast_status actor_open(actor *self, wcast_device device, int64_t timeout_ns);

/* Pulls what changed, without waiting, and checks the result. */
wcast_status actor_pull(actor *self);

/* Pulls until it holds the newest version, which a mirror may take a while to bring. */
wcast_status actor_catch_up(actor *self);

/* Pulls that version, be it older than the one held, without waiting; and checks the result. */
wcast_status actor_pull_number(actor *self, uint64_t number);

void actor_close(actor *self);

/* Fails unless the tensors hold that version, whole. If nobody has read the version yet, the one
 * before it must have been. */
void check_version(const wcast_tensor *tensors, wcast_version version);

/* How many publishes have succeeded. One more may be visible if the victim was cut short. */
uint64_t versions_published(void);

/* For a scene whose channel has gone: the next one counts from 1. */
void forget_versions(void);

/* On the simulator, makes it an error for this process to touch a dead owner's device memory. */
void forbid_orphaned_memory(void);

#endif
