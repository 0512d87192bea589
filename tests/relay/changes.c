/* How little crosses a link, and what becomes of a chunk that arrives damaged. */
#include "model.h"
#include "pair.h"

#include <stdlib.h>
#include <unistd.h>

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
static double relay_as_measured(scene *self) {
    uint64_t bytes = self->ranks.ends[1].bytes, number = step(&self->ranks);
    CHECK_OK(model_pull(&self->actor, self->subscriber, number, WCAST_FOREVER));
    CHECK_EQ(self->actor.held.step, model_digest(&self->learner));
    return (double)(self->ranks.ends[1].bytes - bytes) / (double)self->learner.size_bytes;
}

/* The same over a link that seems fast at first, however fast this machine makes the wire. */
static double relay(scene *self) {
    self->ranks.relays[0]->session.next_call_bytes = UINT64_C(1) << 30;
    self->ranks.relays[0]->session.bytes_per_ns = 100;
    return relay_as_measured(self);
}

static void change(scene *self, unsigned mask, uint64_t one_in, unsigned named) {
    for (int i = 0; i < MODEL_TENSORS; i++)
        if (mask >> i & 1)
            model_change(&self->learner, i, one_in, &self->random);
    CHECK_OK(model_publish(&self->learner, self->publisher, named, false));
}

