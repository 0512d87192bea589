/* serve and save with models' folders. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/checkpoint.h"
#include "run.h"

#define INDEX "m/model.safetensors.index.json"
#define ONE "model-00001-of-00002.safetensors"
#define TWO "model-00002-of-00002.safetensors"
#define MAP(b, c) "{\"weight_map\":{\"a\":\"" ONE "\",\"b\":\"" b "\",\"c\":\"" c "\"}}"

static process server, command;

static void write_text(const char *path, const char *text) {
    write_file(path, text, strlen(text));
}

/* The folder m, with a and c in one shard and b in the other. */
static void write_shards(void) {
    CHECK_EQ(mkdir("m", 0777), 0);
    write_text("m/config.json", "{}");
    write_text(INDEX, MAP(TWO, ONE));
    write_checkpoint("m/" ONE, "{\"format\":\"pt\"}", "ac");
    write_checkpoint("m/" TWO, "{\"format\":\"pt\"}", "b");
}

static void check_holds(const char *path, const char *names) {
    wc_checkpoint checkpoint;
    CHECK_OK(wc_checkpoint_open(&checkpoint, path));
    CHECK_EQ(checkpoint.count, strlen(names));
    for (size_t i = 0; i < checkpoint.count; i++) {
        CHECK_EQ(*checkpoint.tensors[i].name, names[i]);
        CHECK_EQ(*(const char *)checkpoint.tensors[i].data, names[i]);
    }
    wc_checkpoint_close(&checkpoint);
}

static int count_files(const char *folder) {
    DIR *listing = opendir(folder);
    CHECK(listing);
    int count = -2;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

TEST(shards_behind_the_hub_caches_links_are_served_and_saved_to_a_new_folder) {
    enter_scratch();
    write_shards();
    CHECK(rename("m/" TWO, "blob") == 0 && symlink("../blob", "m/" TWO) == 0);
    CHECK(rename(INDEX, "other") == 0 && symlink("../other", INDEX) == 0);
    check_holds(INDEX, "acb");
    start_serving(&server, "m");
    RUN(&command, 0, "save", "policy", "new/");
    stop_serving(&server);
    CHECK_EQ(count_files("new"), 2);
    check_file_holds("new/config.json", "{}\n");
    check_holds("new/model.safetensors", "acb");
    RUN(&command, 0, "demo", "m/", "--memory", "host", "--actors", "1", "--versions", "1");
    CHECK_HAS(command.out, "3 tensors");
    CHECK(unlink("blob") == 0 && unlink("other") == 0);
    remove_tree("new");
    remove_tree("m");
}

/* Serving m fails with that, and makes no channel. */
static void check_refused(const char *message) {
    RUN(&command, 1, "serve", "policy", "m");
    CHECK_HAS(command.err, message);
    CHECK_EQ(count_files("."), 1);
}

TEST(a_bad_index_is_named_with_its_cause) {
    static const char *const cases[][2] = {
        {MAP("gone.safetensors", ONE), "shard m/gone.safetensors: No such file"},
        {MAP(ONE, ONE), ONE ": it lacks tensor \"b\", which the index puts there"},
        {MAP(TWO, TWO), ONE ": it has tensor \"c\", which the index does not put there"},
        {MAP("../m/" TWO, ONE), "tensor \"b\": its shard \"../m/" TWO "\" is outside the folder"},
        {MAP("x/\\u002e./..", ONE), "is outside the folder"},
        {MAP("/" TWO, ONE), "is outside the folder"},
        {MAP(TWO "\\u0000", ONE), "contains a NUL"},
        {MAP("", ONE), "its shard has no name"},
        {MAP(".", ONE), "shard m/.: it is a folder"},
        {MAP("config.json", ONE), "shard m/config.json: not a safetensors file"},
        {"{\"weight_map\":{\"a\":\"x\",\"a\":\"y\"}}", "tensor \"a\" is in it twice"},
        {"{\"weight_map\":{\"a\":1}}", "damaged index: expected a string at byte 19"},
        {"{\"metadata\":{}}", "no \"weight_map\""},
        {"", "damaged index"},
    };
    enter_scratch();
    write_shards();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_text(INDEX, cases[i][0]);
        check_refused(cases[i][1]);
        CHECK_HAS(command.err, "weightcast: " INDEX ": ");
    }
    write_text(INDEX, "\xef\xbb\xbf" MAP(TWO, ONE) "\r\n");
    check_holds("m", "acb");
    remove_tree("m");
}

