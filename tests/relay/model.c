/* The weights of model.h. */
#include "model.h"

#include "base/util.h"

#include <stdlib.h>

void model_create(model *self, int64_t large_bytes) {
    static const char names[MODEL_TENSORS][2] = {"a", "b", "c", "d", "e", "f",
                                                 "g", "h", "i", "j", "k", "l"};
    static const int64_t small[MODEL_TENSORS] = {0, 0, 1, 63, 0, 64, 513, 1000, 7, 1025, 3000, 65};
    static const wcast_dtype dtypes[] = {WCAST_BFLOAT16, WCAST_FLOAT32, WCAST_UINT8, WCAST_FLOAT16};
    *self = (model){0};
    for (int i = 0; i < MODEL_TENSORS; i++) {
        wcast_dtype dtype = dtypes[i % 4];
        self->lengths[i] = i < 2 ? large_bytes / (int64_t)wcast_dtype_size(dtype) : small[i];
        wcast_tensor *tensor = &self->tensors[i];
        *tensor =
            (wcast_tensor){.name = names[i], .dtype = dtype, .rank = 1, .shape = &self->lengths[i]};
        tensor->data = calloc(wcast_tensor_size(tensor) + 8, 1);
        CHECK(tensor->data);
        self->size_bytes += wcast_tensor_size(tensor);
    }
}

void model_free(model *self) {
    for (int i = 0; i < MODEL_TENSORS; i++)
        free(self->tensors[i].data);
}

void model_change(model *self, int tensor, uint64_t one_in, uint64_t *random) {
    static const uint16_t special[] = {0, 0x8000, 0x7fc0, 0x7fc1, 0xffc0, 0x7f81, 0x7e01, 0xffff};
    char *data = self->tensors[tensor].data;
    size_t size_bytes = wcast_tensor_size(&self->tensors[tensor]);
    for (size_t at = next_random(random) % one_in * 2; at < size_bytes;) {
        uint64_t dice = next_random(random);
        uint16_t bits = dice % 4 ? (uint16_t)(dice >> 8) : special[dice >> 8 & 7];
        memcpy(data + at, &bits, size_bytes - at < 2 ? 1 : 2);
        at += 2 + (dice >> 32) % (2 * one_in - 1) * 2;
    }
}

int64_t model_digest(const model *self) {
    uint64_t digest = 1;
    for (int i = 0; i < MODEL_TENSORS; i++) {
        const uint64_t *words = self->tensors[i].data; /* with zeros after the end */
        for (size_t at = 0, count = (wcast_tensor_size(&self->tensors[i]) + 7) / 8; at < count;
             at++)
            digest = wc_mix(digest, words[at]);
    }
    return (int64_t)digest;
}

wcast_publisher *model_own_as(const char *name, const model *self, wcast_device memory,
                              uint32_t slots) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    options.slots = slots;
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create(name, self->tensors, MODEL_TENSORS, &options, &publisher));
    return publisher;
}

wcast_publisher *model_own(const model *self, wcast_device memory, uint32_t slots) {
    return model_own_as(NAME, self, memory, slots);
}

wcast_status model_publish(const model *self, wcast_publisher *publisher, unsigned mask,
                           bool keep) {
    const char *only[MODEL_TENSORS];
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.only = mask == MODEL_ALL ? NULL : only;
    for (int i = 0; options.only && i < MODEL_TENSORS; i++)
        if (mask >> i & 1)
            only[options.only_count++] = self->tensors[i].name;
    options.step = model_digest(self);
    options.timeout_ns = 0;
    options.keep = keep;
    wcast_status status =
        wcast_publisher_publish(publisher, self->tensors, MODEL_TENSORS, &options, NULL);
    return status == WCAST_OK ? wcast_publisher_flush(publisher, WCAST_FOREVER) : status;
}

wcast_status model_pull(model *self, wcast_subscriber *subscriber, uint64_t number,
                        int64_t timeout_ns) {
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.version = number;
    options.timeout_ns = timeout_ns;
    wcast_status status =
        wcast_subscriber_pull(subscriber, self->tensors, MODEL_TENSORS, &options, &self->held);
    if (status == WCAST_OK)
        CHECK_EQ(model_digest(self), self->held.step);
    return status;
}
