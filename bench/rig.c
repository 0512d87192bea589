/* Lays models out in memory, and drives channels through the public API. */
#include "rig.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static char *map(size_t size_bytes, int sharing) {
    void *memory = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    must_system(memory != MAP_FAILED, "mmap");
    return memset(memory, 0, size_bytes);
}

char *map_shared(size_t size_bytes) {
    return map(size_bytes, MAP_SHARED);
}

static size_t padded_size(const wcast_tensor *tensor) {
    return (wcast_tensor_size(tensor) + 63) / 64 * 64;
}

static wcast_tensor *lay_out(const model *m, char *block) {
    wcast_tensor *tensors = m->count ? malloc(m->count * sizeof *tensors) : NULL;
    must_system(tensors, "malloc");
    for (size_t i = 0; i < m->count; block += padded_size(&m->tensors[i++])) {
        tensors[i] = m->tensors[i];
        tensors[i].data = block;
    }
    return tensors;
}

/* With finite floats that bfloat16 holds exactly, so a cast must bring them back unchanged. */
static void fill(const wcast_tensor *tensor, uint32_t generation) {
    uint32_t *words = tensor->data, salt = generation * 0x85ebca6bU;
    for (size_t i = 0, count = wcast_tensor_size(tensor) / sizeof *words; i < count; i++)
        words[i] = ((uint32_t)i * 0x9e3779b1U + salt) & 0xbfff0000;
}

rig rig_create(model m) {
    rig r = {.model = m};
    for (size_t i = 0; i < m.count; i++)
        r.block_bytes += padded_size(&m.tensors[i]);
    r.learner_block = map(r.block_bytes, MAP_PRIVATE);
    r.actor_block = map(r.block_bytes, MAP_PRIVATE);
    r.learner = lay_out(&m, r.learner_block);
    r.actor = lay_out(&m, r.actor_block);
    rig_renew(&r);
    return r;
}

void rig_renew(rig *r) {
    for (size_t i = 0; i < r->model.count; i++)
        fill(&r->learner[i], ++r->generation);
}

void rig_free(rig *r) {
    munmap(r->learner_block, r->block_bytes);
    munmap(r->actor_block, r->block_bytes);
    free(r->learner);
    free(r->actor);
    model_free(&r->model);
}

channel channel_open_in(rig *r, const char *name, wcast_dtype dtype, wcast_device memory) {
    channel c = {.rig = r, .options = WCAST_PUBLISH_OPTIONS_INIT, .slots = 3};
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.memory = memory;
    options.dtype = dtype;
    options.slots = c.slots;
    must(wcast_publisher_create(name, r->learner, r->model.count, &options, &c.publisher));
    must(wcast_subscriber_open(name, NULL, &c.subscriber));
    channel_publish(&c);
    channel_pull(&c);
    return c;
}

channel channel_open(rig *r, const char *name, wcast_dtype dtype) {
    return channel_open_in(r, name, dtype, WCAST_DEVICE_AUTO);
}

void channel_close(channel *c) {
    must(wcast_subscriber_close(c->subscriber));
    must(wcast_publisher_close(c->publisher));
}

void channel_publish(channel *c) {
    must(wcast_publisher_publish(c->publisher, c->rig->learner, c->rig->model.count, &c->options,
                                 NULL));
}

void channel_pull(channel *c) {
    must(wcast_subscriber_pull(c->subscriber, c->rig->actor, c->rig->model.count, NULL, &c->held));
}

static bool is_published(const channel *c, const char *name) {
    for (size_t i = 0; i < c->options.only_count; i++)
        if (strcmp(c->options.only[i], name) == 0)
            return true;
    return !c->options.only;
}

static size_t count_different(const wcast_tensor *a, const wcast_tensor *b) {
    size_t size = wcast_dtype_size(a->dtype), size_bytes = wcast_tensor_size(a), different = 0;
    if (memcmp(a->data, b->data, size_bytes) != 0)
        for (size_t at = 0; at < size_bytes; at += size)
            different += memcmp((char *)a->data + at, (char *)b->data + at, size) != 0;
    return different;
}

size_t rig_count_wrong(const rig *r) {
    size_t wrong = 0;
    for (size_t i = 0; i < r->model.count; i++)
        wrong += count_different(&r->learner[i], &r->actor[i]);
    return wrong;
}

size_t channel_count_wrong(channel *c) {
    rig *r = c->rig;
    for (size_t i = 0; i < r->model.count; i++)
        if (is_published(c, r->learner[i].name))
            fill(&r->learner[i], ++r->generation);
    channel_publish(c);
    channel_pull(c);
    return rig_count_wrong(r);
}
