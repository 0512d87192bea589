/* How little crosses a link, and what becomes of a chunk that arrives damaged. */
#include "model.h"
#include "pair.h"

#include <stdlib.h>

enum { ROOM_BYTES = 4 << 20 };

/* Must not move. */
typedef struct scene {
    model learner, actor;
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    pair ranks;
    char *room;
    uint64_t random;
} scene;

/* Relays what has been published, checks it behind the mirror, and gives the share that crossed. */
static double relay(scene *self) {
    /* The count of chunks must not depend on how fast this machine has made the wire seem. */
    self->ranks.relays[0]->session.next_piece_bytes = UINT64_C(1) << 30;
    uint64_t bytes = self->ranks.ends[1].bytes, number = step(&self->ranks);
    CHECK_OK(model_pull(&self->actor, self->subscriber, number, WCAST_FOREVER));
    CHECK_EQ(self->actor.held.step, model_digest(&self->learner));
    return (double)(self->ranks.ends[1].bytes - bytes) / (double)self->learner.size_bytes;
}

static void change(scene *self, unsigned mask, uint64_t one_in, unsigned named) {
    for (int i = 0; i < MODEL_TENSORS; i++)
        if (mask >> i & 1)
            model_change(&self->learner, i, one_in, &self->random);
    CHECK_OK(model_publish(&self->learner, self->publisher, named, false));
}

static void scene_start(scene *self, wcast_device device, int64_t large_bytes, uint32_t slots) {
    *self = (scene){.room = malloc(ROOM_BYTES)};
    model_create(&self->learner, large_bytes);
    model_create(&self->actor, large_bytes);
    self->publisher = model_own(&self->learner, device, slots);
    pair_open_on(&self->ranks, FAR, device, device);
    for (int rank = 0; rank < 2; rank++) {
        self->ranks.ends[rank].room = self->room;
        self->ranks.ends[rank].room_bytes = ROOM_BYTES;
    }
    step(&self->ranks);
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    CHECK_OK(wcast_subscriber_open(FAR, &options, &self->subscriber));
    change(self, MODEL_ALL, 1, MODEL_ALL);
    CHECK(relay(self) >= 1);
}

static void scene_end(scene *self) {
    CHECK_OK(wcast_subscriber_close(self->subscriber));
    pair_close(&self->ranks);
    CHECK_OK(wcast_publisher_close(self->publisher));
    model_free(&self->learner);
    model_free(&self->actor);
    free(self->room);
}

TEST(tensors_that_were_not_named_stay_at_home_and_small_ones_share_a_chunk) {
    for (uint32_t slots = 0; slots <= 1; slots++) {
        scene run;
        scene_start(&run, test_device(), 400000, slots);
        for (int round = 0; round < 3; round++) {
            change(&run, 0x404, 1, 0x404); /* 0.4% of the bytes, and skipped */
            change(&run, 0x240, 1, 0x240); /* 0.6% */
            int transfers = run.ranks.ends[1].transfers;
            CHECK(relay(&run) < 0.012);
            CHECK_EQ(run.ranks.ends[1].transfers - transfers, 1);
        }
        scene_end(&run);
    }
}

TEST(between_hosts_few_changes_go_as_a_patch_and_many_as_they_are) {
    if (test_device() != WCAST_HOST)
        skip("only links between hosts carry patches");
    scene run;
    scene_start(&run, WCAST_HOST, 20 << 20, 0);
    const wire_end *far = &run.ranks.ends[1];
    change(&run, MODEL_ALL, 200, MODEL_ALL);
    CHECK(relay(&run) < 0.01); /* 3 bytes for each 400, and one for each block */
    change(&run, 0, 1, MODEL_ALL);
    CHECK(relay(&run) < 0.0001);

    int transfers = far->transfers, patches = far->patches;
    change(&run, MODEL_ALL, 1, MODEL_ALL);
    CHECK(relay(&run) < 1.001);
    CHECK(far->transfers == transfers + 1 && far->patches == patches);

    model_change(&run.learner, 0, 1, &run.random);
    change(&run, 2, 200, MODEL_ALL);
    CHECK(relay(&run) < 0.51);
    CHECK(far->transfers == transfers + 4 && far->patches == patches + 2);
    CHECK(run.ranks.relays[0]->scratch.size_bytes < 17 << 20);
    scene_end(&run);
}

