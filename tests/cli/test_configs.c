/* The configuration files of a model's folder: what save writes, refuses and leaves when it is
 * killed, and what serve puts into the meta. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weightcast/checkpoint.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "run.h"

#define CONFIG "m/config.json"
#define GENERATION "m/generation_config.json"
#define ADAPTER "m/adapter_config.json"
#define INDEX "m/model.safetensors.index.json"
#define SHARD "model-00001-of-00001.safetensors"

static process server, command;
static wcast_publisher *learner;

static void write_text(const char *path, const char *text) {
    write_file(path, text, strlen(text));
}

/* The tensor "w" has eight elements, and "b" has one. */
static void publish(wcast_dtype weight, wcast_dtype bias, const char *meta) {
    static double zeros[8];
    const wcast_tensor tensors[] = {{"w", zeros, weight, 1, .shape = (int64_t[]){8}},
                                    {"b", zeros, bias, .rank = 0}};
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.meta = meta;
    CHECK_OK(wcast_publisher_close(learner));
    CHECK_OK(wcast_publisher_create("learner", tensors, 2, NULL, &learner));
    CHECK_OK(wcast_publisher_publish(learner, tensors, 2, &options, NULL));
}

static void begin(void) {
    enter_scratch();
    CHECK_EQ(mkdir("m", 0777), 0);
}

static void end(void) {
    CHECK_OK(wcast_publisher_close(learner));
    remove_tree("m");
}

static wcast_status save(const char *path) {
    return wcast_save("learner", path, NULL, NULL);
}

static bool exists(const char *path) {
    return access(path, F_OK) == 0;
}

static void check_equal_text(const char *got, const char *want) {
    if (!got || strcmp(got, want) != 0)
        FAIL("got %s\nnot %s", got ? got : "nothing", want);
}

static void check_config(const char *path, const char *want) {
    wc_config config;
    CHECK_OK(wc_config_read(&config, path));
    CHECK(!config.is_unfinished);
    check_equal_text(config.json, want);
    free(config.json);
}

/* The name of the checkpoint's first tensor. */
static char first_name(const char *path) {
    wc_checkpoint checkpoint;
    CHECK_OK(wc_checkpoint_open(&checkpoint, path));
    char name = *checkpoint.tensors[0].name;
    wc_checkpoint_close(&checkpoint);
    return name;
}

static void check_served(const char *path, const char *meta, const char *warning) {
    start_serving(&server, path);
    server.may_warn = warning != NULL;
    const wcast_stats *stats = NULL;
    CHECK_OK(wcast_stats_read("policy", &stats));
    check_equal_text(stats->channel->meta ? stats->channel->meta : "", meta);
    wcast_stats_free(stats);
    stop_serving(&server);
    if (warning)
        CHECK_HAS(server.err, warning);
}

TEST(a_save_writes_the_three_files_that_the_meta_may_have_and_no_others) {
    begin();
    publish(WCAST_FLOAT32, WCAST_FLOAT32,
            "{\"../x\":{},\"tokenizer.json\":{},\"odd\":\"\\ud800\",\"adapter_config.json\":7,"
            "\"generation_config.json\":{\"k\":1},"
            "\"config.json\":{\"a\": [1, {}], \"b\":\"x, {\\\": \\\\\", \"c\":[]}}");
    CHECK_OK(save("m/new/"));
    check_file_holds("m/new/generation_config.json", "{\n  \"k\": 1\n}\n");
    check_file_holds(
        "m/new/config.json",
        "{\n  \"a\": [\n    1,\n    {}\n  ],\n  \"b\": \"x, {\\\": \\\\\",\n  \"c\": []\n}\n");
    CHECK(unlink("m/new/config.json") == 0 && unlink("m/new/generation_config.json") == 0);
    CHECK(unlink("m/new/model.safetensors") == 0 && rmdir("m/new") == 0 && !exists("m/x"));

    RUN(&command, 0, "save", "learner", "m", "--prefix", "w");
    CHECK(exists("m/model.safetensors") && !exists(CONFIG));
    end();
}

