/* weightcast demo: places a trial's learner and actors, runs it and reports. */
#include <string.h>

#include "base/json_writer.h"
#include "cli/support/arguments.h"
#include "cli/support/text.h"
#include "cli/support/trial.h"

enum { MAX_ACTORS = 256, MAX_VERSIONS = 100000, WIDTH = 256 };

typedef struct demo {
    cli_trial trial;
    const char *path;
    char why[1024]; /* this back end */
} demo;

/* With GPUs, the actors take them in turn from the learner's on, and the last is on the CPU. */
static bool choose_devices(demo *self) {
    cli_trial *trial = &self->trial;
    int gpus = 0;
    if (trial->device != WCAST_HOST && !cli_ok(wcast_gpu_count(&gpus))) {
        if (trial->device != WCAST_DEVICE_AUTO)
            return false;
        snprintf(self->why, sizeof self->why, "%s", cli_error());
        trial->device = WCAST_HOST;
    }
    if (trial->device == WCAST_HOST)
        return true;
    if (trial->device == WCAST_DEVICE_AUTO)
        trial->device = WCAST_CUDA(0);
    wcast_gpu_info gpu;
    if (!cli_ok(wcast_gpu_describe(trial->device, &gpu)))
        return false;
    snprintf(self->why, sizeof self->why, "%s, of %d GPU%s", gpu.name, gpus,
             cli_plural((size_t)gpus));
    long on_gpus = trial->actor_count > 1 ? trial->actor_count - 1 : 1;
    for (int i = 0; i < on_gpus; i++)
        trial->actors[i].device = WCAST_CUDA((WCAST_CUDA_ORDINAL(trial->device) + i) % gpus);
    return true;
}

static const char *back_end(const cli_trial *trial) {
    return trial->device == WCAST_HOST ? "host" : "cuda";
}

static double bytes_per_second(const cli_trial *trial, cli_timing copy) {
    return (double)trial->size_bytes * WCAST_SECOND / (double)copy.median_ns;
}

static void print_copy(const cli_trial *trial, const char *who, wcast_device device,
                       const char *route, cli_timing copy) {
    printf("%-11s%-9s%-13s%9s%10s/s", who, cli_device(device).text, route,
           cli_duration((double)copy.median_ns).text,
           cli_bytes(bytes_per_second(trial, copy)).text);
}

static void print_table(const cli_trial *trial) {
    printf("\n%-11s%-9s%-13s%9s%12s%10s%10s\n", "", "tensors", "route", "copy", "bandwidth",
           "latency", "worst");
    print_copy(trial, "learner", trial->device, "", trial->publish);
    putchar('\n');
    for (long i = 0; i < trial->actor_count; i++) {
        const cli_trial_actor *actor = &trial->actors[i];
        char who[32];
        snprintf(who, sizeof who, "actor %ld", i);
        print_copy(trial, who, actor->device, wcast_route_name(actor->transport.route),
                   actor->pull);
        printf("%10s%10s\n", cli_duration((double)actor->latency.median_ns).text,
               cli_duration((double)actor->latency.worst_ns).text);
    }
    puts("\nMedians. Latency runs from the start of a publish until the actor holds that version.");
}

static void print_text(const demo *self) {
    const cli_trial *trial = &self->trial;
    cli_print(stdout, "model      %s: %zu tensor%s, %s\n",
              self->path ? self->path : "a made-up transformer", trial->count,
              cli_plural(trial->count), cli_bytes((double)trial->size_bytes).text);
    cli_print(stdout, "back end   %s (%s)\n", back_end(trial), self->why);
    printf("host copy  %s, up to %u thread%s\n", wcast_host_isa(), wcast_threads(),
           cli_plural(wcast_threads()));
    print_table(trial);
    for (long i = 0; i < trial->actor_count; i++)
        if (trial->actors[i].transport.route == WCAST_ROUTE_HOST_MIRROR)
            cli_print(stdout, "Actor %ld reads a mirror: %s\n", i,
                      trial->actors[i].transport.reason);
    printf("Every byte of %ld version%s was right in %ld actor%s.\n", trial->config.versions,
           cli_plural((size_t)trial->config.versions), trial->actor_count,
           cli_plural((size_t)trial->actor_count));
}

