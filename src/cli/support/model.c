/* The working copy of a trial's model: filling it and checking it, on the host or a GPU. */
#include "cli/support/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cli/support/error.h"
#include "device/gpu.h"

enum { ALIGNMENT = 256, BLOCKS = 6 };

/* One block of the made-up transformer. Shapes are in units of its width. */
static const struct {
    const char *name;
    wcast_dtype dtype;
    int32_t rank;
    int64_t shape[2];
} layers[] = {
    {"attention.qkv.weight", WCAST_FLOAT32, 2, {3, 1}},
    {"attention.qkv.bias", WCAST_FLOAT32, 1, {3}},
    {"attention.out.weight", WCAST_FLOAT32, 2, {1, 1}},
    {"mlp.up.weight", WCAST_BFLOAT16, 2, {4, 1}},
    {"mlp.down.weight", WCAST_BFLOAT16, 2, {1, 4}},
    {"norm.weight", WCAST_FLOAT32, 1, {1}},
    {"norm.updates", WCAST_INT64, 0, {0}},
};
enum { LAYERS = sizeof layers / sizeof *layers, MADE_UP = BLOCKS * LAYERS };

/* Each tensor is a stretch of the noise that begins at a byte of its own. */
static bool write_made_up(int fd, int64_t width) {
    size_t noise_size = (size_t)(16 * width * width) + MADE_UP;
    unsigned char *noise = malloc(noise_size);
    if (!noise)
        return cli_fail_memory();
    uint64_t state = 1;
    for (size_t i = 0; i < noise_size; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        noise[i] = (unsigned char)(state >> 56);
    }
    wcast_tensor tensors[MADE_UP];
    char names[MADE_UP][48];
    int64_t shapes[LAYERS][2];
    for (int i = 0; i < MADE_UP; i++) {
        int layer = i % LAYERS;
        snprintf(names[i], sizeof names[i], "blocks.%d.%s", i / LAYERS, layers[layer].name);
        shapes[layer][0] = layers[layer].shape[0] * width;
        shapes[layer][1] = layers[layer].shape[1] * width;
        tensors[i] = (wcast_tensor){.name = names[i],
                                    .data = noise + i,
                                    .dtype = layers[layer].dtype,
                                    .rank = layers[layer].rank,
                                    .shape = shapes[layer]};
    }
    bool ok =
        cli_ok(wc_safetensors_write(fd, tensors, MADE_UP, &(wcast_version){0}, NULL, NULL, NULL));
    free(noise);
    return ok;
}

static bool make_up(wc_checkpoint *base, int width) {
    int fd = memfd_create("weightcast-model", MFD_CLOEXEC);
    if (fd < 0)
        return cli_fail_errno("cannot make a model");
    wc_safetensors file;
    bool ok = write_made_up(fd, width) && cli_ok(wc_safetensors_map(&file, fd)) &&
              cli_ok(wc_checkpoint_add(base, &file));
    close(fd);
    return ok;
}

static size_t padded_size(const wcast_tensor *tensor) {
    return (wcast_tensor_size(tensor) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

static bool allocate(cli_model *model) {
    model->tensors = calloc(model->count, sizeof *model->tensors);
    model->block_size = ALIGNMENT;
    for (size_t i = 0; i < model->count; i++)
        model->block_size += padded_size(&model->base.tensors[i]);
    model->image = aligned_alloc(ALIGNMENT, model->block_size);
    if (!model->tensors || !model->image)
        return cli_fail_memory();
    memset(model->image, 0, model->block_size);
    if (model->device != WCAST_HOST &&
        !(cli_ok(wc_gpu_for(model->device, &model->gpu)) &&
          cli_ok(model->gpu->alloc(model->device, model->block_size,
                                   "use fewer actors, or --memory host", &model->block))))
        return false;
    char *next = model->block ? model->block : model->image;
    for (size_t i = 0; i < model->count; i++) {
        model->tensors[i] = model->base.tensors[i];
        model->tensors[i].data = next;
        model->tensors[i].device = model->device;
        next += padded_size(&model->tensors[i]);
    }
    return true;
}

bool cli_model_open(cli_model *model, const char *path, int width, wcast_device device) {
    *model = (cli_model){.device = device};
    if (!(*path ? cli_ok(wc_checkpoint_open(&model->base, path)) : make_up(&model->base, width)))
        return false;
    model->count = model->base.count;
    model->size_bytes = model->base.size_bytes;
    return allocate(model) && cli_model_set(model, 0);
}

/* What a version XORs into each word of version 1. From one to the next, each byte of it rises by
 * one or, with a carry, two. */
static uint64_t mask_of(uint64_t version) {
    return (version - 1) * 0x0101010101010101U;
}

static char byte_of(const char *base, size_t at, uint64_t mask) {
    return (char)(base[at] ^ ((const char *)&mask)[at % sizeof mask]);
}

static uint64_t load_word(const char *bytes) {
    uint64_t word = 0;
    memcpy(&word, bytes, sizeof word);
    return word;
}

static void fill(char *bytes, const char *base, size_t size, uint64_t mask) {
    size_t at = 0;
    for (; at + sizeof mask <= size; at += sizeof mask)
        memcpy(bytes + at, &(uint64_t){load_word(base + at) ^ mask}, sizeof mask);
    for (; at < size; at++)
        bytes[at] = byte_of(base, at, mask);
}

/* How many bytes at the start are as fill would make them. */
static size_t count_right(const char *bytes, const char *base, size_t size, uint64_t mask) {
    size_t at = 0;
    while (at + sizeof mask <= size && load_word(bytes + at) == (load_word(base + at) ^ mask))
        at += sizeof mask;
    while (at < size && bytes[at] == byte_of(base, at, mask))
        at++;
    return at;
}

/* Between the image and the GPU, if there is one. No publish or pull may be in flight. */
static bool transfer(const cli_model *model, void *to, const void *from) {
    return !model->block || cli_ok(model->gpu->copy(model->device, to, from, model->block_size));
}

bool cli_model_set(cli_model *model, uint64_t version) {
    char *next = model->image;
    for (const wcast_tensor *base = model->base.tensors; base < model->base.tensors + model->count;
         base++) {
        fill(next, base->data, wcast_tensor_size(base), mask_of(version));
        next += padded_size(base);
    }
    return transfer(model, model->block, model->image);
}

bool cli_model_check(cli_model *model, uint64_t version) {
    if (!transfer(model, model->image, model->block))
        return false;
    const char *next = model->image;
    for (const wcast_tensor *base = model->base.tensors; base < model->base.tensors + model->count;
         base++) {
        size_t right = count_right(next, base->data, wcast_tensor_size(base), mask_of(version));
        if (right < wcast_tensor_size(base))
            return cli_fail("version %" PRIu64 ": byte %zu of tensor \"%s\" is wrong", version,
                            right, base->name);
        next += padded_size(base);
    }
    return true;
}

void cli_model_close(cli_model *model) {
    if (model->block)
        model->gpu->free(model->device, model->block);
    free(model->image);
    free(model->tensors);
    wc_checkpoint_close(&model->base);
}
