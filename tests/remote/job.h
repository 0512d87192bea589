/* A learner and actors that meet through the test's remote. Each version's step is a digest of its
 * tensors and its meta, and every read is checked against it. */
#ifndef TESTS_REMOTE_JOB_H
#define TESTS_REMOTE_JOB_H

#include "world.h"

enum { TENSORS = 4, MODEL_BYTES = 32768, MOST_TENSORS = 32 };

/* How a version differs from the one before. */
typedef enum change {
    FEW = 0,  /* a patch of it is tiny */
    MANY = 1, /* a patch of it has about a sixth of the model's bytes */
    ALL = 2,  /* no patch is worth having */
    KEPT = 4, /* the others may be added to those three */
    WITH_META = 8,
    ONLY_ONE = 16 /* one tensor changes, and is published with `only` */
} change;

/* Must not move. Its tensors are on the host, and its slots on the test's device. */
typedef struct learner {
    int host;
    wcast_publisher_options options; /* with the remote, unless a test clears that */
    wcast_tensor tensors[TENSORS];
    int64_t lengths[TENSORS];
    uint64_t random;
    bool is_ahead; /* its tensors have changes that no version has */
    wcast_publisher *publisher;
    wcast_version last;
} learner;

/* Gives it weights of about that size, which no other learner has. */
void learner_init(learner *self, int host, int64_t size_bytes);
wcast_status learner_create(learner *self);

/* Both of those, for MODEL_BYTES. */
void learner_start(learner *self, int host);

/* In place of the create: takes the last version that its host or the remote has, if there is any,
 * as `last`. */
wcast_status learner_resume(learner *self);

/* Publishes and flushes. It fails rather than wait for a slot. */
wcast_status learner_try_publish(learner *self, unsigned changes);
wcast_version learner_publish(learner *self, unsigned changes);

/* The same, and waits until the log has the version. */
wcast_version learner_push(learner *self, unsigned changes);

/* Each also frees the weights. */
wcast_status learner_close(learner *self);
wcast_status learner_abandon(learner *self);

/* It pulls into tensors of its own, and so copies only what the mirror says has changed. */
typedef struct actor {
    int host;
    wcast_subscriber *subscriber; /* NULL while it is closed */
    wcast_tensor tensors[MOST_TENSORS];
    size_t count;
    wcast_version held;
} actor;

wcast_status actor_try_open(actor *self, int host, int64_t timeout_ns);
actor actor_open(int host);

/* Pulls that version, or with 0 the newest. */
wcast_status actor_pull(actor *self, uint64_t number, int64_t timeout_ns);

/* Waits for the version, which must be the learner's newest, and pulls it. */
void actor_reach(actor *self, wcast_version version);

/* The same, and then its loop must end because the learner has finished. It is closed. */
void actor_finish(actor *self, wcast_version last);

bool actor_keeps(const actor *self, uint64_t number);
void actor_close(actor *self);

wcast_pusher *pusher_open(int host);
wcast_fetcher *fetcher_open(int host);

#endif
