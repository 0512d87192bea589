/* The kinds of channel that a remote serves, and what it costs their learners. */
#include "disk.h"
#include "job.h"
#include "stored.h"

#include <unistd.h>

/* Each publish has a timeout of 0, and so would fail if it had to wait. */
static void check_few_slots(uint32_t slots) {
    learner trainer;
    learner_init(&trainer, 0, MODEL_BYTES);
    trainer.options.slots = slots;
    CHECK_OK(learner_create(&trainer));
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, ALL));
    disk.held_put_bytes = 1;
    learner_publish(&trainer, FEW);
    AWAIT(disk.held_puts == 1);
    for (int i = 0; i < 2000; i++) {
        disk.held_put_bytes = i < 10;
        learner_publish(&trainer, i % 3 ? FEW : MANY);
        CHECK_OK(actor_pull(&reader, 0, PATIENCE_NS));
    }
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);
    check_finished_log(trainer.last);
}

TEST(a_publish_into_a_single_slot_never_waits_for_the_pusher) {
    check_few_slots(1);
}

TEST(nor_does_one_into_two_fixed_slots) {
    check_few_slots(2);
}

static int warning_count;

static void count_warning(const char *message) {
    warning_count += strstr(message, "overwrites each version") != NULL;
}

/* The slot is being written whenever the pusher looks, but for a moment between two claims. */
TEST(a_learner_that_leaves_the_pusher_no_time_is_warned) {
    learner trainer;
    learner_init(&trainer, 0, 4 << 20);
    trainer.options.slots = 1;
    CHECK_OK(learner_create(&trainer));
    wcast_set_warning_handler(count_warning);
    for (int i = 0; warning_count == 0; i++) {
        const wcast_tensor *tensors;
        size_t count;
        CHECK(i < 10000);
        CHECK_OK(wcast_publisher_claim(trainer.publisher, NULL, &tensors, &count));
        usleep(1000);
        CHECK_OK(wcast_publisher_commit(trainer.publisher, NULL));
    }
    CHECK_OK(learner_close(&trainer));
}

static wcast_publisher_options remote_publisher_options(void) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.remote = remote_folder();
    options.remote_options = &remote_options;
    return options;
}

static wcast_version publish_step(wcast_publisher *publisher, const wcast_tensor *tensors,
                                  size_t count, int64_t step) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_version version = {.step = options.step = step};
    CHECK_OK(wcast_publisher_publish(publisher, tensors, count, &options, &version.number));
    version.channel_id = wcast_publisher_run(publisher);
    return version;
}

TEST(every_dtype_arrives_with_ties_scalars_and_empty_tensors) {
    enum { DTYPES = WCAST_FLOAT4_E2M1FN_X2, COUNT = DTYPES + 3, ROOM_BYTES = 16 * 7 * 73 };
    static const int64_t shape[] = {7, 73}, nothing[] = {3, 0};
    static uint8_t data[DTYPES + 1][ROOM_BYTES];
    wcast_tensor tensors[COUNT];
    for (int i = 0; i < DTYPES; i++)
        tensors[i] = (wcast_tensor){wcast_dtype_name(i + 1), data[i], i + 1, 2, .shape = shape};
    tensors[DTYPES] = tensors[1];
    tensors[DTYPES].name = "tied";
    tensors[DTYPES + 1] = (wcast_tensor){"scalar", data[DTYPES], .dtype = WCAST_FLOAT64};
    tensors[DTYPES + 2] = (wcast_tensor){"empty", NULL, WCAST_INT32, 2, .shape = nothing};
    wcast_publisher_options options = remote_publisher_options();
    wcast_publisher *publisher;
    go_to_host(0);
    CHECK_OK(wcast_publisher_create(NAME, tensors, COUNT, &options, &publisher));
    actor reader = actor_open(1);
    wcast_version last = {0};
    for (uint64_t round = 0, random = 1; round < 3; round++) {
        for (size_t i = 0; i <= DTYPES; i++)
            for (size_t at = round; at < ROOM_BYTES; at += round ? 301 : 1)
                data[i][at] = (uint8_t)next_random(&random);
        last = publish_step(publisher, tensors, COUNT, digest_of(tensors, COUNT, NULL));
        actor_reach(&reader, last);
    }
    CHECK(stored_entry(last, true).id != 0);
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(reader.subscriber, 0, &snapshot));
    CHECK(snapshot->tensors[DTYPES].data == snapshot->tensors[1].data);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_publisher_close(publisher));
    actor_finish(&reader, last);
    CHECK_EQ(check_finished_log(last), 3);
}

TEST(so_does_a_channel_with_no_bytes_at_all) {
    wcast_tensor empty = {"empty", NULL, WCAST_INT32, 1, .shape = (int64_t[]){0}};
    wcast_publisher_options options = remote_publisher_options();
    wcast_publisher *publisher;
    go_to_host(0);
    CHECK_OK(wcast_publisher_create(NAME, &empty, 1, &options, &publisher));
    actor reader = actor_open(1);
    wcast_version last = {0};
    for (int round = 0; round < 2; round++)
        actor_reach(&reader, last = publish_step(publisher, &empty, 1, digest_of(&empty, 1, NULL)));
    CHECK_OK(wcast_publisher_close(publisher));
    actor_finish(&reader, last);
    check_finished_log(last);
}

