/* Whether the completion thread ruins a graph capture in global mode, which is PyTorch's. */
#include "gpu_rig.h"
#include "support/check.h"

#include <pthread.h>
#include <unistd.h>

enum { DELAY_MICROSECONDS = 200000 };

static cudaStream_t begin_capture(void *scratch) {
    cudaStream_t stream = NULL;
    must_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    must_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    must_cuda(cudaMemsetAsync(scratch, 0, 1, stream));
    return stream;
}

static bool end_capture(const char *asked, cudaStream_t stream) {
    cudaGraph_t graph = NULL;
    bool intact = put_outcome(asked, cudaStreamEndCapture(stream, &graph));
    if (intact)
        must_cuda(cudaGraphDestroy(graph));
    must_cuda(cudaStreamDestroy(stream));
    return intact;
}

static void delay(void *unused) {
    (void)unused;
    usleep(DELAY_MICROSECONDS);
}

/* One wait of the thread spans the start of the capture, and another lies wholly within it. */
TEST(capture) {
    gpu_rig r = gpu_rig_create(model_tiny(4));
    channel c = channel_open(&r.gpu, "capture", WCAST_DTYPE_NONE);
    uint64_t visible = 0;
    must(wcast_subscriber_flush(c.subscriber, WCAST_FOREVER));
    must_cuda(cudaLaunchHostFunc(cudaStreamLegacy, delay, NULL));
    channel_publish(&c);
    usleep(DELAY_MICROSECONDS / 10);
    cudaStream_t stream = begin_capture(r.gpu.actor_block);
    must(wcast_publisher_version(c.publisher, &visible));
    put_answer("The completion thread was waiting when the capture began",
               visible == c.held.number ? "yes" : "no");
    channel_publish(&c);
    must(wcast_publisher_flush(c.publisher, WCAST_FOREVER));
    bool intact = end_capture("End the capture after it has waited twice", stream);
    channel_close(&c);
    gpu_rig_free(&r);
    CHECK(intact);
}

static void *wait_in_global_mode(void *event) {
    must_cuda(cudaSetDevice(0));
    put_outcome("For contrast, wait on a thread that is not in relaxed mode",
                cudaEventSynchronize(event));
    return NULL;
}

TEST(capture_contrast) {
    void *scratch = NULL;
    cudaEvent_t event = NULL;
    pthread_t thread;
    must_cuda(cudaMalloc(&scratch, 1));
    must_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync));
    must_cuda(cudaEventRecord(event, NULL));
    cudaStream_t stream = begin_capture(scratch);
    CHECK_EQ(pthread_create(&thread, NULL, wait_in_global_mode, event), 0);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    end_capture("End that capture", stream);
}
