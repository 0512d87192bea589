/* How an actor's GPU reaches slots in host memory, which the actor maps read-only. */
#include "gpusim/gpusim.h"
#include "weights.h"

#include <errno.h>
#include <sys/random.h>

#define GPU WCAST_CUDA(0)

static void start(job *run) {
    weights_create(&run->learner, WCAST_HOST);
    weights_create(&run->actor, GPU);
    run->publisher = create(&run->learner, WCAST_HOST, 0);
    run->subscriber = subscribe(GPU);
}

/* The stream is held during the pull, so one that waited for the GPU would hang. */
static void check_pulls_are_asynchronous(job *run) {
    expect(run->subscriber, &run->actor, publish(run->publisher, &run->learner, 1));
    CHECK(gpusim_counter("live_registrations", 0) > 0);
    publish(run->publisher, &run->learner, 2);
    gpusim_hold(NULL);
    CHECK_OK(wcast_subscriber_pull(run->subscriber, run->actor.tensors, WEIGHT_COUNT, NULL,
                                   &run->actor.since));
    gpusim_resume(NULL);
    CHECK_OK(wcast_subscriber_flush(run->subscriber, WCAST_FOREVER));
    weights_check(run->actor.tensors, 2);
}

/* A system call reports the fault that would end the process. */
static void check_snapshots_are_read_only(const job *run) {
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(run->subscriber, 0, &snapshot));
    CHECK(getrandom(snapshot->tensors[0].data, 1, 0) == -1 && errno == EFAULT);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
}

TEST(a_reader_pins_host_slots_as_read_only) {
    job run;
    start(&run);
    check_pulls_are_asynchronous(&run);
    CHECK(!strstr(transport_of(run.subscriber).reason, "pinned"));
    job_end(&run);
}

TEST(slots_that_one_gpu_pinned_serve_another) {
    job run;
    start(&run);
    check_pulls_are_asynchronous(&run);
    weights_free(&run.actor);
    weights_create(&run.actor, WCAST_CUDA(1));
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 3));
    job_end(&run);
}

TEST(a_gpu_without_read_only_registration_still_pins_them) {
    gpusim_set("NO_READ_ONLY", 1);
    job run;
    start(&run);
    check_pulls_are_asynchronous(&run);
    check_snapshots_are_read_only(&run);
    CHECK(strstr(transport_of(run.subscriber).reason, "pinned as writable"));
    job_end(&run);
    CHECK_EQ(gpusim_counter("live", 0), 0);
}

TEST(refused_pinning_shows_in_the_transport_before_the_first_pull) {
    gpusim_set("REGISTER_FAILS", 1);
    job run;
    start(&run);
    uint64_t version = publish(run.publisher, &run.learner, 1);
    CHECK(strstr(transport_of(run.subscriber).reason, "each pull waits for the GPU"));
    expect(run.subscriber, &run.actor, version);
    check_snapshots_are_read_only(&run);
    job_end(&run);
}
