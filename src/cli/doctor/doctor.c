/* weightcast doctor: tries each way that weights can travel on this machine. */
#include "cli/doctor/doctor.h"

#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

#include "cli/support/arguments.h"
#include "cli/support/stop.h"
#include "cli/support/text.h"
#include "remote/store/curl_api.h"

/* Less than three slots of GPT-2. Containers often get 64 MiB. */
#define LITTLE_ROOM_BYTES 1.5e9

void cli_doctor_report(cli_doctor *doctor, cli_verdict verdict, const char *check,
                       const char *detail, const char *remedy) {
    static const char *const names[] = {"ok", "absent", "warning", "failed"};
    if (!cli_may_go_on())
        return;
    doctor->failures += verdict == CLI_FAILED;
    if (doctor->json) {
        wc_json_open(doctor->json, NULL, '{');
        wc_json_put_text(doctor->json, "check", check);
        wc_json_put_text(doctor->json, "verdict", names[verdict]);
        wc_json_put_text(doctor->json, "detail", detail);
        wc_json_put_text(doctor->json, "remedy", remedy);
        wc_json_close(doctor->json, '}');
        return;
    }
    cli_print(stdout, "%-9s%-18s %s\n", names[verdict], check, detail);
    if (remedy)
        cli_print(stdout, "%28sRemedy: %s\n", "", remedy);
    fflush(stdout);
}

static void check_host(cli_doctor *doctor) {
    char detail[128];
    snprintf(detail, sizeof detail, "%s, up to %u thread%s", wcast_host_isa(), wcast_threads(),
             cli_plural(wcast_threads()));
    cli_doctor_report(doctor, CLI_WORKS, "host kernels", detail, NULL);
}

static void check_room(cli_doctor *doctor) {
    const char *folder = getenv("WEIGHTCAST_DIR");
    folder = folder && *folder ? folder : "/dev/shm";
    struct statfs space;
    if (statfs(folder, &space) != 0)
        return; /* the check of shared memory has said why */
    double free_bytes = (double)space.f_bavail * (double)space.f_bsize;
    bool is_memory = space.f_type == TMPFS_MAGIC || space.f_type == RAMFS_MAGIC;
    const char *remedy = NULL;
    if (!is_memory)
        remedy = "point WEIGHTCAST_DIR at a tmpfs, or each version is also written to the disk";
    else if (space.f_blocks > 0 && free_bytes < LITTLE_ROOM_BYTES)
        remedy = "a channel needs about three times its model: use docker run --shm-size, mount -o "
                 "remount,size=, or WEIGHTCAST_DIR on a larger tmpfs";
    char detail[PATH_MAX + 64];
    snprintf(detail, sizeof detail, "%s free in %s%s",
             space.f_blocks ? cli_bytes(free_bytes).text : "all memory", folder,
             is_memory ? "" : ", which is no tmpfs");
    cli_doctor_report(doctor, remedy ? CLI_WARNING : CLI_WORKS, "room", detail, remedy);
}

/* A way for weights to take between two processes, and what to say of it. */
typedef struct route_check {
    wcast_route route;
    const char *works, *remedy;
} route_check;

static const route_check shared_memory = {
    WCAST_ROUTE_HOST, "another process read every byte",
    "point WEIGHTCAST_DIR at a writable tmpfs with free space, the same for every process"};
static const route_check ipc = {
    WCAST_ROUTE_CUDA, "another process read every byte by CUDA IPC",
    "keep learner and actors in one container, or share its IPC and PID namespaces. Tegra, "
    "separate "
    "MIG instances and some WSL2 drivers lack CUDA IPC: keep the slots in host memory there"};
static const route_check peer = {
    WCAST_ROUTE_CUDA_PEER, "another process read every byte by peer access",
    "put actors on GPUs that `nvidia-smi topo -p2p r` shows as peers of the learner's"};
static const route_check mirror = {WCAST_ROUTE_HOST_MIRROR,
                                   "a CPU process read every byte from the host mirror",
                                   "leave room in shared memory for the mirror's slots"};

static void check_route(cli_doctor *doctor, const char *check, cli_probe probe,
                        const route_check *expected) {
    cli_route route;
    char detail[CLI_ERROR_SIZE];
    if (!cli_probe_run(probe, &route)) {
        cli_doctor_report(doctor, CLI_FAILED, check, cli_error(), expected->remedy);
    } else if (route.route != expected->route) {
        snprintf(detail, sizeof detail, "works only by the slower %s: %s",
                 wcast_route_name(route.route), route.reason);
        cli_doctor_report(doctor, CLI_WARNING, check, detail, expected->remedy);
    } else {
        cli_doctor_report(doctor, CLI_WORKS, check, expected->works, NULL);
        return;
    }
    doctor->lacks_ipc |= expected == &ipc;
}

static void check_shared_memory(cli_doctor *doctor) {
    check_route(doctor, "shared memory", (cli_probe){WCAST_HOST, WCAST_HOST, false},
                &shared_memory);
}