static void put_timing(wc_json_writer *json, const char *key, cli_timing timing) {
    wc_json_open(json, key, '{');
    wc_json_put_int(json, "median_ns", timing.median_ns);
    wc_json_put_int(json, "worst_ns", timing.worst_ns);
    wc_json_close(json, '}');
}

static void put_copy(wc_json_writer *json, const cli_trial *trial, wcast_device device,
                     cli_timing copy) {
    wc_json_put_text(json, "device", cli_device(device).text);
    put_timing(json, "copy", copy);
    wc_json_put_real(json, "bytes_per_second", bytes_per_second(trial, copy));
}

static void print_json(const demo *self) {
    const cli_trial *trial = &self->trial;
    wc_json_writer json = {.out = stdout};
    wc_json_open(&json, NULL, '{');
    wc_json_put_text(&json, "file", self->path);
    wc_json_put_uint(&json, "tensors", trial->count);
    wc_json_put_uint(&json, "size_bytes", trial->size_bytes);
    wc_json_put_int(&json, "versions", trial->config.versions);
    wc_json_put_text(&json, "back_end", back_end(trial));
    wc_json_put_text(&json, "reason", self->why);
    wc_json_put_text(&json, "host_isa", wcast_host_isa());
    wc_json_put_uint(&json, "threads", wcast_threads());
    wc_json_open(&json, "learner", '{');
    put_copy(&json, trial, trial->device, trial->publish);
    wc_json_close(&json, '}');
    wc_json_open(&json, "actors", '[');
    for (const cli_trial_actor *actor = trial->actors; actor < trial->actors + trial->actor_count;
         actor++) {
        wc_json_open(&json, NULL, '{');
        put_copy(&json, trial, actor->device, actor->pull);
        put_timing(&json, "latency", actor->latency);
        wc_json_put_text(&json, "route", wcast_route_name(actor->transport.route));
        wc_json_put_text(&json, "reason", actor->transport.reason);
        wc_json_close(&json, '}');
    }
    wc_json_close(&json, ']');
    wc_json_close(&json, '}');
}

static bool run_demo(char **words) {
    static cli_trial_actor actors[MAX_ACTORS];
    demo self = {.why = "as asked"};
    cli_trial *trial = &self.trial;
    *trial =
        (cli_trial){.config = {.width = WIDTH, .versions = 20, .timeout_ns = 600 * WCAST_SECOND},
                    .device = WCAST_DEVICE_AUTO,
                    .actors = actors,
                    .actor_count = 3};
    bool as_json = false;
    CLI_PARSE(&cli_demo_command, words,
              cli_text("[PATH]", NULL, &self.path,
                       "a .safetensors file or a model's folder; by default a made-up model"),
              cli_number("--actors", &trial->actor_count, 1, MAX_ACTORS, "actor processes (3)"),
              cli_number("--versions", &trial->config.versions, 1, MAX_VERSIONS,
                         "versions to publish (20)"),
              cli_device_option("--memory", &trial->device,
                                "host, cuda, cuda:N, or auto: a GPU if there is one (auto)"),
              cli_json_flag(&as_json));
    if (self.path && (!*self.path || strlen(self.path) >= sizeof trial->config.path))
        return cli_fail("the file's path is %s", *self.path ? "too long" : "empty");
    snprintf(trial->config.path, sizeof trial->config.path, "%s", self.path ? self.path : "");
    if (!choose_devices(&self) || !cli_trial_run(trial))
        return false;
    (as_json ? print_json : print_text)(&self);
    return true;
}

const cli_command cli_demo_command = {
    "demo", "Run a learner and actors, check every byte and time it", run_demo};