enum { RANKS = 2, ROWS = 64, COLUMNS = 32, SHARDED_VERSIONS = 4, SEEN = 0 };

CHILD(learner_rank) {
    static float whole[ROWS][COLUMNS];
    wcast_shard shard = {{ROWS, COLUMNS}, {argument * ROWS / RANKS, 0}};
    wcast_tensor all = {"weight", whole, WCAST_FLOAT32, 2, .shape = shard.whole_shape}, own = all;
    own.data = whole[shard.offset[0]];
    own.shape = (int64_t[]){ROWS / RANKS, COLUMNS};
    wcast_publisher_options options = remote_publisher_options();
    wcast_publisher *publisher;
    CHECK_OK(wcast_publisher_create_sharded(
        NAME, &own, &shard, 1, (wcast_group){(uint32_t)argument, RANKS, 7}, &options, &publisher));
    for (int version = 1; version <= SHARDED_VERSIONS; version++) {
        flag_await(SEEN, version - 1);
        whole[version][version] = whole[ROWS - version][0] = (float)version;
        publish_step(publisher, &own, 1, digest_of(&all, 1, NULL));
    }
    CHECK_OK(wcast_publisher_close(publisher));
}

TEST(a_sharded_learner_pushes_whole_versions) {
    go_to_host(0);
    pid_t ranks[RANKS] = {SPAWN(learner_rank, 0), SPAWN(learner_rank, 1)};
    actor reader = actor_open(1);
    for (uint64_t number = 1; number <= SHARDED_VERSIONS; number++, flag_raise(SEEN)) {
        wcast_version version = {.number = number};
        CHECK_OK(wcast_subscriber_wait_for(reader.subscriber, &version, PATIENCE_NS, &version));
        actor_reach(&reader, version);
    }
    for (int i = 0; i < RANKS; i++)
        join_child(ranks[i]);
    CHECK_EQ(check_finished_log(reader.held), SHARDED_VERSIONS);
    actor_finish(&reader, reader.held);
}

/* The learner's tensor repeats one row, so that the test itself holds next to nothing. */
TEST(memory_beside_the_slots_does_not_grow_with_the_model) {
    enum { ROW_BYTES = 1 << 20, LARGE_ROWS = 256, MOST_BYTES = 112 << 20 };
    if (SANITIZED)
        skip("a sanitizer's own memory grows with the model");
    static uint8_t row[ROW_BYTES];
    memset(row, 7, sizeof row);
    wcast_tensor tensor = {"weight",
                           row,
                           WCAST_UINT8,
                           2,
                           (int64_t[]){LARGE_ROWS, ROW_BYTES},
                           .strides = (int64_t[]){0, 1}};
    wcast_publisher_options options = remote_publisher_options();
    options.slots = 1;
    wcast_publisher *publisher;
    long before = private_bytes();
    go_to_host(0);
    CHECK_OK(wcast_publisher_create(NAME, &tensor, 1, &options, &publisher));
    wcast_version version = publish_step(publisher, &tensor, 1, 0);
    CHECK_OK(wcast_publisher_close(publisher));
    CHECK(stored_entry(version, false).size_bytes > (uint64_t)LARGE_ROWS * ROW_BYTES);
    CHECK(disk.most_private_bytes > before && disk.most_private_bytes < before + MOST_BYTES);

    disk.most_private_bytes = 0;
    before = private_bytes();
    wcast_fetcher *fetcher = fetcher_open(1);
    CHECK_OK(wcast_fetcher_wait(fetcher, PATIENCE_NS, NULL));
    wcast_fetcher_close(fetcher);
    CHECK(disk.most_private_bytes != 0 && disk.most_private_bytes < before + MOST_BYTES);
}

TEST(a_model_of_several_parts_arrives_and_a_part_that_comes_twice_is_refused) {
    learner trainer;
    learner_init(&trainer, 0, 20 << 20);
    CHECK_OK(learner_create(&trainer));
    actor reader = actor_open(1);
    actor_reach(&reader, learner_publish(&trainer, FEW));
    wc_log_entry keyframe = stored_entry(trainer.last, false);
    CHECK(keyframe.part_count >= 3);
    learner_publish(&trainer, FEW);
    CHECK_OK(learner_close(&trainer));
    actor_finish(&reader, trainer.last);

    CHECK_EQ(unlink(part_file(keyframe, 2).text), 0);
    CHECK_EQ(link(part_file(keyframe, 1).text, part_file(keyframe, 2).text), 0);
    CHECK_FAILS(actor_try_open(&reader, 2, PATIENCE_NS), WCAST_ERR_REFUSED, "is damaged");
}