static void scene_start_with(scene *self, wcast_device device, int64_t large_bytes, uint32_t slots,
                             uint32_t mirror_slots) {
    *self = (scene){.room = malloc(ROOM_BYTES)};
    model_create(&self->learner, large_bytes);
    model_create(&self->actor, large_bytes);
    self->publisher = model_own(&self->learner, device, slots);
    pair_open_on(&self->ranks, FAR, device, device);
    self->ranks.relays[1]->options.slots = mirror_slots;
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

static void scene_start(scene *self, wcast_device device, int64_t large_bytes, uint32_t slots) {
    scene_start_with(self, device, large_bytes, slots, 0);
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
    CHECK(relay(&run) < 0.0115); /* in each 400 bytes, a gap and a value of 2 or 4 bytes */
    change(&run, 0, 1, MODEL_ALL);
    CHECK(relay(&run) < 0.0001);

    int transfers = far->transfers, patches = far->patches;
    change(&run, MODEL_ALL, 1, MODEL_ALL);
    CHECK(relay(&run) < 1.001);
    CHECK(far->transfers == transfers + 1 && far->patches == patches);

    model_change(&run.learner, 0, 1, &run.random);
    change(&run, 2, 200, MODEL_ALL);
    CHECK(relay(&run) < 0.51);
    CHECK(far->transfers == transfers + 3 && far->patches == patches + 1);
    scene_end(&run);
}

TEST(a_model_larger_than_the_scratch_goes_as_several_patches) {
    if (test_device() != WCAST_HOST)
        skip("only links between hosts carry patches");
    scene run;
    scene_start(&run, WCAST_HOST, 33 << 20, 0);
    change(&run, MODEL_ALL, 2000, MODEL_ALL);
    CHECK(relay(&run) < 0.002 && run.ranks.ends[1].patches == 2);
    CHECK(run.ranks.relays[0]->scratch.size_bytes < 65 << 20);
    scene_end(&run);
}

enum { APART_BYTES = 4 << 20 };

/* With large tensors of APART_BYTES, this gives a patch, a direct chunk and another patch. */
static void change_for_two_patches(scene *self) {
    model_change(&self->learner, 1, 1, &self->random);
    change(self, MODEL_ALL, 200, MODEL_ALL);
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
    scene_start(&run, WCAST_HOST, APART_BYTES, 3);
    change_for_two_patches(&run);
    run.ranks.ends[0].in_transfer = publish_twice;
    run.ranks.ends[0].context = &run;
    CHECK_EQ(step(&run.ranks), 2);
    CHECK(run.ranks.ends[1].transfers == 3 && run.ranks.ends[1].patches == 1);
    CHECK_OK(model_pull(&run.actor, run.subscriber, 2, 0));
    CHECK(relay(&run) < 0.023);
    scene_end(&run);
}

enum { DAMAGE_KINDS = 8 };

static void damage_announcement(void *context, void *data, size_t size_bytes) {
    wc_chunk *chunk = wire_chunk_in(data, size_bytes);
    if (!chunk)
        return;
    int kind = *(const int *)context;
    bool is_patch = chunk->is_patch, is_preamble = !is_patch && chunk->size_bytes != 0;
    if (kind == 0 && is_patch)
        chunk->piece_count++;
    if (kind == 1 && is_patch)
        chunk->piece_count += UINT64_C(1) << 32;
    if (kind == 2 && is_patch)
        chunk->size_bytes = UINT64_C(1) << 63;
    if (kind == 3 && is_preamble)
        chunk->meta_bytes = UINT64_MAX;
    if (kind == 4 && is_preamble)
        chunk->meta_bytes = chunk->size_bytes; /* which is no JSON */
    if (kind == 5 && is_preamble)
        chunk->size_bytes = UINT64_MAX;
    if (kind == 6 && is_patch)
        chunk->is_patch = false;
    if (kind == 7 && is_patch)
        chunk->piece_count = 0;
}

TEST(a_damaged_announcement_ends_the_link_and_leaves_the_last_version) {
    for (int kind = 0; kind < DAMAGE_KINDS; kind++) {
        scene run;
        scene_start(&run, WCAST_HOST, 20000, 0);
        run.ranks.ends[1].tamper = damage_announcement;
        run.ranks.ends[1].context = &kind;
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

enum { FLIPPED_BIT, GARBAGE, EARLIER_PATCH, WRONG_BASE, FAULTS };

typedef struct fault {
    scene *run;
    int kind, countdown; /* it strikes the patch at which this reaches 0 */
    char earlier[WC_PATCH_HEADER_BYTES + 20 * WC_PATCH_ENTRY_BYTES];
    uint64_t highest_seen; /* in the mirror, when the last chunk arrived */
} fault;

static int warnings;

static void count_warning(const char *message) {
    CHECK(strstr(message, "patch") && strstr(message, "will be whole"));
    warnings++;
}

static void strike(void *context, void *data, size_t size_bytes) {
    fault *self = context;
    const wc_chunk *announced = &self->run->ranks.ends[1].chunk;
    const wc_mirror *mirror = &self->run->ranks.relays[1]->mirror;
    if (announced->piece_count == 0 || size_bytes != announced->size_bytes)
        return;
    self->highest_seen = wc_mirror_newest(mirror);
    if (!announced->is_patch || self->countdown-- != 0)
        return;
    if (self->kind == FLIPPED_BIT)
        ((char *)data)[size_bytes / 2] ^= 4;
    if (self->kind == GARBAGE)
        memset(data, 0xff, size_bytes);
    if (self->kind == EARLIER_PATCH)
        memcpy(data, self->earlier, sizeof self->earlier);
    if (self->kind == WRONG_BASE) /* in the first patch and in the last */
        for (int i = 0; i < MODEL_TENSORS; i++)
            mirror->claim->previous->base[mirror->writer.arena.layout.locations[i].offset] ^= 1;
}

TEST(a_patch_that_fails_its_checks_is_no_version_and_the_whole_one_follows) {
    if (test_device() != WCAST_HOST)
        skip("only links between hosts carry patches");
    wcast_set_warning_handler(count_warning);
    for (uint32_t slots = 0; slots <= 1; slots++) {
        scene run;
        scene_start_with(&run, WCAST_HOST, APART_BYTES, 0, slots);
        wire_end *far = &run.ranks.ends[1];
        for (int round = 0; round < 2 * FAULTS; round++) {
            change(&run, MODEL_ALL, 200, MODEL_ALL);
            CHECK(relay(&run) < 0.02);
            fault harm = {&run, round / 2, .countdown = round % 2};
            memcpy(harm.earlier, run.ranks.relays[1]->scratch.data, sizeof harm.earlier);
            far->tamper = strike;
            far->context = &harm;
            warnings = 0;
            uint64_t held = run.actor.held.number;
            change_for_two_patches(&run);
            double share = relay(&run);
            CHECK(share > 1.49 && share < 1.52 && warnings == 1);
            CHECK_EQ(harm.highest_seen, slots == 1 ? 0 : held);
            far->tamper = NULL;
        }
        scene_end(&run);
    }
}

/* Moves every element of the first two tensors by one unit in the last place. */
static void step_all(scene *self) {
    for (int64_t i = 0; i < self->learner.lengths[1]; i++) {
        ((uint32_t *)self->learner.tensors[0].data)[i] += 0x10001;
        ((uint32_t *)self->learner.tensors[1].data)[i] += 1;
    }
    change(self, 0, 1, MODEL_ALL);
}

static void dawdle(void *context) {
    (void)context;
    usleep(150000);
}

TEST(small_steps_of_every_element_go_as_a_patch_only_over_a_slow_link) {
    if (test_device() != WCAST_HOST)
        skip("only links between hosts carry patches");
    scene run;
    scene_start(&run, WCAST_HOST, 400000, 0);
    step_all(&run);
    run.ranks.ends[0].in_transfer = dawdle;
    CHECK(relay(&run) > 1);
    step_all(&run);
    run.ranks.ends[0].in_transfer = NULL;
    CHECK(relay_as_measured(&run) > 1); /* one slow transfer does not make the link slow */

    change(&run, MODEL_ALL, 1, MODEL_ALL);
    run.ranks.ends[0].in_transfer = dawdle;
    run.ranks.relays[0]->session.bytes_per_ns = 0;
    CHECK(relay_as_measured(&run) > 1);
    run.ranks.ends[0].in_transfer = NULL;
    step_all(&run);
    CHECK(relay_as_measured(&run) < 0.1);
    scene_end(&run);
}

static bool decode_slowly(wc_piece_coding *piece, wc_patch_workspace *space) {
    usleep(1000000);
    return wc_host_isa()->decode_piece(piece, space);
}

/* Or else one patch would make every later version look as if it needed one. */
TEST(the_time_for_applying_a_patch_does_not_make_the_link_look_slow) {
    if (test_device() != WCAST_HOST)
        skip("only links between hosts carry patches");
    scene run;
    scene_start(&run, WCAST_HOST, 1 << 20, 0);
    wc_isa slow = *wc_host_isa();
    slow.decode_piece = decode_slowly;
    run.ranks.relays[1]->patcher.isa = &slow;
    wc_session *session = &run.ranks.relays[0]->session;
    session->bytes_per_ns = 1e-6;
    change(&run, 1, 4, 1);
    double sent_bytes = relay_as_measured(&run) * (double)run.learner.size_bytes;
    CHECK(sent_bytes > 1 << 18 && sent_bytes < 1 << 19);
    CHECK(sent_bytes / session->bytes_per_ns < 0.9e9);
    scene_end(&run);
}
