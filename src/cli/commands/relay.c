/* weightcast relay: mirrors a channel to this host's other GPUs, or is one rank among hosts. */
#include <stdlib.h>
#include <string.h>
#include <weightcast/gpu.h>

#include "cli/support/arguments.h"
#include "cli/support/rank.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"

static bool has_device(const cli_host_ranks *ranks, wcast_device device) {
    for (int i = 0; i < ranks->count; i++)
        if (ranks->devices[i] == device)
            return true;
    return false;
}

static bool parse_devices(const cli_argument *argument, const char *text) {
    cli_host_ranks *ranks = argument->target;
    ranks->count = 0;
    for (char *end = NULL;; text = end + 1) {
        long ordinal = strtol(text, &end, 10);
        if (end == text || (*end != ',' && *end != '\0') || ordinal < 0 || ordinal > INT16_MAX ||
            ranks->count == CLI_MAX_GPUS || has_device(ranks, WCAST_CUDA((int)ordinal)))
            return cli_fail("up to %d different GPU numbers, such as 1,2,3", CLI_MAX_GPUS);
        ranks->devices[ranks->count++] = WCAST_CUDA((int)ordinal);
        if (*end == '\0')
            return true;
    }
}

/* Rank 0 works on the GPU that has the slots, or on the first one named if they are on the host. */
static void put_first(cli_host_ranks *ranks, wcast_device source) {
    if (source == WCAST_HOST)
        return;
    int at = 0;
    while (at < ranks->count && ranks->devices[at] != source)
        at++;
    ranks->count += at == ranks->count;
    memmove(ranks->devices + 1, ranks->devices, (size_t)at * sizeof *ranks->devices);
    ranks->devices[0] = source;
}

static bool relay_on_host(cli_host_ranks *ranks, const cli_rank *pattern) {
    for (int i = 0; i < ranks->count; i++)
        if (!cli_ok(wcast_gpu_describe(ranks->devices[i], &(wcast_gpu_info){0})))
            return false;
    if (!cli_ok(wcast_nccl_version(&(int){0})))
        return false;
    wcast_device source = WCAST_HOST;
    wcast_status status = wcast_relay_locate(pattern->name, WCAST_FOREVER, &source);
    if (status != WCAST_OK)
        return status == WCAST_ERR_INTERRUPTED || cli_ok(status);
    put_first(ranks, source);
    bool ok = cli_host_ranks_start(ranks, pattern) && cli_host_ranks_watch(ranks, WCAST_FOREVER);
    cli_host_ranks_stop(ranks);
    return ok;
}

static bool relay_as_rank(cli_rank *rank, const cli_host_ranks *named) {
    int32_t local = 0;
    int gpus = 0;
    if (!cli_ok(wcast_launcher_ranks(&rank->rank, &rank->rank_count, &local)) ||
        !cli_ok(wcast_gpu_count(&gpus)))
        return false;
    if (named->count > 1 && local >= named->count)
        return cli_fail("--devices names %d GPUs, and this is local rank %d", named->count, local);
    if (named->count > 0)
        rank->options.device = named->devices[named->count > 1 ? local : 0];
    else /* a launcher may show each rank only its own GPU */
        rank->options.device = WCAST_CUDA(gpus > 1 ? local : 0);
    return cli_rank_run(rank);
}

static bool relay(char **words) {
    cli_rank rank = CLI_RANK_INIT;
    cli_host_ranks ranks = {0};
    const char *name = NULL, *id_file = NULL;
    long slots = 0;
    CLI_PARSE(
        &cli_relay_command, words, cli_text("NAME", NULL, &name, "the channel to mirror"),
        (cli_argument){"--devices", "LIST", "this host's GPUs that get a mirror, such as 1,2,3",
                       parse_devices, &ranks, 0, 0},
        cli_text("--id-file", "FILE", &id_file,
                 "be one rank of torchrun's, srun's or mpirun's; all hosts must see FILE"),
        cli_number("--slots", &slots, 1, WCAST_MAX_SLOTS, "of each mirror (as the channel has)"),
        cli_seconds("--timeout", &rank.options.timeout_ns, "until a silent rank is given up (60)"),
        cli_seconds("--interval", &rank.pause_ns, "between looks, on several hosts (0.01)"),
        cli_json_flag(&rank.as_json));
    if (!((id_file || ranks.count > 0 || cli_fail("give --devices, or --id-file across hosts")) &&
          (!id_file || (*id_file && strlen(id_file) < PATH_MAX) ||
           cli_fail("--id-file takes a path")) &&
          (rank.options.timeout_ns != 0 || cli_fail("--timeout must be above 0")) &&
          (rank.pause_ns >= 0 || cli_fail("--interval must be finite"))))
        cli_exit_usage(&cli_relay_command);
    rank.options.slots = (uint32_t)slots;
    snprintf(rank.name, sizeof rank.name, "%s", name);
    snprintf(rank.id_file, sizeof rank.id_file, "%s", id_file ? id_file : "");
    return id_file ? relay_as_rank(&rank, &ranks) : relay_on_host(&ranks, &rank);
}

const cli_command cli_relay_command = {"relay", "Mirror a channel to other GPUs or hosts", relay};
