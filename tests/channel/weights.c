/* The seeded model and the shorthands. */
#include "weights.h"

#include <stdlib.h>

enum { MOST_WORDS = 3000 };

void weights_create(weights *model, wcast_device device) {
    static const int64_t shapes[WEIGHT_COUNT][2] = {{30, 100}, {1, 7}, {33, 5}, {1, 1}};
    static const char *const names[WEIGHT_COUNT] = {"a", "b", "c", "d"};
    *model = (weights){0};
    for (int i = 0; i < WEIGHT_COUNT; i++) {
        wcast_tensor *tensor = &model->tensors[i];
        *tensor = (wcast_tensor){names[i], NULL, WCAST_INT32, 2, shapes[i], NULL, device, 0};
        tensor->data = test_alloc(device, wcast_tensor_size(tensor));
    }
    weights_set(model->tensors, 0);
}

void weights_free(weights *model) {
    for (int i = 0; i < WEIGHT_COUNT; i++)
        test_free(model->tensors[i].device, model->tensors[i].data);
}

static uint32_t word(const wcast_tensor *tensor, uint64_t seed, size_t index) {
    return (uint32_t)(seed * 2654435761U + index * 40503U + (uint8_t)tensor->name[0] * 0x1000000U);
}

void tensor_set(const wcast_tensor *tensor, uint64_t seed) {
    uint32_t words[MOST_WORDS];
    size_t size_bytes = wcast_tensor_size(tensor);
    for (size_t i = 0; i < size_bytes / 4; i++)
        words[i] = word(tensor, seed, i);
    test_write(tensor->device, tensor->data, words, size_bytes);
}

void tensor_move(wcast_tensor *tensor, wcast_device device) {
    test_free(tensor->device, tensor->data);
    tensor->device = device;
    tensor->data = test_alloc(device, wcast_tensor_size(tensor));
    tensor_set(tensor, 0);
}

void tensor_check(const wcast_tensor *tensor, uint64_t seed) {
    uint32_t words[MOST_WORDS];
    size_t size_bytes = wcast_tensor_size(tensor);
    test_read(tensor->device, words, tensor->data, size_bytes);
    for (size_t i = 0; i < size_bytes / 4; i++)
        if (words[i] != word(tensor, seed, i))
            FAIL("word %zu of \"%s\" is not from seed %llu", i, tensor->name,
                 (unsigned long long)seed);
}

void weights_set(const wcast_tensor *tensors, uint64_t seed) {
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_set(&tensors[i], seed);
}

void weights_check(const wcast_tensor *tensors, uint64_t seed) {
    for (int i = 0; i < WEIGHT_COUNT; i++)
        tensor_check(&tensors[i], seed);
}

wcast_publisher *create(const weights *model, wcast_device memory, uint32_t slots) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    options.slots = slots;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(NAME, model->tensors, WEIGHT_COUNT, &options, &publisher));
    return publisher;
}

wcast_subscriber *subscribe(wcast_device device) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = device;
    wcast_subscriber *subscriber;
    CHECK_OK(wcast_subscriber_open(NAME, &options, &subscriber));
    return subscriber;
}

static uint64_t publish_flushed(wcast_publisher *publisher, const weights *model,
                                const char *const *only, uint64_t seed) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.step = (int64_t)seed;
    options.only = only;
    options.only_count = 1;
    uint64_t version;
    CHECK_OK(wcast_publisher_publish(publisher, model->tensors, WEIGHT_COUNT, &options, &version));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    return version;
}

uint64_t publish(wcast_publisher *publisher, weights *model, uint64_t seed) {
    weights_set(model->tensors, seed);
    return publish_flushed(publisher, model, NULL, seed);
}

uint64_t publish_only(wcast_publisher *publisher, weights *model, int index, uint64_t seed) {
    tensor_set(&model->tensors[index], seed);
    return publish_flushed(publisher, model, &model->tensors[index].name, seed);
}

uint64_t pull(wcast_subscriber *subscriber, weights *model) {
    CHECK_OK(wcast_subscriber_pull(subscriber, model->tensors, WEIGHT_COUNT, NULL, &model->since));
    CHECK_OK(wcast_subscriber_flush(subscriber, WCAST_FOREVER));
    return model->since.number;
}

void expect(wcast_subscriber *subscriber, weights *model, uint64_t version) {
    wcast_version before = {.number = version - 1};
    CHECK_OK(wcast_subscriber_wait(subscriber, &before, 60 * WCAST_SECOND, NULL));
    CHECK_EQ(pull(subscriber, model), version);
    weights_check(model->tensors, (uint64_t)model->since.step);
}

wcast_transport transport_of(wcast_subscriber *subscriber) {
    wcast_transport transport;
    CHECK_OK(wcast_subscriber_transport(subscriber, &transport));
    return transport;
}

void job_start(job *run, wcast_device device, uint32_t slots) {
    weights_create(&run->learner, device);
    weights_create(&run->actor, device);
    run->publisher = create(&run->learner, WCAST_DEVICE_AUTO, slots);
    run->subscriber = subscribe(device);
}

void job_end(job *run) {
    CHECK_OK(wcast_subscriber_close(run->subscriber));
    CHECK_OK(wcast_publisher_close(run->publisher));
    weights_free(&run->learner);
    weights_free(&run->actor);
}
