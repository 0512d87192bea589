/* Times publish and pull on the first GPU beside one device-to-device copy of the same memory.
 *
 *   gpu_bench copy ROUNDS MODEL...   the timings
 *   gpu_bench shapes MODEL...        the tensors, for ways.py
 *   gpu_bench hardware               the GPUs */
#include "gpu_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* More than any GPU's cache, and long enough to fill that the host gets ahead of the GPU. */
#define SCRATCH_BYTES ((size_t)512 << 20)

enum { WARM_UP_ROUNDS = 3 };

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

static void settle(const channel *c) {
    must(wcast_publisher_flush(c->publisher, WCAST_FOREVER));
    must(wcast_subscriber_flush(c->subscriber, WCAST_FOREVER));
}

static void copy_flat(channel *c) {
    must_cuda(cudaMemcpyAsync(c->rig->actor_block, c->rig->learner_block, c->rig->block_bytes,
                              cudaMemcpyDeviceToDevice, NULL));
}

/* The GPU's own seconds, from a cold cache. The action is queued while the scratch is being
 * filled, so the host's share does not count. */
static double time_on_gpu(const stopwatch *watch, void (*action)(channel *), channel *c) {
    float milliseconds = 0;
    must_cuda(cudaMemsetAsync(watch->scratch, 0, watch->scratch_bytes, NULL));
    must_cuda(cudaEventRecord(watch->start, NULL));
    action(c);
    must_cuda(cudaEventRecord(watch->end, NULL));
    must_cuda(cudaEventSynchronize(watch->end));
    must_cuda(cudaEventElapsedTime(&milliseconds, watch->start, watch->end));
    settle(c);
    return milliseconds * 1e-3;
}

/* The calling thread's seconds. The completion thread is idle before each, as between training
 * steps, so waking it counts. */
static double time_on_thread(void (*action)(channel *), channel *c) {
    double start = now_seconds();
    action(c);
    double seconds = now_seconds() - start;
    must_cuda(cudaStreamSynchronize(NULL));
    settle(c);
    return seconds;
}

/* In this order: a pull copies only if a publish came before it. */
enum { FLAT, PUBLISH, PULL, CONTENDERS };
static const struct contender {
    const char *name;
    void (*action)(channel *);
} contenders[CONTENDERS] = {
    {"device-to-device copy", copy_flat}, {"publish", channel_publish}, {"pull", channel_pull}};

static size_t count_wrong(gpu_rig *r, channel *c, int contender) {
    gpu_rig_renew(r);
    if (contender == FLAT) {
        copy_flat(c);
    } else {
        channel_publish(c);
        settle(c);
        channel_pull(c);
    }
    return gpu_rig_count_wrong(r);
}

static void time_model(const char *name, model m, int rounds) {
    stopwatch watch = stopwatch_create();
    gpu_rig r = gpu_rig_create(m);
    channel c = channel_open(&r.gpu, "gpu-bench", WCAST_DTYPE_NONE);
    series on_gpu[CONTENDERS] = {0}, on_thread[CONTENDERS] = {0};
    for (int round = -WARM_UP_ROUNDS; round < rounds; round++) {
        for (int i = 0; i < CONTENDERS; i++) {
            double seconds = time_on_gpu(&watch, contenders[i].action, &c);
            if (round >= 0)
                series_add(&on_gpu[i], seconds);
        }
        for (int i = 0; i < CONTENDERS && round >= 0; i++)
            series_add(&on_thread[i], time_on_thread(contenders[i].action, &c));
    }
    for (int i = 0; i < CONTENDERS; i++)
        put_row("copies",
                "\"model\":\"%s\",\"what\":\"%s\",\"gpu_us\":%.3f,\"gb_per_s\":%.1f,\"speed\":%.4f,"
                "\"thread_us\":%.3f,\"thread_p99_us\":%.3f,\"wrong\":%zu",
                name, contenders[i].name, series_median(&on_gpu[i]) * 1e6,
                (double)m.size_bytes / series_median(&on_gpu[i]) * 1e-9,
                median_ratio(&on_gpu[FLAT], &on_gpu[i]), series_median(&on_thread[i]) * 1e6,
                series_percentile(&on_thread[i], 99) * 1e6, count_wrong(&r, &c, i));
    channel_close(&c);
    gpu_rig_free(&r);
    stopwatch_free(&watch);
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

int main(int argc, char **argv) {
    long rounds = argc > 3 && strcmp(argv[1], "copy") == 0 ? strtol(argv[2], NULL, 10) : 0;
    if (rounds >= 1 && rounds <= MAX_ROUNDS)
        for (int i = 3; i < argc; i++)
            time_model(argv[i], model_named(argv[i]), (int)rounds);
    else if (argc > 2 && strcmp(argv[1], "shapes") == 0)
        for (int i = 2; i < argc; i++)
            put_shapes(argv[i], model_named(argv[i]));
    else if (argc == 2 && strcmp(argv[1], "hardware") == 0)
        put_hardware();
    else
        fail_usage();
    return 0;
}
