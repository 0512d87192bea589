/* How long after a publish the host can tell that it is done: from the completion thread, or from
 * a word that the stream writes. Other processes keep the GPU busy meanwhile. */
#include "gpu_rig.h"
#include "support/check.h"

#include <cuda.h>
#include <cudaTypedefs.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MOST_BUSY = 16, FEWEST_ROUNDS = 5 };
enum flag { READY, GO, STOP }; /* the last two count rows */

#define SECONDS_PER_ROW 2.5
#define ROOM_FOR_A_PROCESS_BYTES ((size_t)1 << 30) /* a context and a ResNet-50 */

static model load_model(void) {
    return is_simulated() ? model_tiny(1) : model_resnet50(1);
}

/* Queues whole pulls faster than the GPU does them, and sleeps whenever its queue is full. All
 * begin together, because a context takes long to create on a busy GPU. */
CHILD(busy_actor) {
    gpu_rig r = gpu_rig_create(load_model());
    wcast_subscriber *subscriber = NULL;
    must(wcast_subscriber_open("load", NULL, &subscriber));
    must(wcast_subscriber_pull(subscriber, r.gpu.actor, r.gpu.model.count, NULL, NULL));
    flag_raise(READY);
    flag_await(GO, argument);
    while (flag_value(STOP) < argument)
        must(wcast_subscriber_pull(subscriber, r.gpu.actor, r.gpu.model.count, NULL, NULL));
    must(wcast_subscriber_close(subscriber));
    gpu_rig_free(&r);
}

typedef struct stream_flag {
    PFN_cuStreamWriteValue64_v11070 write;
    _Atomic uint64_t *word;
    void *on_gpu;
    uint64_t value;
} stream_flag;

static CUresult raise_flag(stream_flag *flag) {
    return flag->write(CU_STREAM_LEGACY, (uintptr_t)flag->on_gpu, ++flag->value,
                       CU_STREAM_WRITE_VALUE_DEFAULT);
}

/* `write` is NULL where the driver or the GPU cannot do it. */
static stream_flag stream_flag_create(void) {
    stream_flag flag = {0};
    void *found = find_driver_call("cuStreamWriteValue64");
    flag.write = (PFN_cuStreamWriteValue64_v11070)found;
    must_cuda(cudaHostAlloc((void **)&flag.word, sizeof *flag.word, cudaHostAllocMapped));
    must_cuda(cudaHostGetDevicePointer(&flag.on_gpu, (void *)flag.word, 0));
    atomic_store(flag.word, 0);
    CUresult result = found ? raise_flag(&flag) : CUDA_ERROR_NOT_FOUND;
    if (!put_outcome("Write a word of host memory from a stream", (cudaError_t)result))
        flag.write = NULL;
    must_cuda(cudaStreamSynchronize(NULL));
    return flag;
}

static double time_completion_thread(channel *c) {
    wcast_version before, now;
    must(wcast_subscriber_version(c->subscriber, &before));
    double start = now_seconds();
    channel_publish(c);
    do
        must(wcast_subscriber_version(c->subscriber, &now));
    while (now.number == before.number);
    return now_seconds() - start;
}

static double time_stream_write(channel *c, stream_flag *flag) {
    double start = now_seconds(), queried = start;
    channel_publish(c);
    CHECK_EQ(raise_flag(flag), CUDA_SUCCESS);
    while (atomic_load(flag->word) != flag->value) {
        /* CUDA promises no progress to a host that only polls. */
        if (now_seconds() > queried + 1e-3) {
            cudaError_t error = cudaStreamQuery(NULL);
            must_cuda(error == cudaErrorNotReady ? cudaSuccess : error);
            queried = now_seconds();
        }
    }
    return now_seconds() - start;
}

static void put_latency(int busy, const char *way, const series *s) {
    if (s->count > 0)
        put_row("latency",
                "\"busy\":%d,\"way\":\"%s\",\"rounds\":%d,\"p50_us\":%.3f,\"p99_us\":%.3f", busy,
                way, s->count, series_median(s) * 1e6, series_percentile(s, 99) * 1e6);
}

static void compare_ways(channel *c, stream_flag *flag, int busy) {
    series by_thread = {.count = 0}, by_stream = {.count = 0};
    int most_rounds = is_simulated() ? FEWEST_ROUNDS : MAX_ROUNDS;
    double deadline = now_seconds() + SECONDS_PER_ROW;
    while (by_thread.count < FEWEST_ROUNDS ||
           (by_thread.count < most_rounds && now_seconds() < deadline)) {
        series_add(&by_thread, time_completion_thread(c));
        if (flag->write)
            series_add(&by_stream, time_stream_write(c, flag));
        must(wcast_publisher_flush(c->publisher, WCAST_FOREVER));
    }
    check_children();
    put_latency(busy, "completion thread", &by_thread);
    put_latency(busy, "cuStreamWriteValue64", &by_stream);
}

static void compare_beside_actors(channel *c, stream_flag *flag, int busy) {
    pid_t actors[MOST_BUSY];
    long ready = flag_value(READY) + busy;
    for (int i = 0; i < busy; i++)
        actors[i] = SPAWN(busy_actor, flag_value(GO) + 1);
    flag_await(READY, ready);
    flag_raise(GO);
    usleep(20000); /* until their queues have filled */
    compare_ways(c, flag, busy);
    flag_raise(STOP);
    for (int i = 0; i < busy; i++)
        join_child(actors[i]);
}

static bool has_room_for(int processes) {
    size_t free_bytes = 0, total_bytes = 0;
    must_cuda(cudaMemGetInfo(&free_bytes, &total_bytes));
    return free_bytes >= processes * ROOM_FOR_A_PROCESS_BYTES;
}

TEST(latency) {
    gpu_rig policy = gpu_rig_create(model_policy()), load = gpu_rig_create(load_model());
    channel timed = channel_open(&policy.gpu, "timed", WCAST_DTYPE_NONE);
    channel loaded = channel_open(&load.gpu, "load", WCAST_DTYPE_NONE);
    stream_flag flag = stream_flag_create();
    for (int busy = 0; busy <= (is_simulated() ? 1 : MOST_BUSY); busy = busy ? 4 * busy : 1) {
        if (has_room_for(busy))
            compare_beside_actors(&timed, &flag, busy);
        else
            put_row("latency", "\"busy\":%d,\"way\":\"skipped: too little GPU memory\"", busy);
    }
    must_cuda(cudaFreeHost((void *)flag.word));
    channel_close(&loaded);
    channel_close(&timed);
    gpu_rig_free(&load);
    gpu_rig_free(&policy);
}