TEST(an_adapter_is_saved_under_its_own_names_and_served_with_its_configuration) {
    begin();
    write_text(ADAPTER, "{\"r\":1}");
    write_checkpoint("m/adapter_model.safetensors", "null", "x");
    publish(WCAST_FLOAT32, WCAST_FLOAT32, "{\"adapter_config.json\":{\"r\":2},\"loss\":1}");
    CHECK_OK(save("m"));
    CHECK(first_name("m/adapter_model.safetensors") == 'w' && !exists("m/model.safetensors"));
    check_config(ADAPTER, "{\"r\":2}");
    write_text(ADAPTER, "{\"r\": 3}");
    write_text(CONFIG, "{}");
    check_served("m", "{\"loss\":1,\"adapter_config.json\":{\"r\":3}}", NULL);

    write_checkpoint("m/model.safetensors", "null", "x");
    check_served("m", "{\"config.json\":{}}", NULL);
    CHECK_FAILS(save("m"), WCAST_ERR_REFUSED,
                "m/model.safetensors: the folder holds a whole model");
    check_config(ADAPTER, "{\"r\":3}");
    end();
}

TEST(a_folder_whose_loader_would_read_another_file_is_refused_untouched) {
    static const char *const cases[][3] = {
        {ADAPTER, "{}", "makes loaders read the folder's adapter"},
        {"m/consolidated.safetensors", "", "vLLM would load it"},
        {"m/diffusion_pytorch_model.safetensors", "", "Diffusers would load it"},
        {"m/open_clip_pytorch_model.bin", "", "OpenCLIP would load it"},
        {CONFIG, "{\"transformers_weights\": \"x.safetensors\"}", "loaders read x.safetensors"},
        {CONFIG, "{\"dtype\":", CONFIG ": it is not JSON"},
        {CONFIG, "[]", "it is not a JSON object; mend or remove it"},
    };
    begin();
    publish(WCAST_FLOAT32, WCAST_FLOAT32, "{\"config.json\":{}}");
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        write_text(cases[i][0], cases[i][1]);
        CHECK_FAILS(save("m"), WCAST_ERR_REFUSED, cases[i][2]);
        check_file_holds(cases[i][0], cases[i][1]);
        CHECK(unlink(cases[i][0]) == 0 && rmdir("m") == 0 && mkdir("m", 0777) == 0);
    }
    end();
}

#define DTYPE(name) "{\"dtype\":\"" name "\"}"
#define QUANTISED "{\"dtype\":\"bfloat16\",\"quantization_config\":{\"dtype\":\"float16\"}}"
#define PARTS(name)                                                                                \
    "{\"torch_dtype\":\"" name "\",\"text_config\":" DTYPE(name) ",\"x\":" DTYPE("float16") "}"

TEST(the_configuration_gets_a_dtype_that_holds_the_saved_values) {
    static const struct {
        wcast_dtype weight, bias;
        const char *before, *in_folder, *if_own;
    } cases[] = {
        {WCAST_FLOAT32, WCAST_INT64, DTYPE("bfloat16"), DTYPE("float32"), DTYPE("float32")},
        {WCAST_BFLOAT16, WCAST_BFLOAT16, DTYPE("float16"), DTYPE("bfloat16"), DTYPE("bfloat16")},
        {WCAST_FLOAT16, WCAST_BFLOAT16, DTYPE("bfloat16"), DTYPE("float32"), DTYPE("float32")},
        {WCAST_BFLOAT16, WCAST_FLOAT32, DTYPE("bfloat16"), DTYPE("float32"), DTYPE("bfloat16")},
        {WCAST_BFLOAT16, WCAST_FLOAT32, QUANTISED, QUANTISED, QUANTISED},
        {WCAST_FLOAT64, WCAST_FLOAT32, "{\"dtype\":null}", DTYPE("float64"), DTYPE("float64")},
        {WCAST_FLOAT32, WCAST_FLOAT32, PARTS("float16"), PARTS("float32"), PARTS("float32")},
        {WCAST_FLOAT32, WCAST_FLOAT32, "{}", "{}", "{}"},
        {WCAST_INT8, WCAST_INT8, DTYPE("float16"), DTYPE("float16"), DTYPE("float16")},
        {WCAST_INT8, WCAST_INT8, "{\"transformers_weights\":\"model.safetensors.index.json\"}",
         "{}", "{}"},
    };
    begin();
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char meta[256];
        write_text(CONFIG, cases[i].before);
        publish(cases[i].weight, cases[i].bias, NULL);
        CHECK_OK(save(i % 2 ? "m" : "m/model.safetensors"));
        check_config(CONFIG, cases[i].in_folder);
        snprintf(meta, sizeof meta, "{\"config.json\":%s}", cases[i].before);
        write_text(CONFIG, "{\"old\":1}");
        publish(cases[i].weight, cases[i].bias, meta);
        CHECK_OK(save("m"));
        check_config(CONFIG, cases[i].if_own);
    }
    end();
}

