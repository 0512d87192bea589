/* The doctor's check of NCCL: loading it, and relaying a small model to the first GPU or two. */
#include "cli/doctor/doctor.h"
#include "cli/support/model.h"
#include "cli/support/rank.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

#define TIMEOUT_NS (60 * WCAST_SECOND)

static bool await_mirror(cli_host_ranks *ranks, wcast_subscriber *subscriber) {
    for (int64_t started_ns = cli_now_ns(); cli_now_ns() - started_ns < TIMEOUT_NS;) {
        wcast_transport transport;
        wcast_version version;
        if (!cli_host_ranks_watch(ranks, 0) || !cli_may_go_on() ||
            !cli_ok(wcast_subscriber_transport(subscriber, &transport)) ||
            !cli_ok(wcast_subscriber_version(subscriber, &version)))
            return false;
        if (transport.route == WCAST_ROUTE_CUDA_MIRROR && version.number != 0)
            return true;
    }
    return cli_fail("no version reached the mirror in %s", cli_duration(TIMEOUT_NS).text);
}

/* The slots are in host memory, so that a subscriber's way to the mirror is its only use of IPC. */
static bool relay_model(cli_model *model, wcast_publisher **publisher, cli_host_ranks *ranks,
                        wcast_subscriber **subscriber) {
    cli_rank rank = CLI_RANK_INIT;
    rank.on_trial = true;
    cli_trial_name(rank.name);
    wcast_publisher_options learner = WCAST_PUBLISHER_OPTIONS_INIT;
    learner.memory = WCAST_HOST;
    wcast_subscriber_options actor = WCAST_SUBSCRIBER_OPTIONS_INIT;
    actor.device = ranks->devices[ranks->count - 1];
    return cli_model_set(model, 1) &&
           cli_ok(wcast_publisher_create(rank.name, model->tensors, model->count, &learner,
                                         publisher)) &&
           cli_ok(wcast_publisher_publish(*publisher, model->tensors, model->count, NULL, NULL)) &&
           cli_ok(wcast_publisher_flush(*publisher, TIMEOUT_NS)) && cli_model_set(model, 2) &&
           cli_host_ranks_start(ranks, &rank) &&
           cli_ok(wcast_subscriber_open(rank.name, &actor, subscriber)) &&
           await_mirror(ranks, *subscriber) &&
           cli_ok(wcast_subscriber_pull(*subscriber, model->tensors, model->count, NULL, NULL)) &&
           cli_ok(wcast_subscriber_flush(*subscriber, TIMEOUT_NS)) && cli_model_check(model, 1);
}

static bool run_probe(char **words __attribute__((unused))) {
    cli_host_ranks ranks = {.devices = {WCAST_CUDA(0), WCAST_CUDA(1)}};
    if (!cli_receive(&ranks.count, sizeof ranks.count))
        return false;
    cli_model model;
    wcast_publisher *publisher = NULL;
    wcast_subscriber *subscriber = NULL;
    bool ok = cli_model_open(&model, "", 8, ranks.devices[ranks.count - 1]) &&
              relay_model(&model, &publisher, &ranks, &subscriber);
    ok = cli_still_ok(ok, wcast_subscriber_close(subscriber));
    cli_host_ranks_stop(&ranks);
    ok = cli_still_ok(ok, wcast_publisher_close(publisher));
    cli_model_close(&model);
    return ok;
}

const cli_command cli_relay_probe_command = {"_relay_probe", NULL, run_probe};

static void check_relay(cli_doctor *doctor) {
    int ranks = doctor->gpus >= 2 ? 2 : 1;
    cli_child child = {0};
    if (cli_child_start(&child, &cli_relay_probe_command, &ranks, sizeof ranks) &&
        cli_child_join(&child, 2 * TIMEOUT_NS))
        cli_doctor_report(doctor, CLI_WORKS, "relay",
                          ranks == 2 ? "cuda:1 got every byte from cuda:0 by NCCL"
                                     : "cuda:0 got every byte from an NCCL relay of one rank",
                          NULL);
    else /* a warning, since actors on other GPUs also have slower routes */
        cli_doctor_report(doctor, CLI_WARNING, "relay", cli_error(),
                          "mend any check above first; then NCCL_DEBUG=INFO shows what NCCL tried, "
                          "and NCCL_SOCKET_IFNAME picks its interface");
    cli_child_stop(&child);
}

void cli_check_nccl(cli_doctor *doctor) {
    int version = 0;
    if (!cli_ok(wcast_nccl_version(&version))) {
        cli_doctor_report(doctor, CLI_ABSENT, "NCCL", cli_error(),
                          "only relays on GPUs need it; weightcast.Relay also works over Gloo");
        return;
    }
    char detail[32];
    snprintf(detail, sizeof detail, "%d.%d.%d", version / 10000, version / 100 % 100,
             version % 100);
    cli_doctor_report(doctor, CLI_WORKS, "NCCL", detail, NULL);
    if (doctor->lacks_ipc)
        cli_doctor_report(doctor, CLI_WARNING, "relay", "actors need CUDA IPC to read its mirrors",
                          "mend the checks above");
    else if (doctor->gpus > 0)
        check_relay(doctor);
}