static void check_cuda(cli_doctor *doctor) {
    if (!cli_ok(wcast_gpu_count(&doctor->gpus))) {
        cli_doctor_report(
            doctor, CLI_ABSENT, "CUDA", cli_error(),
            "none is needed for the host back end. GPUs need a build with nvcc, and a "
            "driver as new as its CUDA (see nvidia-smi)");
        return;
    }
    char detail[32];
    snprintf(detail, sizeof detail, "%d GPU%s", doctor->gpus, cli_plural((size_t)doctor->gpus));
    cli_doctor_report(doctor, CLI_WORKS, "CUDA", detail, NULL);
}

static bool check_kernels(cli_doctor *doctor, wcast_device device) {
    wcast_gpu_info gpu;
    if (!cli_ok(wcast_gpu_describe(device, &gpu)) ||
        !cli_probe_run((cli_probe){device, device, true}, &(cli_route){0})) {
        cli_doctor_report(doctor, CLI_FAILED, cli_device(device).text, cli_error(),
                          "see in nvidia-smi that it has free memory and is not in exclusive mode, "
                          "or hide it with CUDA_VISIBLE_DEVICES");
        return false;
    }
    char detail[512];
    snprintf(detail, sizeof detail, "%s (%s) published and pulled", gpu.name, gpu.uuid);
    cli_doctor_report(doctor, CLI_WORKS, cli_device(device).text, detail, NULL);
    return true;
}

/* From a learner on that GPU to an actor on the CPU and on each GPU. */
static void check_readers(cli_doctor *doctor, wcast_device learner) {
    for (wcast_device actor = WCAST_HOST; actor < WCAST_CUDA(doctor->gpus) && cli_may_go_on();
         actor++) {
        char check[80];
        snprintf(check, sizeof check, "%s to %s", cli_device(learner).text, cli_device(actor).text);
        check_route(doctor, check, (cli_probe){learner, actor, false},
                    actor == WCAST_HOST ? &mirror
                    : actor == learner  ? &ipc
                                        : &peer);
    }
}

/* From host slots to an actor on that GPU. The transport's reason names any fallback. */
static void check_pinning(cli_doctor *doctor, wcast_device actor) {
    const char *remedy = "keep WEIGHTCAST_DIR on a tmpfs, and let the container lock memory "
                         "(docker run --ulimit memlock=-1)";
    char check[80];
    cli_route route;
    snprintf(check, sizeof check, "host to %s", cli_device(actor).text);
    if (!cli_probe_run((cli_probe){WCAST_HOST, actor, false}, &route))
        cli_doctor_report(doctor, CLI_FAILED, check, cli_error(), remedy);
    else if (strstr(route.reason, "cannot be pinned"))
        cli_doctor_report(doctor, CLI_WARNING, check, route.reason, remedy);
    else if (strstr(route.reason, "pinned as writable"))
        cli_doctor_report(doctor, CLI_WORKS, check, route.reason, NULL);
    else
        cli_doctor_report(doctor, CLI_WORKS, check, "the GPU read every byte from pinned slots",
                          NULL);
}

static void check_gpus(cli_doctor *doctor) {
    for (int ordinal = 0; ordinal < doctor->gpus && cli_may_go_on(); ordinal++) {
        if (!check_kernels(doctor, WCAST_CUDA(ordinal)))
            continue;
        check_readers(doctor, WCAST_CUDA(ordinal));
        check_pinning(doctor, WCAST_CUDA(ordinal));
    }
}

static void check_curl(cli_doctor *doctor) {
    if (cli_ok(wc_curl_load()))
        cli_doctor_report(doctor, CLI_WORKS, "libcurl", wc_curl_loaded_release()->text, NULL);
    else
        cli_doctor_report(doctor, CLI_ABSENT, "libcurl", cli_error(),
                          "only remotes over HTTP and S3 need it; a remote in a folder does not");
}

static void (*const checks[])(cli_doctor *) = {
    check_host, check_shared_memory, check_room, check_curl, check_cuda, check_gpus, cli_check_nccl,
};

static bool run_doctor(char **words) {
    bool as_json = false;
    CLI_PARSE(&cli_doctor_command, words, cli_json_flag(&as_json));
    wc_json_writer json = {.out = stdout};
    cli_doctor doctor = {.json = as_json ? &json : NULL};
    if (as_json) {
        wc_json_open(&json, NULL, '{');
        wc_json_put_text(&json, "release", wcast_release());
        wc_json_open(&json, "checks", '[');
    }
    for (size_t i = 0; i < sizeof checks / sizeof *checks && cli_may_go_on(); i++)
        checks[i](&doctor);
    if (as_json) {
        wc_json_close(&json, ']');
        wc_json_put_bool(&json, "ok", doctor.failures == 0 && cli_may_go_on());
        wc_json_close(&json, '}');
    }
    return cli_may_go_on() &&
           (doctor.failures == 0 ||
            cli_fail("%d check%s failed", doctor.failures, cli_plural((size_t)doctor.failures)));
}

const cli_command cli_doctor_command = {
    "doctor", "Try what this machine can do, and say how to mend the rest", run_doctor};
