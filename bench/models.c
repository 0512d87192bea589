/* Lists each model's tensors from its architecture. */
#include "models.h"

#include <stdio.h>
#include <stdlib.h>

static model begin(size_t capacity) {
    model m = {calloc(capacity, sizeof *m.tensors), calloc(capacity, sizeof *m.entries), 0, 0};
    if (!m.tensors || !m.entries)
        abort();
    return m;
}

/* The shape ends at its first 0. */
static void add_as(model *m, wcast_dtype dtype, model_entry entry) {
    model_entry *kept = &m->entries[m->count];
    *kept = entry;
    snprintf(kept->name, sizeof kept->name, "layer%u.weight", (unsigned)m->count);
    wcast_tensor tensor = {.name = kept->name, .dtype = dtype, .shape = kept->shape};
    size_t size_bytes = wcast_dtype_size(dtype);
    for (; tensor.rank < 4 && entry.shape[tensor.rank] != 0; tensor.rank++)
        size_bytes *= entry.shape[tensor.rank];
    m->tensors[m->count++] = tensor;
    m->size_bytes += size_bytes;
}

#define ADD(m, ...) add_as(m, WCAST_FLOAT32, (model_entry){.shape = {__VA_ARGS__}})

static void add_linear(model *m, int64_t inputs, int64_t outputs) {
    ADD(m, outputs, inputs);
    ADD(m, outputs);
}

model model_policy(void) {
    model m = begin(8);
    add_linear(&m, 48, 512);
    add_linear(&m, 512, 256);
    add_linear(&m, 256, 128);
    add_linear(&m, 128, 12);
    return m;
}

/* A convolution, and its batch norm: weight, bias, mean, variance and count of batches. */
static void add_convolution(model *m, int64_t inputs, int64_t outputs, int64_t side) {
    ADD(m, outputs, inputs, side, side);
    for (int i = 0; i < 4; i++)
        ADD(m, outputs);
    add_as(m, WCAST_INT64, (model_entry){.shape = {0}});
}

static void add_resnet50(model *m) {
    static const int blocks[] = {3, 4, 6, 3};
    int64_t inputs = 64;
    add_convolution(m, 3, inputs, 7);
    for (int stage = 0; stage < 4; stage++) {
        int64_t width = 64 << stage;
        for (int block = 0; block < blocks[stage]; block++, inputs = 4 * width) {
            add_convolution(m, inputs, width, 1);
            add_convolution(m, width, width, 3);
            add_convolution(m, width, 4 * width, 1);
            if (block == 0)
                add_convolution(m, inputs, 4 * width, 1);
        }
    }
    add_linear(m, inputs, 1000);
}

model model_resnet50(int copies) {
    model m = begin(320 * (size_t)copies);
    for (int i = 0; i < copies; i++)
        add_resnet50(&m);
    return m;
}

static void add_layer_norm(model *m, int64_t width) {
    ADD(m, width);
    ADD(m, width);
}

model model_gpt2(void) {
    enum { WIDTH = 768, LAYERS = 12, TOKENS = 50257, POSITIONS = 1024 };
    model m = begin(148);
    ADD(&m, TOKENS, WIDTH);
    ADD(&m, POSITIONS, WIDTH);
    for (int layer = 0; layer < LAYERS; layer++) {
        add_layer_norm(&m, WIDTH);
        add_linear(&m, WIDTH, 3 * WIDTH);
        add_linear(&m, WIDTH, WIDTH);
        add_layer_norm(&m, WIDTH);
        add_linear(&m, WIDTH, 4 * WIDTH);
        add_linear(&m, 4 * WIDTH, WIDTH);
    }
    add_layer_norm(&m, WIDTH);
    return m;
}

model model_tiny(size_t count) {
    model m = begin(count);
    for (size_t i = 0; i < count; i++)
        ADD(&m, 16);
    return m;
}

model model_channels_last(model m) {
    for (size_t i = 0; i < m.count; i++) {
        const int64_t *shape = m.entries[i].shape;
        int64_t *strides = m.entries[i].strides;
        if (m.tensors[i].rank != 4)
            continue;
        strides[1] = 1;
        strides[3] = shape[1];
        strides[2] = strides[3] * shape[3];
        strides[0] = strides[2] * shape[2];
        m.tensors[i].strides = strides;
    }
    return m;
}

void model_free(model *m) {
    free(m->tensors);
    free(m->entries);
}
