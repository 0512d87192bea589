/* Filling and reading payloads. */
#include "payload.h"

enum { MAX_WORDS = 768 };
#define STAMP_MASK ((INT64_C(1) << PAYLOAD_STAMP_BITS) - 1)

static const char *const names[PAYLOAD_TENSORS] = {"encoder", "core", "head"};
static const int64_t lengths[PAYLOAD_TENSORS] = {MAX_WORDS, 200, 131};

payload payload_create(wcast_device device) {
    payload weights = {0};
    for (int i = 0; i < PAYLOAD_TENSORS; i++)
        weights.tensors[i] = (wcast_tensor){.name = names[i],
                                            .data = test_alloc(device, 8 * lengths[i]),
                                            .dtype = WCAST_INT64,
                                            .rank = 1,
                                            .shape = &lengths[i],
                                            .device = device};
    return weights;
}

void payload_free(payload *weights) {
    for (int i = 0; i < PAYLOAD_TENSORS; i++)
        test_free(weights->tensors[i].device, weights->tensors[i].data);
}

int64_t payload_stamps(unsigned mask, uint64_t stamp, int64_t others) {
    for (int i = 0, shift = 0; i < PAYLOAD_TENSORS; i++, shift += PAYLOAD_STAMP_BITS)
        if (mask >> i & 1)
            others = (others & ~(STAMP_MASK << shift)) | (int64_t)(stamp & STAMP_MASK) << shift;
    return others;
}

static int64_t word(int tensor, int64_t index, int64_t stamp) {
    return stamp | (index * PAYLOAD_TENSORS + tensor) << PAYLOAD_STAMP_BITS;
}

void payload_fill(const wcast_tensor *tensors, unsigned mask, int64_t stamps) {
    int64_t words[MAX_WORDS];
    for (int i = 0; i < PAYLOAD_TENSORS; i++, stamps >>= PAYLOAD_STAMP_BITS) {
        if (!(mask >> i & 1))
            continue;
        for (int64_t at = 0; at < lengths[i]; at++)
            words[at] = word(i, at, stamps & STAMP_MASK);
        test_write(tensors[i].device, tensors[i].data, words, 8 * lengths[i]);
    }
}

wcast_publish_options payload_change(payload *weights, unsigned mask, uint64_t stamp) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.step = weights->stamps = payload_stamps(mask, stamp, weights->stamps);
    payload_fill(weights->tensors, mask, weights->stamps);
    options.only = mask == PAYLOAD_ALL ? NULL : weights->only;
    for (int i = 0; options.only && i < PAYLOAD_TENSORS; i++)
        if (mask >> i & 1)
            weights->only[options.only_count++] = names[i];
    return options;
}

int64_t payload_read(const wcast_tensor *tensors) {
    int64_t words[MAX_WORDS], stamps = 0;
    for (int i = 0; i < PAYLOAD_TENSORS; i++) {
        test_read(tensors[i].device, words, tensors[i].data, 8 * lengths[i]);
        int64_t stamp = words[0] & STAMP_MASK;
        for (int64_t at = 0; at < lengths[i]; at++)
            if (words[at] != word(i, at, stamp))
                FAIL("\"%s\" is torn: it begins with stamp %#llx, and word %lld is %#llx", names[i],
                     (long long)stamp, (long long)at, (long long)words[at]);
        stamps |= stamp << i * PAYLOAD_STAMP_BITS;
    }
    return stamps;
}

wcast_status payload_own(payload *weights, uint32_t slots, wcast_publisher **publisher) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = slots;
    return wcast_publisher_create(CHANNEL, weights->tensors, PAYLOAD_TENSORS, &options, publisher);
}

wcast_status payload_publish(payload *weights, wcast_publisher *publisher, uint64_t stamp) {
    wcast_publish_options options = payload_change(weights, PAYLOAD_ALL, stamp);
    options.timeout_ns = 0;
    wcast_status status =
        wcast_publisher_publish(publisher, weights->tensors, PAYLOAD_TENSORS, &options, NULL);
    return status == WCAST_OK ? wcast_publisher_flush(publisher, WCAST_FOREVER) : status;
}

uint64_t payload_pull(payload *weights, wcast_subscriber *subscriber) {
    wcast_version version = {0};
    CHECK_OK(wcast_subscriber_pull(subscriber, weights->tensors, PAYLOAD_TENSORS, NULL, &version));
    CHECK_EQ(payload_read(weights->tensors), version.step);
    return version.number;
}