TEST(a_base_that_the_learner_took_back_costs_whole_tensors_and_no_wait) {
    scene run;
    scene_start(&run, WCAST_HOST, 400000, 2);
    for (int i = 0; i < 2; i++)
        change(&run, 1, 200, 1);
    double share = relay(&run);
    CHECK(share > 0.48 && share < 0.5);
    change(&run, 1, 200, 1);
    CHECK(relay(&run) < 0.01);
    scene_end(&run);
}

static void publish_twice(void *context) {
    scene *self = context;
    self->ranks.ends[0].in_transfer = NULL;
    for (int i = 0; i < 2; i++)
        change(self, MODEL_ALL, 200, MODEL_ALL);
}

TEST(a_base_taken_back_between_two_patches_spoils_neither_them_nor_the_version) {
    if (test_device() != WCAST_HOST)
        skip("only links between hosts carry patches");
    scene run;
    scene_start(&run, WCAST_HOST, 9 << 20, 3);
    change(&run, MODEL_ALL, 200, MODEL_ALL);
    run.ranks.ends[0].in_transfer = publish_twice;
    run.ranks.ends[0].context = &run;
    CHECK_EQ(step(&run.ranks), 2);
    CHECK(run.ranks.ends[1].transfers == 3 && run.ranks.ends[1].patches == 1);
    CHECK_OK(model_pull(&run.actor, run.subscriber, 2, 0));
    CHECK(relay(&run) < 0.02);
    scene_end(&run);
}

typedef struct damage {
    const wire_end *end;
    int kind;
} damage;

enum { DAMAGE_KINDS = 8 };

static void damage_announcement(wc_chunk_message *chunk, int kind) {
    bool is_patch = chunk->covered_bytes != 0, is_preamble = !is_patch && chunk->size_bytes != 0;
    if (kind == 0 && is_patch)
        chunk->covered_bytes += WC_RELAY_CHUNK_BYTES;
    if (kind == 1 && is_patch)
        chunk->covered_bytes -= 2;
    if (kind == 2 && is_patch)
        chunk->size_bytes = chunk->covered_bytes = UINT64_C(1) << 63;
    if (kind == 3 && is_preamble)
        chunk->meta_bytes = UINT64_MAX;
    if (kind == 4 && is_preamble)
        chunk->meta_bytes = chunk->size_bytes; /* which is no JSON */
    if (kind == 5 && is_preamble)
        chunk->size_bytes = UINT64_MAX;
}

static void do_damage(void *context, void *data, size_t size_bytes) {
    const damage *harm = context;
    const wc_chunk_message *announced = &harm->end->chunk;
    if (size_bytes == sizeof(wc_chunk_message))
        damage_announcement(data, harm->kind);
    else if (harm->kind == 6 && announced->covered_bytes && size_bytes == announced->size_bytes)
        memset(data, 0xff, size_bytes);
    else if (harm->kind == 7 && announced->covered_bytes && size_bytes == announced->size_bytes)
        memset((char *)data + size_bytes / 2, 0xfe, size_bytes / 2);
}

TEST(a_damaged_chunk_ends_the_link_and_leaves_the_last_version) {
    for (int kind = 0; kind < DAMAGE_KINDS; kind++) {
        scene run;
        scene_start(&run, WCAST_HOST, 20000, 0);
        damage harm = {&run.ranks.ends[1], kind};
        run.ranks.ends[1].tamper = do_damage;
        run.ranks.ends[1].context = &harm;
        change(&run, 1, 200, 1);
        CHECK_EQ(try_step(&run.ranks), WCAST_ERR_PEER_LOST);
        if (run.ranks.far_status != WCAST_ERR_PEER_LOST ||
            !strstr(run.ranks.far_message, "damaged"))
            FAIL("damage %d: %s", kind, run.ranks.far_message);
        CHECK_OK(model_pull(&run.actor, run.subscriber, 0, 0));
        CHECK_EQ(run.actor.held.number, 1);
        pair_reconnect(&run.ranks);
        relay(&run);
        scene_end(&run);
    }
}