TEST(a_configuration_that_is_right_is_not_touched_and_a_link_to_a_wrong_one_is_replaced) {
    static const char text[] = "{ \"dtype\":\t\"float32\", \"max\": Infinity}";
    begin();
    write_text("m/blob", text);
    CHECK_EQ(symlink("blob", CONFIG), 0);
    publish(WCAST_FLOAT32, WCAST_FLOAT32, NULL);
    CHECK_OK(save("m"));
    check_file_holds(CONFIG, text);
    publish(WCAST_FLOAT16, WCAST_FLOAT16, NULL);
    CHECK_OK(save("m"));
    check_config(CONFIG, "{\"dtype\":\"float16\",\"max\":1e999999}");
    check_file_holds("m/blob", text);
    end();
}

static void write_shard(void) {
    write_text(INDEX, "{\"weight_map\":{\"x\":\"" SHARD "\"}}");
    write_checkpoint("m/" SHARD, "null", "x");
}

TEST(the_path_of_the_index_stands_for_its_folder_and_other_json_is_refused) {
    begin();
    write_shard();
    write_text(CONFIG, "{}");
    publish(WCAST_FLOAT32, WCAST_FLOAT32, NULL);
    CHECK_FAILS(save(CONFIG), WCAST_ERR_INVALID, "a checkpoint is not JSON");
    CHECK_FAILS(save("m/model.safetensors.index.ema.json"), WCAST_ERR_INVALID, "not JSON");
    check_file_holds(CONFIG, "{}");
    CHECK_OK(save(INDEX));
    CHECK(first_name("m") == 'w' && !exists(INDEX) && !exists("m/" SHARD));
    end();
}

TEST(serve_finds_a_variants_index_and_the_file_that_the_configuration_names) {
    begin();
    write_shard();
    CHECK_EQ(rename(INDEX, "m/model.safetensors.index.ema.json"), 0);
    CHECK_EQ(first_name("m"), 'x');
    write_checkpoint("m/model.safetensors", "null", "y");
    write_checkpoint("m/named.safetensors", "null", "z");
    write_text(CONFIG, "{}");
    CHECK_EQ(first_name("m/model.safetensors.index.ema.json"), 'x');
    check_served("m/model.safetensors.index.ema.json", "{\"config.json\":{}}", NULL);
    CHECK_EQ(first_name("m"), 'y');
    write_text(CONFIG, "{\"transformers_weights\":\"named.safetensors\"}");
    CHECK_EQ(first_name("m"), 'z');
    write_text(CONFIG, "{\"transformers_weights\":\"../m/named.safetensors\"}");
    RUN(&command, 1, "serve", "policy", "m");
    CHECK_HAS(command.err, "are outside the folder");
    end();
}

TEST(serve_carries_a_folders_configuration_if_it_is_whole_and_fits) {
    begin();
    write_checkpoint("m/model.safetensors", "{\"by\":\"me\"}", "x");
    write_text(CONFIG, "{\n  \"a\": \"b Infinity\"\n}\n");
    write_text(GENERATION, "{}");
    check_served("m",
                 "{\"__metadata__\":{\"by\":\"me\"},\"config.json\":{\"a\":\"b Infinity\"},"
                 "\"generation_config.json\":{}}",
                 NULL);
    check_served("m/model.safetensors", "{\"__metadata__\":{\"by\":\"me\"}}", NULL);

    write_checkpoint("m/model.safetensors", "null", "x");
    write_text(CONFIG, "{");
    check_served("m", "{\"generation_config.json\":{}}",
                 "\"config.json\": m/config.json: it is not");
    char *large = NULL;
    CHECK(asprintf(&large, "{\"a\":\"%*s\"}", WCAST_MAX_META, "") > 0);
    write_text(CONFIG, large);
    free(large);
    check_served("m", "{\"generation_config.json\":{}}", "at most 64 KiB");
    write_checkpoint("m/model.safetensors", "{\"weightcast.meta\":\"[1]\"}", "x");
    check_served("m", "[1]", "has no place for it");
    end();
}

static void overtake(wcast_save_stage stage, const wcast_progress *progress __attribute__((unused)),
                     void *meta) {
    if (stage != WCAST_SAVE_SYNCING)
        return;
    publish(WCAST_FLOAT16, WCAST_FLOAT16, meta);
    CHECK_OK(save("m/"));
}

/* Another save begins and ends after this one has written its tensors. */
static wcast_status save_overtaken(const char *meta, const char *other_meta) {
    wcast_save_options options = WCAST_SAVE_OPTIONS_INIT;
    options.on_progress = overtake;
    options.context = (char *)other_meta;
    publish(WCAST_FLOAT32, WCAST_FLOAT32, meta);
    return wcast_save("learner", "m/", &options, NULL);
}

