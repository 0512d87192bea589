/* Times publish and pull on the first GPU beside one device-to-device copy of the same memory.
 * Further rows have the copy kernel alone in a few launch shapes, channels_last weights, and slots
 * in host memory beside copies to and from pinned memory.
 *
 *   gpu_bench copy ROUNDS MODEL...   the timings
 *   gpu_bench shapes MODEL...        the tensors, for ways.py
 *   gpu_bench hardware               the GPUs */
#include "kernels/cuda/copy.h"
#include "gpu_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

/* More than any GPU's cache, and long enough to fill that the host gets ahead of the GPU. */
#define SCRATCH_BYTES ((size_t)512 << 20)

enum { MAX_CONTENDERS = 10, MAX_BUS_ROUNDS = 11 /* each may take a tenth of a second */ };

typedef struct stopwatch {
    cudaEvent_t start, end;
    void *scratch;
    size_t scratch_bytes;
} stopwatch;

static stopwatch stopwatch_create(void) {
    stopwatch watch = {.scratch_bytes = is_simulated() ? 256 : SCRATCH_BYTES};
    must_cuda(cudaEventCreate(&watch.start));
    must_cuda(cudaEventCreate(&watch.end));
    must_cuda(cudaMalloc(&watch.scratch, watch.scratch_bytes));
    return watch;
}

static void stopwatch_free(const stopwatch *watch) {
    must_cuda(cudaEventDestroy(watch->start));
    must_cuda(cudaEventDestroy(watch->end));
    must_cuda(cudaFree(watch->scratch));
}

/* A model on the GPU, and all that its contenders use. */
typedef struct bench {
    const char *model_name;
    int rounds;
    stopwatch watch;
    gpu_rig rig;
    channel channel;
    wc_copy table; /* from the learner's tensors straight to the actor's */
    void *pinned;
} bench;

typedef struct contender {
    char name[80];
    void (*action)(bench *b, const struct contender *self);
    int baseline;          /* the contender whose speed counts as 1 */
    int first, last;       /* the contenders that together bring the weights to the actor */
    wc_launch_shape shape; /* for `launch` */
} contender;

static void settle(const channel *c) {
    must(wcast_publisher_flush(c->publisher, WCAST_FOREVER));
    must(wcast_subscriber_flush(c->subscriber, WCAST_FOREVER));
}

#define ACTION(name) static void name(bench *b, const contender *self __attribute__((unused)))

ACTION(publish) {
    channel_publish(&b->channel);
}

ACTION(pull) {
    channel_pull(&b->channel);
}

ACTION(launch) {
    must_cuda((cudaError_t)wc_cuda_copy(&b->table, &self->shape, NULL));
}

static void copy_block(const bench *b, void *to, const void *from) {
    must_cuda(cudaMemcpyAsync(to, from, b->rig.gpu.block_bytes, cudaMemcpyDefault, NULL));
}

ACTION(copy_flat) {
    copy_block(b, b->rig.gpu.actor_block, b->rig.gpu.learner_block);
}

ACTION(copy_to_host) {
    copy_block(b, b->pinned, b->rig.gpu.learner_block);
}

ACTION(copy_from_host) {
    copy_block(b, b->rig.gpu.actor_block, b->pinned);
}

/* The GPU's own seconds, from a cold cache. The action is queued while the scratch is being
 * filled, so the host's share does not count. */
static double time_on_gpu(bench *b, const contender *who) {
    const stopwatch *watch = &b->watch;
    float milliseconds = 0;
    must_cuda(cudaMemsetAsync(watch->scratch, 0, watch->scratch_bytes, NULL));
    must_cuda(cudaEventRecord(watch->start, NULL));
    who->action(b, who);
    must_cuda(cudaEventRecord(watch->end, NULL));
    must_cuda(cudaEventSynchronize(watch->end));
    must_cuda(cudaEventElapsedTime(&milliseconds, watch->start, watch->end));
    settle(&b->channel);
    return milliseconds * 1e-3;
}

/* The calling thread's seconds. The completion thread is idle before each, as between training
 * steps, so waking it counts. */
static double time_on_thread(bench *b, const contender *who) {
    double start = now_seconds();
    who->action(b, who);
    double seconds = now_seconds() - start;
    must_cuda(cudaStreamSynchronize(NULL));
    settle(&b->channel);
    return seconds;
}

static size_t count_wrong(bench *b, const contender *all, const contender *who) {
    gpu_rig_renew(&b->rig);
    for (int i = who->first; i <= who->last; i++)
        time_on_thread(b, &all[i]);
    return gpu_rig_count_wrong(&b->rig);
}

/* They take turns in the given order, since a pull copies only if a publish came before it. The
 * first `unlisted` get no row. */
