/* The learner and the actors of job.h. */
#include "job.h"

#include "stored.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

void learner_init(learner *self, int host, int64_t size_bytes) {
    static uint64_t count;
    static const char *const names[TENSORS] = {"embedding", "head", "counts", "empty"};
    static const wcast_dtype dtypes[TENSORS] = {WCAST_BFLOAT16, WCAST_FLOAT32, WCAST_UINT8,
                                                WCAST_FLOAT16};
    *self = (learner){.host = host,
                      .options = WCAST_PUBLISHER_OPTIONS_INIT,
                      .lengths = {size_bytes / 4, size_bytes / 8, 63, 0},
                      .random = (uint64_t)host << 48 ^ count++ << 16};
    self->options.memory = test_device();
    self->options.remote = remote_folder();
    self->options.remote_options = &remote_options;
    for (int i = 0; i < TENSORS; i++) {
        wcast_tensor *tensor = &self->tensors[i];
        *tensor = (wcast_tensor){names[i], .dtype = dtypes[i], 1, &self->lengths[i]};
        CHECK(tensor->data = calloc(wcast_tensor_size(tensor) + 1, 1));
    }
}

wcast_status learner_create(learner *self) {
    go_to_host(self->host);
    return wcast_publisher_create(NAME, self->tensors, TENSORS, &self->options, &self->publisher);
}

void learner_start(learner *self, int host) {
    learner_init(self, host, MODEL_BYTES);
    CHECK_OK(learner_create(self));
}

static wcast_status subscribe(int host, bool resumes, int64_t timeout_ns, wcast_subscriber **out) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    options.timeout_ns = timeout_ns;
    options.resume = resumes;
    options.remote = remote_folder();
    options.remote_options = &remote_options;
    go_to_host(host);
    return wcast_subscriber_open(NAME, &options, out);
}

wcast_status learner_resume(learner *self) {
    wcast_subscriber *subscriber = NULL;
    wcast_status status = subscribe(self->host, true, PATIENCE_NS, &subscriber);
    if (status == WCAST_OK)
        status = wcast_subscriber_pull(subscriber, self->tensors, TENSORS, NULL, &self->last);
    if (status == WCAST_OK)
        check_version(self->last, self->tensors, TENSORS, wcast_subscriber_meta(subscriber));
    self->options.resume = status == WCAST_OK;
    if (status == WCAST_OK || status == WCAST_ERR_NOT_FOUND)
        status = learner_create(self);
    CHECK_OK(wcast_subscriber_close(subscriber));
    return status;
}

static void change_tensor(wcast_tensor *tensor, unsigned changes, uint64_t *random) {
    size_t stride = changes & ALL ? 1 : changes & MANY ? 19 : 2039;
    size_t size_bytes = wcast_tensor_size(tensor);
    for (size_t at = next_random(random) % stride; at < size_bytes; at += stride)
        ((uint8_t *)tensor->data)[at] ^= (uint8_t)(1 + next_random(random) % 255);
}

wcast_status learner_try_publish(learner *self, unsigned changes) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_tensor *one = &self->tensors[next_random(&self->random) % TENSORS];
    for (wcast_tensor *tensor = self->tensors; tensor < self->tensors + TENSORS; tensor++)
        if (!(changes & ONLY_ONE) || tensor == one)
            change_tensor(tensor, changes, &self->random);
    if (changes & ONLY_ONE && !self->is_ahead) {
        options.only = &one->name;
        options.only_count = 1;
    }
    char meta[48];
    snprintf(meta, sizeof meta, "{\"seed\": %" PRIu64 "}", self->random);
    options.meta = changes & WITH_META ? meta : NULL;
    options.keep = changes & KEPT;
    options.step = digest_of(self->tensors, TENSORS, options.meta);
    options.timeout_ns = test_device() == WCAST_HOST ? 0 : PATIENCE_NS; /* for the host mirror */
    wcast_version version = {.step = options.step};
    wcast_status status =
        wcast_publisher_publish(self->publisher, self->tensors, TENSORS, &options, &version.number);
    if (status == WCAST_OK)
        status = wcast_publisher_flush(self->publisher, PATIENCE_NS);
    self->is_ahead = status != WCAST_OK;
    if (status != WCAST_OK)
        return status;
    version.channel_id = wcast_publisher_run(self->publisher);
    witness(self->last = version);
    return WCAST_OK;
}