TEST(a_save_that_is_overtaken_by_another_leaves_no_mix) {
    begin();
    write_text(CONFIG, DTYPE("float32"));
    CHECK_OK(save_overtaken(NULL, NULL));
    check_config(CONFIG, DTYPE("float32"));
    remove_tree("m");
    CHECK_FAILS(save_overtaken(NULL, "{\"adapter_config.json\":{}}"), WCAST_ERR_REFUSED,
                "makes loaders read the folder's adapter");
    CHECK(!exists("m/model.safetensors"));
    end();
}

static int open_folder(void) {
    int folder = open("m", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    CHECK(folder >= 0);
    return folder;
}

static bool is_third_call(void *calls) {
    return ++*(int *)calls >= 3;
}

TEST(a_save_waits_while_the_folder_is_locked_and_can_be_interrupted_there) {
    begin();
    publish(WCAST_FLOAT32, WCAST_FLOAT32, NULL);
    int folder = open_folder(), calls = 0;
    CHECK_EQ(flock(folder, LOCK_EX), 0);
    wcast_set_interrupt_check(is_third_call, &calls);
    CHECK_FAILS(save("m"), WCAST_ERR_INTERRUPTED, "another process to unlock the folder");
    wcast_set_interrupt_check(NULL, NULL);
    CHECK(!exists("m/model.safetensors") && close(folder) == 0);
    CHECK_OK(save("m"));
    end();
}

/* The linker sends the library's renames and removals here. The process dies before one of them,
 * and must have had the folder's lock for each. */
static int steps_left = -1;

static void take_step(void) {
    if (steps_left >= 0) {
        int folder = open_folder();
        CHECK(flock(folder, LOCK_SH | LOCK_NB) != 0 && close(folder) == 0);
    }
    if (steps_left >= 0 && steps_left-- == 0)
        raise(SIGKILL);
}

int __real_renameat(int from, const char *old, int to, const char *new);
int __wrap_renameat(int from, const char *old, int to, const char *new);
int __wrap_renameat(int from, const char *old, int to, const char *new) {
    take_step();
    return __real_renameat(from, old, to, new);
}

int __real_unlink(const char *path);
int __wrap_unlink(const char *path);
int __wrap_unlink(const char *path) {
    take_step();
    return __real_unlink(path);
}

static void arm(wcast_save_stage stage, const wcast_progress *progress __attribute__((unused)),
                void *steps) {
    if (stage == WCAST_SAVE_SYNCING)
        steps_left = (int)*(long *)steps;
}

CHILD(save_for_some_steps) {
    enter_scratch();
    wcast_save_options options = WCAST_SAVE_OPTIONS_INIT;
    options.on_progress = arm;
    options.context = &argument;
    CHECK_OK(wcast_save("learner", "m", &options, NULL));
    steps_left = -1;
}

#define KEPT(name) "{\"dtype\":\"" name "\",\"mine\":1}"

TEST(a_save_killed_at_any_step_leaves_the_old_model_or_none_that_loads_and_the_next_mends_it) {
    begin();
    publish(WCAST_FLOAT32, WCAST_FLOAT32, "{\"generation_config.json\":{\"new\":1}}");
    long steps = 0;
    for (;; steps++) {
        remove_tree("m");
        begin();
        write_shard();
        write_text(CONFIG, KEPT("bfloat16"));
        write_text(GENERATION, "{}");
        int status = 0;
        pid_t child = SPAWN(save_for_some_steps, steps);
        CHECK_EQ(waitpid(child, &status, 0), child);
        if (status == 0)
            break;
        CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
        if (steps == 0) {
            check_file_holds(CONFIG, KEPT("bfloat16"));
            check_file_holds(GENERATION, "{}");
            CHECK_EQ(first_name("m"), 'x');
        } else {
            FILE *file = fopen(CONFIG, "r");
            CHECK(file && fgetc(file) == 'A' && fclose(file) == 0); /* and so it is not JSON */
            wc_config kept;
            CHECK_OK(wc_config_read(&kept, CONFIG));
            check_equal_text(kept.json, KEPT("bfloat16"));
            free(kept.json);
            start_serving(&server, "m");
            server.may_warn = true;
            stop_serving(&server);
            CHECK_HAS(server.err, "a save into the folder was cut short");
        }
        CHECK_OK(save("m"));
        check_config(CONFIG, KEPT("float32"));
        check_config(GENERATION, "{\"new\":1}");
        CHECK(first_name("m") == 'w' && !exists(INDEX) && !exists("m/" SHARD));
    }
    CHECK_EQ(steps, 6);
    end();
}