static void race(bench *b, const contender *all, int count, int unlisted, int rounds) {
    series on_gpu[MAX_CONTENDERS] = {0}, on_thread[MAX_CONTENDERS] = {0};
    for (int round = is_simulated() ? 0 : -3; round < rounds; round++) {
        for (int i = 0; i < count; i++) {
            double seconds = time_on_gpu(b, &all[i]);
            if (round >= 0)
                series_add(&on_gpu[i], seconds);
        }
        for (int i = 0; i < count && round >= 0; i++)
            series_add(&on_thread[i], time_on_thread(b, &all[i]));
    }
    size_t wrong = 0;
    for (int i = unlisted; i < count; i++) {
        if (i == unlisted || all[i].first != all[i - 1].first)
            wrong = count_wrong(b, all, &all[i]);
        put_row("copies",
                "\"model\":\"%s\",\"what\":\"%s\",\"gpu_us\":%.3f,\"gb_per_s\":%.1f,\"speed\":%.4f,"
                "\"thread_us\":%.3f,\"thread_p99_us\":%.3f,\"wrong\":%zu",
                b->model_name, all[i].name, series_median(&on_gpu[i]) * 1e6,
                (double)b->rig.gpu.model.size_bytes / series_median(&on_gpu[i]) * 1e-9,
                median_ratio(&on_gpu[all[i].baseline], &on_gpu[i]),
                series_median(&on_thread[i]) * 1e6, series_percentile(&on_thread[i], 99) * 1e6,
                wrong);
    }
}

static const contender flat = {.name = "device-to-device copy", .action = copy_flat};

static void race_channel(bench *b) {
    contender all[] = {flat, {"publish", publish, 0, 1, 2, {0}}, {"pull", pull, 0, 1, 2, {0}}};
    race(b, all, 3, 0, b->rounds);
}

static void race_channels_last(bench *b) {
    contender all[] = {flat,
                       {"publish, channels_last", publish, 0, 1, 2, {0}},
                       {"pull, channels_last", pull, 0, 1, 2, {0}}};
    race(b, all, 3, 1, b->rounds);
}

static void race_host_slots(bench *b) {
    contender all[] = {{"copy to pinned memory", copy_to_host, 0, 0, 1, {0}},
                       {"copy from pinned memory", copy_from_host, 1, 0, 1, {0}},
                       {"publish, host slots", publish, 0, 2, 3, {0}},
                       {"pull, host slots", pull, 1, 2, 3, {0}}};
    must_cuda(cudaMallocHost(&b->pinned, b->rig.gpu.block_bytes));
    race(b, all, 4, 0, b->rounds < MAX_BUS_ROUNDS ? b->rounds : MAX_BUS_ROUNDS);
    must_cuda(cudaFreeHost(b->pinned));
}

/* Returns the ops, which are in the GPU's memory. */
static void *upload_table(const rig *r, wc_copy *table) {
    wc_op *ops = calloc(r->model.count, sizeof *ops);
    must_system(ops, "calloc");
    *table = (wc_copy){.op_count = r->model.count, .kind = WC_OP_PLAIN};
    for (size_t i = 0; i < r->model.count; i++) {
        ops[i] = (wc_op){.start = table->end,
                         .count = wcast_tensor_size(&r->learner[i]),
                         .src = (uintptr_t)r->learner[i].data,
                         .dst = (uintptr_t)r->actor[i].data,
                         .src_dtype = WCAST_UINT8,
                         .dst_dtype = WCAST_UINT8,
                         .src_size = 1,
                         .dst_size = 1};
        table->end += wc_op_work(&ops[i]);
    }
    void *uploaded;
    must_cuda(cudaMalloc(&uploaded, r->model.count * sizeof *ops));
    must_cuda(cudaMemcpy(uploaded, ops, r->model.count * sizeof *ops, cudaMemcpyHostToDevice));
    free(ops);
    table->ops = uploaded;
    return uploaded;
}

/* The library's own shape, and those that differ from it in one way. A 0 leaves its value. */
static void race_launch_shapes(bench *b) {
    static const struct {
        uint32_t block_warps, chunk_kib;
    } changes[] = {{0, 0}, {2, 0}, {0, 4}, {0, 8}, {0, 32}, {0, 128}};
    enum { COUNT = 1 + sizeof changes / sizeof *changes };
    contender all[COUNT] = {flat};
    for (int i = 1; i < COUNT; i++) {
        all[i] = (contender){.action = launch, .first = i, .last = i};
        wc_launch_shape *shape = &all[i].shape;
        must_cuda((cudaError_t)wc_cuda_copy_load(WC_OP_PLAIN, shape));
        if (changes[i - 1].block_warps)
            shape->block_warps = changes[i - 1].block_warps;
        if (changes[i - 1].chunk_kib)
            shape->chunk_bytes = changes[i - 1].chunk_kib << 10;
        snprintf(all[i].name, sizeof all[i].name,
                 "kernel alone, %u warps a block, up to %u KiB a warp%s", shape->block_warps,
                 shape->chunk_bytes >> 10, i == 1 ? " (the library's)" : "");
    }
    void *ops = upload_table(&b->rig.gpu, &b->table);
    race(b, all, COUNT, 1, b->rounds);
    must_cuda(cudaFree(ops));
}

