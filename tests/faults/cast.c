/* Learners, actors, and the record that they share. */
#include "cast.h"

#include <unistd.h>

#ifdef TEST_CUDA
#include <gpusim.h>
#else
#define gpusim_set(name, value)
#endif

enum { MAX_VERSIONS = 256 };

/* Only one process runs at a time, so it needs no lock. */
typedef struct record {
    uint64_t attempts; /* each has its own stamp, so a dead learner's bytes never pass as good */
    uint64_t published;
    bool lost_last_version;
    int64_t changes[MAX_VERSIONS]; /* by stamp: the mask of tensors that the attempt changed */
    int64_t stamps[MAX_VERSIONS];  /* by version, once someone has read or published it */
} record;

static record *notes(void) {
    return sweep_notes();
}

uint64_t versions_published(void) {
    return notes()->published;
}

bool close_has_failed(void) {
    return notes()->lost_last_version;
}

void forget_versions(void) {
    notes()->published = 0;
    memset(notes()->stamps, 0, sizeof notes()->stamps);
}

void forbid_orphaned_memory(void) {
    gpusim_set("ORPHAN_FAULTS", 1);
}

/* A step is an attempt's number, and says what the version changed in the one before it. */
static int64_t expected_stamps(uint64_t number, int64_t step) {
    record *all = notes();
    CHECK(number > 0 && number < MAX_VERSIONS && step > 0 && step < MAX_VERSIONS);
    int64_t stamps = payload_stamps(all->changes[step], step, all->stamps[number - 1]);
    if (all->stamps[number] != 0)
        CHECK_EQ(stamps, all->stamps[number]); /* one number, one version */
    return all->stamps[number] = stamps;
}

void check_version(const wcast_tensor *tensors, wcast_version version) {
    bool cut_short = fault_struck(FAULT_KILL) || fault_struck(FAULT_STOP);
    CHECK(version.number <= versions_published() + cut_short);
    CHECK_EQ(payload_read(tensors), expected_stamps(version.number, version.step));
}

static wcast_status opened(learner *self, wcast_status status) {
    if (status != WCAST_OK)
        payload_free(&self->weights);
    return status;
}

wcast_status learner_create(learner *self, wcast_device memory, uint32_t slots) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    options.slots = slots;
    options.timeout_ns = 0;
    *self = (learner){.weights = payload_create(test_device())};
    return opened(self, wcast_publisher_create(CHANNEL, self->weights.tensors, PAYLOAD_TENSORS,
                                               &options, &self->publisher));
}

wcast_status learner_attach(learner *self) {
    *self = (learner){.weights = payload_create(test_device())};
    return opened(self, wcast_publisher_attach(CHANNEL, 0, &self->publisher));
}

static wcast_publish_options attempt(learner *self, unsigned mask) {
    uint64_t stamp = ++notes()->attempts;
    CHECK(stamp < MAX_VERSIONS);
    notes()->changes[stamp] = mask;
    wcast_publish_options options = payload_change(&self->weights, mask & PAYLOAD_ALL, stamp);
    options.step = (int64_t)stamp;
    options.keep = mask & AND_KEEP;
    options.timeout_ns = self->timeout_ns;
    return options;
}

static wcast_status conclude(learner *self, wcast_status status, uint64_t number, int64_t step) {
    if (status == WCAST_OK)
        status = wcast_publisher_flush(self->publisher, WCAST_FOREVER);
    if (status != WCAST_OK)
        return status;
    bool cut_short = fault_struck(FAULT_KILL) || fault_struck(FAULT_STOP);
    CHECK(number == versions_published() + 1 || (cut_short && number <= versions_published() + 2));
    expected_stamps(number, step);
    if (number > versions_published())
        notes()->published = number;
    return WCAST_OK;
}

wcast_status learner_publish(learner *self, unsigned mask) {
    wcast_publish_options options = attempt(self, mask);
    uint64_t number = 0;
    wcast_status status = wcast_publisher_publish(self->publisher, self->weights.tensors,
                                                  PAYLOAD_TENSORS, &options, &number);
    return conclude(self, status, number, options.step);
}

static wcast_status claim_and_fill(learner *self, unsigned mask, int64_t *step) {
    wcast_publish_options options = attempt(self, mask);
    const wcast_tensor *slot;
    size_t count;
    wcast_status status = wcast_publisher_claim(self->publisher, &options, &slot, &count);
    if (status == WCAST_OK)
        payload_fill(slot, mask, self->weights.stamps);
    *step = options.step;
    return status;
}

wcast_status learner_publish_in_place(learner *self, unsigned mask) {
    int64_t step;
    uint64_t number = 0;
    wcast_status status = claim_and_fill(self, mask, &step);
    if (status == WCAST_OK)
        status = wcast_publisher_commit(self->publisher, &number);
    return conclude(self, status, number, step);
}

wcast_status learner_scribble(learner *self) {
    int64_t step;
    return claim_and_fill(self, PAYLOAD_ALL, &step);
}

wcast_status learner_cancel(learner *self) {
    wcast_status status = learner_scribble(self);
    if (status == WCAST_OK)
        status = wcast_publisher_cancel(self->publisher);
    return status == WCAST_OK ? wcast_publisher_flush(self->publisher, WCAST_FOREVER) : status;
}

void learner_close(learner *self) {
    wcast_status status = wcast_publisher_close(self->publisher);
    if (status != WCAST_OK && !(fault_struck(FAULT_FAIL) && strstr(wcast_last_error(), "be moved")))
        FAIL("wcast_publisher_close: %s", wcast_last_error());
    notes()->lost_last_version = status != WCAST_OK;
    self->publisher = NULL;
    payload_free(&self->weights);
}

wcast_status actor_open(actor *self, wcast_device device, int64_t timeout_ns) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = device;
    options.timeout_ns = timeout_ns;
    *self = (actor){0};
    wcast_status status = wcast_subscriber_open(CHANNEL, &options, &self->subscriber);
    if (status == WCAST_OK)
        self->weights = payload_create(device);
    return status;
}

wcast_status actor_pull(actor *self) {
    return actor_pull_number(self, 0);
}

wcast_status actor_pull_number(actor *self, uint64_t number) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.timeout_ns = 0;
    options.version = number;
    uint64_t before = self->held.number;
    wcast_status status = wcast_subscriber_pull(self->subscriber, self->weights.tensors,
                                                PAYLOAD_TENSORS, &options, &self->held);
    if (status != WCAST_OK)
        return status;
    status = wcast_subscriber_flush(self->subscriber, WCAST_FOREVER);
    if (status != WCAST_OK)
        return status;
    CHECK(number ? self->held.number == number : self->held.number >= before);
    check_version(self->weights.tensors, self->held);
    return WCAST_OK;
}

wcast_status actor_catch_up(actor *self) {
    for (uint64_t newest = versions_published();;) {
        wcast_status status = actor_pull(self);
        if (status == WCAST_OK && self->held.number >= newest)
            return WCAST_OK;
        if (status == WCAST_OK || status == WCAST_ERR_TIMEOUT)
            CHECK(test_device() != WCAST_HOST); /* only a mirror may lag */
        if (status == WCAST_OK)
            status = wcast_subscriber_wait(self->subscriber, &self->held, WCAST_FOREVER, NULL);
        if (status == WCAST_ERR_TIMEOUT)
            usleep(200); /* it was opened not to wait for a mirror */
        else if (status != WCAST_OK)
            return status;
    }
}

void actor_close(actor *self) {
    if (!self->subscriber)
        return;
    CHECK_OK(wcast_subscriber_close(self->subscriber));
    self->subscriber = NULL;
    payload_free(&self->weights);
}
