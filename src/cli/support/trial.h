/* A trial is the small job that `demo` and `doctor` run. This process is the learner, and actor
 * processes check every byte of every version. They move in step, so that no one's checking
 * disturbs another's timing. */
#ifndef CLI_TRIAL_H
#define CLI_TRIAL_H

#include <limits.h>
#include <weightcast/weightcast.h>

/* What a learner and its actors agree on. */
typedef struct cli_trial_config {
    char path[PATH_MAX]; /* with `width`, as cli_model_open takes them */
    int width;
    long versions;
    int64_t timeout_ns; /* for any one step */
} cli_trial_config;

typedef struct cli_timing {
    int64_t median_ns, worst_ns;
} cli_timing;

typedef struct cli_route {
    wcast_route route;
    char reason[1024];
} cli_route;

typedef struct cli_trial_actor {
    wcast_device device; /* given; the rest is found */
    cli_route transport;
    cli_timing pull;
    cli_timing latency; /* from the start of a publish until the actor holds that version */
} cli_trial_actor;

typedef struct cli_trial {
    cli_trial_config config;
    wcast_device device; /* of the learner's tensors and of the slots */
    cli_trial_actor *actors;
    long actor_count;

    size_t count, size_bytes; /* of the model's tensors; found, as is the rest */
    cli_timing publish;       /* until the version is visible */
} cli_trial;

bool cli_trial_run(cli_trial *trial);

/* A channel's name that no other process chooses. */
enum { CLI_TRIAL_NAME_SIZE = 48 };
void cli_trial_name(char name[CLI_TRIAL_NAME_SIZE]);

/* The messages. An actor gets a job and answers with its cli_route. For each version it sends its
 * times, is told the version's number, and sends that back once every byte has proved right. */
typedef struct cli_actor_job {
    cli_trial_config config;
    char channel[CLI_TRIAL_NAME_SIZE];
    wcast_device device;
} cli_actor_job;

typedef struct cli_actor_times {
    int64_t woken_ns, pulled_ns;
} cli_actor_times;

#endif
