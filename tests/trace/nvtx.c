/* The ranges that a profiler receives. NVTX ignores a wrong path, so they must be seen to arrive.
 */
#include "channel/weights.h"

#include <dlfcn.h>
#include <stdlib.h>

static void check_recorded(const char *line) {
    void *recorder = dlopen(RECORDER, RTLD_NOW | RTLD_NOLOAD);
    CHECK(recorder);
    const char *recorded = dlsym(recorder, "recorded");
    if (!strstr(recorded, line))
        FAIL("no \"%s\" in:\n%s", line, recorded);
}

TEST(a_channel_reports_its_ranges_with_their_versions) {
    setenv("NVTX_INJECTION64_PATH", RECORDER, 1);
    job run;
    job_start(&run, test_device(), 0);
    publish(run.publisher, &run.learner, 1);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 2));
    CHECK_OK(wcast_subscriber_close(subscribe(WCAST_HOST)));
    job_end(&run);
    check_recorded("weightcast/publish 2\n");
    check_recorded("weightcast/flatten 2\n");
    check_recorded("weightcast/commit 2\n");
    check_recorded("weightcast/wait 2\n");
    check_recorded("weightcast/pull 2\n");
    if (test_device() != WCAST_HOST) {
        check_recorded("wcast-complete: weightcast/commit 1\n");
        check_recorded("wcast-mirror: weightcast/mirror 2\n");
    }
}

TEST(so_do_the_reducer_and_the_pool) {
    setenv("NVTX_INJECTION64_PATH", RECORDER, 1);
    weights model;
    weights_create(&model, test_device());
    wcast_reducer *reducer;
    CHECK_OK(wcast_reducer_create("sums", model.tensors, WEIGHT_COUNT, NULL, &reducer));
    CHECK_OK(wcast_reducer_contribute(reducer, model.tensors, WEIGHT_COUNT, NULL));
    CHECK_OK(wcast_reducer_fold(reducer, NULL, NULL));
    CHECK_OK(wcast_reducer_close(reducer));
    check_recorded("weightcast/contribute 1\n");
    check_recorded("weightcast/fold 1\n");

    wcast_pool *pool;
    const wcast_buffer_set *set;
    CHECK_OK(wcast_pool_create("sets", model.tensors, WEIGHT_COUNT, NULL, &pool));
    CHECK_OK(wcast_pool_acquire(pool, 0, &set));
    CHECK_OK(wcast_buffer_set_upload(set, model.tensors, WEIGHT_COUNT, NULL));
    wcast_buffer_set_release(set);
    CHECK_OK(wcast_pool_close(pool));
    check_recorded("weightcast/upload 0\n");
    weights_free(&model);
}

/* The collectives of a link with one rank. */
static wcast_status broadcast_to_nobody(void *context, void *data, size_t size_bytes) {
    (void)context, (void)data, (void)size_bytes;
    return WCAST_OK;
}

static wcast_status sum_with_nobody(void *context, int64_t *words, size_t count) {
    return broadcast_to_nobody(context, words, count);
}

TEST(and_the_relay) {
    setenv("NVTX_INJECTION64_PATH", RECORDER, 1);
    job run;
    job_start(&run, WCAST_HOST, 0);
    publish(run.publisher, &run.learner, 1);
    wcast_link link = WCAST_LINK_INIT;
    link.broadcast = broadcast_to_nobody;
    link.sum = sum_with_nobody;
    wcast_relay *relay;
    CHECK_OK(wcast_relay_open(NAME, NULL, &relay));
    CHECK_OK(wcast_relay_connect(relay, &link));
    CHECK_OK(wcast_relay_step(relay, false, NULL));
    CHECK_OK(wcast_relay_close(relay));
    job_end(&run);
    check_recorded("weightcast/relay 1\n");
}