static void race_in(bench *b, wcast_device memory, void (*contest)(bench *)) {
    b->channel = channel_open_in(&b->rig.gpu, "gpu-bench", WCAST_DTYPE_NONE, memory);
    contest(b);
    channel_close(&b->channel);
}

/* A container's shared memory is often too small, which should cost no other row. */
static bool has_room_for_host_slots(const bench *b) {
    const char *folder = getenv("WEIGHTCAST_DIR");
    struct statvfs space;
    must_system(statvfs(folder && *folder ? folder : "/dev/shm", &space) == 0, "statvfs");
    if (space.f_blocks == 0 || space.f_bavail * space.f_frsize > 4 * b->rig.gpu.block_bytes)
        return true;
    fprintf(stderr, "%s: host slots are skipped, for want of shared memory\n", b->model_name);
    return false;
}

static bool has_convolutions(const model *m) {
    for (size_t i = 0; i < m->count; i++)
        if (m->tensors[i].rank == 4)
            return true;
    return false;
}

static _Noreturn void fail_usage(void) {
    fprintf(stderr,
            "usage: gpu_bench copy ROUNDS MODEL... | shapes MODEL... | hardware\n"
            "ROUNDS is 1 to %d, and a MODEL is policy, resnet50 or gpt2\n",
            MAX_ROUNDS);
    exit(2);
}

static model model_named(const char *name) {
    if (strcmp(name, "policy") == 0)
        return model_policy();
    if (strcmp(name, "resnet50") == 0)
        return model_resnet50(1);
    if (strcmp(name, "gpt2") == 0)
        return model_gpt2();
    fail_usage();
}

static void time_model(const char *name, int rounds) {
    bench b = {.model_name = name, .rounds = rounds, .watch = stopwatch_create()};
    b.rig = gpu_rig_create(model_named(name));
    race_in(&b, WCAST_CUDA(0), race_channel);
    race_in(&b, WCAST_CUDA(0), race_launch_shapes);
    if (has_room_for_host_slots(&b))
        race_in(&b, WCAST_HOST, race_host_slots);
    if (has_convolutions(&b.rig.gpu.model)) {
        gpu_rig_free(&b.rig);
        b.rig = gpu_rig_create(model_channels_last(model_named(name)));
        race_in(&b, WCAST_CUDA(0), race_channels_last);
    }
    gpu_rig_free(&b.rig);
    stopwatch_free(&b.watch);
}

static void put_shapes(const char *name, model m) {
    for (const wcast_tensor *tensor = m.tensors; tensor < m.tensors + m.count; tensor++) {
        printf("%s %s", name, wcast_dtype_name(tensor->dtype));
        for (int i = 0; i < tensor->rank; i++)
            printf(" %lld", (long long)tensor->shape[i]);
        putchar('\n');
    }
    model_free(&m);
}

static void put_hardware(void) {
    int count = 0, driver = 0;
    must(wcast_gpu_count(&count));
    must_cuda(cudaDriverGetVersion(&driver));
    for (int i = 0; i < count; i++) {
        struct cudaDeviceProp gpu;
        must_cuda(cudaGetDeviceProperties(&gpu, i));
        put_row("hardware",
                "\"part\":\"cuda:%d\",\"text\":\"%s, sm_%d%d, %d multiprocessors, %zu MiB\"", i,
                gpu.name, gpu.major, gpu.minor, gpu.multiProcessorCount, gpu.totalGlobalMem >> 20);
    }
    put_row("hardware",
            "\"part\":\"weightcast\",\"text\":\"%s, with CUDA %d.%d on a driver for %d.%d\"",
            wcast_release(), CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, driver / 1000,
            driver % 1000 / 10);
}

int main(int argc, char **argv) {
    long rounds = argc > 3 && strcmp(argv[1], "copy") == 0 ? strtol(argv[2], NULL, 10) : 0;
    if (rounds >= 1 && rounds <= MAX_ROUNDS)
        for (int i = 3; i < argc; i++)
            time_model(argv[i], (int)rounds);
    else if (argc > 2 && strcmp(argv[1], "shapes") == 0)
        for (int i = 2; i < argc; i++)
            put_shapes(argv[i], model_named(argv[i]));
    else if (argc == 2 && strcmp(argv[1], "hardware") == 0)
        put_hardware();
    else
        fail_usage();
    return 0;
}