TEST(a_folder_without_whole_weights_names_the_file_at_fault) {
    enter_scratch();
    write_shards();
    write_text("m/training_args.bin", "PK\3\4");
    write_text("m/pytorch_model.bin", "PK\3\4");
    CHECK_EQ(truncate("m/" TWO, 20), 0);
    check_refused("m/" TWO ": truncated");
    CHECK(unlink("m/" TWO) == 0 && symlink("../blob", "m/" TWO) == 0);
    check_refused("m/" TWO ": it is a symbolic link to a file that is gone");
    CHECK(unlink("m/" TWO) == 0 && unlink(INDEX) == 0);
    check_refused("m/" ONE ": it is a shard, and the folder has no model.safetensors.index.json");
    CHECK_EQ(rename("m/" ONE, "m/adapter.safetensors"), 0);
    check_holds("m", "ac");
    write_checkpoint("m/ema.safetensors", "null", "x");
    check_refused("m: it has both adapter.safetensors and ema.safetensors");
    CHECK(unlink("m/adapter.safetensors") == 0 && unlink("m/ema.safetensors") == 0);
    check_refused("m/pytorch_model.bin: only safetensors can be read");
    CHECK(unlink("m/pytorch_model.bin") == 0 && unlink("m/training_args.bin") == 0);
    check_refused("m: it has no model.safetensors");
    remove_tree("m");
}

static void serve_others(void) {
    write_checkpoint("others", "null", "xy");
    start_serving(&server, "others");
    CHECK_EQ(unlink("others"), 0);
}

TEST(a_save_replaces_a_folders_shards_and_nothing_else) {
    enter_scratch();
    write_shards();
    write_text("m/optimizer.safetensors", "kept");
    write_text(INDEX,
               "{\"weight_map\":{\"a\":\"" ONE "\",\"b\":\"./" TWO "\",\"c\":\"config.json\","
               "\"d\":\"./model.safetensors\",\"e\":\"gone.safetensors\"}}");
    write_text("blob", "shared");
    CHECK_EQ(symlink("../blob", "m/model.safetensors"), 0);
    serve_others();
    RUN(&command, 0, "save", "policy", "m");
    stop_serving(&server);
    check_holds("m", "xy");
    check_file_holds("m/config.json", "{}");
    check_file_holds("m/optimizer.safetensors", "kept");
    check_file_holds("blob", "shared");
    CHECK_EQ(count_files("m"), 3);
    CHECK_EQ(unlink("blob"), 0);
    remove_tree("m");
}

TEST(the_one_file_counts_if_a_save_was_killed_before_it_removed_the_shards) {
    enter_scratch();
    write_shards();
    write_checkpoint("m/model.safetensors", "null", "xy");
    check_holds("m", "xy");
    remove_tree("m");
}

TEST(a_save_that_fails_leaves_an_old_folder_whole_and_makes_no_new_one) {
    static const char *const folders[] = {"m/", "new/"};
    enter_scratch();
    write_shards();
    serve_others();
    struct rlimit limit;
    CHECK_EQ(getrlimit(RLIMIT_FSIZE, &limit), 0);
    for (size_t i = 0; i < 2; i++) {
        CHECK_EQ(setrlimit(RLIMIT_FSIZE, &(struct rlimit){150, limit.rlim_max}), 0);
        START(&command, "save", "policy", folders[i]);
        CHECK_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
        finish(&command, 1);
        CHECK_HAS(command.err, "File too large");
        START(&command, "save", "absent", folders[i], "--timeout", "inf");
        usleep(100000); /* the result is the same wherever the signal finds it */
        CHECK_EQ(kill(command.pid, SIGKILL), 0);
        finish(&command, -SIGKILL);
    }
    check_holds("m", "acb");
    write_text(INDEX, "{");
    RUN(&command, 1, "save", "policy", "m");
    CHECK_HAS(command.err, INDEX ": damaged index");
    stop_serving(&server);
    CHECK_EQ(count_files("m"), 4);
    CHECK_EQ(count_files("."), 1);
    remove_tree("m");
}

static uint32_t count_slots(void) {
    const wcast_stats *stats = NULL;
    CHECK_OK(wcast_stats_read("policy", &stats));
    uint32_t slots = stats->channel->slots;
    wcast_stats_free(stats);
    return slots;
}

TEST(serve_takes_one_slot_and_its_successors_do_not_wait_for_a_reader_of_that) {
    enter_scratch();
    serve_others();
    CHECK_EQ(count_slots(), 1);
    wcast_subscriber *subscriber = NULL;
    const wcast_snapshot *snapshot = NULL;
    CHECK_OK(wcast_subscriber_open("policy", NULL, &subscriber));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    stop_serving(&server);
    serve_others();
    CHECK_HAS(server.out, "version 2,");

    wcast_publisher *attached = NULL;
    wcast_publish_options at_once = WCAST_PUBLISH_OPTIONS_INIT;
    at_once.timeout_ns = WCAST_SECOND;
    CHECK_OK(wcast_publisher_attach("policy", WCAST_FOREVER, &attached));
    CHECK_OK(wcast_publisher_publish(attached, snapshot->tensors, 2, &at_once, NULL));
    CHECK_EQ(count_slots(), 3);
    CHECK_OK(wcast_publisher_close(attached));
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    stop_serving(&server);
}