wcast_version learner_publish(learner *self, unsigned changes) {
    CHECK_OK(learner_try_publish(self, changes));
    return self->last;
}

wcast_version learner_push(learner *self, unsigned changes) {
    learner_publish(self, changes);
    AWAIT(log_has(self->last));
    return self->last;
}

static wcast_status free_weights(learner *self, wcast_status status) {
    for (int i = 0; i < TENSORS; i++)
        free(self->tensors[i].data);
    self->publisher = NULL;
    return status;
}

wcast_status learner_close(learner *self) {
    return free_weights(self, wcast_publisher_close(self->publisher));
}

wcast_status learner_abandon(learner *self) {
    return free_weights(self, wcast_publisher_abandon(self->publisher));
}

wcast_status actor_try_open(actor *self, int host, int64_t timeout_ns) {
    *self = (actor){.host = host};
    wcast_status status = subscribe(host, false, timeout_ns, &self->subscriber);
    const wcast_tensor *tensors = NULL;
    if (status == WCAST_OK)
        CHECK_OK(wcast_subscriber_tensors(self->subscriber, &tensors, &self->count));
    CHECK(self->count <= MOST_TENSORS);
    for (size_t i = 0; tensors && i < self->count; i++) {
        self->tensors[i] = tensors[i];
        self->tensors[i].device = WCAST_HOST;
        CHECK(self->tensors[i].data = calloc(wcast_tensor_size(&tensors[i]) + 1, 1));
    }
    return status;
}

actor actor_open(int host) {
    actor self;
    CHECK_OK(actor_try_open(&self, host, PATIENCE_NS));
    return self;
}

wcast_status actor_pull(actor *self, uint64_t number, int64_t timeout_ns) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.version = number;
    options.timeout_ns = timeout_ns;
    wcast_status status =
        wcast_subscriber_pull(self->subscriber, self->tensors, self->count, &options, &self->held);
    if (status == WCAST_OK)
        check_version(self->held, self->tensors, self->count,
                      wcast_subscriber_meta(self->subscriber));
    return status;
}

void actor_reach(actor *self, wcast_version version) {
    CHECK_OK(wcast_subscriber_wait_for(self->subscriber, &version, PATIENCE_NS, NULL));
    CHECK_OK(actor_pull(self, 0, PATIENCE_NS));
    CHECK_EQ(self->held.number, version.number);
    CHECK_EQ(self->held.channel_id, version.channel_id);
}

void actor_finish(actor *self, wcast_version last) {
    wcast_follow_options options = WCAST_FOLLOW_OPTIONS_INIT;
    options.wait = true;
    options.patience_ns = PATIENCE_NS;
    bool more = true;
    actor_reach(self, last);
    CHECK_OK(wcast_subscriber_follow(self->subscriber, &self->held, &options, &more));
    CHECK(!more);
    actor_close(self);
}

bool actor_keeps(const actor *self, uint64_t number) {
    wcast_kept kept;
    CHECK_OK(wcast_subscriber_kept(self->subscriber, &kept));
    for (size_t i = 0; i < kept.count; i++)
        if (kept.versions[i] == number)
            return true;
    return false;
}

void actor_close(actor *self) {
    CHECK_OK(wcast_subscriber_close(self->subscriber));
    for (size_t i = 0; i < self->count; i++)
        free(self->tensors[i].data);
    *self = (actor){.host = self->host};
}

wcast_pusher *pusher_open(int host) {
    wcast_pusher *pusher;
    go_to_host(host);
    CHECK_OK(wcast_pusher_open(NAME, remote_folder(), &remote_options, &pusher));
    return pusher;
}

wcast_fetcher *fetcher_open(int host) {
    wcast_fetcher *fetcher;
    go_to_host(host);
    CHECK_OK(wcast_fetcher_open(NAME, remote_folder(), &remote_options, &fetcher));
    return fetcher;
}
