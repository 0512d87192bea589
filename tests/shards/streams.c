/* What only the simulator can show of a sharded learner: its cost, and streams that lag or fail. */
#include "gpusim/gpusim.h"
#include "rank.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>

enum { CALLING, QUEUED, OVERWRITTEN, LANDED };

static void start(rank *self, long number) {
    CHECK_EQ(cudaSetDevice((int)number), cudaSuccess);
    rank_init(self, number, 2, device_of(number));
    self->publishing.stream = test_stream_create(self->device);
    CHECK_OK(rank_create(self));
    CHECK_OK(rank_publish(self, 1, NULL));
}

static void end(rank *self) {
    test_stream_destroy(self->device, self->publishing.stream);
    rank_end(self);
}

static wcast_status queue_publish(rank *self) {
    return wcast_publisher_publish(self->publisher, self->tensors, TENSOR_COUNT, &self->publishing,
                                   NULL);
}

/* Both streams are held, so a call that waited for either GPU would hang. */
CHILD(count_the_cost) {
    rank self;
    gpusim_counters before, after;
    uint64_t visible = 0, own_bytes = 0;
    start(&self, argument);
    rank_fill(&self, 2);
    gpusim_read_counters(&before);
    gpusim_hold(self.publishing.stream);
    CHECK_OK(queue_publish(&self));
    CHECK_OK(wcast_publisher_version(self.publisher, &visible));
    CHECK_EQ(visible, 1);
    flag_raise(QUEUED);
    flag_await(QUEUED, 2);
    gpusim_resume(self.publishing.stream);
    CHECK_OK(wcast_publisher_flush(self.publisher, WCAST_FOREVER));
    gpusim_read_counters(&after);
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK_EQ(after.copies, before.copies);
    CHECK_EQ(after.allocations, before.allocations);
    CHECK_EQ(after.thread_syncs, before.thread_syncs);
    CHECK_EQ(after.contexts, 1);
    /* Rank 0 has nothing of LAST, so it cannot see that tie, and the last rank writes both. */
    for (int i = 0; i < TENSOR_COUNT; i++)
        if (i != ROWS_TIED && (argument == 0 || (i != REPLICATED && i != SCALAR)))
            own_bytes += wcast_tensor_size(&self.tensors[i]);
    CHECK_EQ(after.stored_bytes - before.stored_bytes, own_bytes);
    if (argument == 0)
        expect(2, 2);
    end(&self);
}

TEST(each_rank_launches_once_and_writes_only_its_own_bytes) {
    RUN_RANKS(2, count_the_cost);
}

/* With one slot the head, one the late rank's and one in a snapshot, none is left. */
static void publish_around_the_late_rank(void) {
    rank other;
    const wcast_snapshot *snapshot;
    rank_init(&other, 0, 1, device_of(0));
    other.publishing.timeout_ns = 0;
    CHECK_OK(wcast_publisher_attach(NAME, 0, &other.publisher));
    wcast_subscriber *subscriber = subscribe();
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_OK(rank_publish(&other, 8, NULL));
    CHECK_FAILS(rank_publish(&other, 9, NULL), WCAST_ERR_TIMEOUT, "a free slot");
    flag_raise(OVERWRITTEN);
    flag_await(LANDED, 1);
    check_tensors(snapshot->tensors, 1);
    expect(2, 8);
    CHECK_OK(rank_publish(&other, 9, NULL));
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_close(subscriber));
    rank_end(&other);
}

CHILD(lag) {
    rank self;
    start(&self, argument);
    rank_fill(&self, 2);
    gpusim_hold(self.publishing.stream);
    if (argument == 0) { /* it calls last, since the timeout is also for the other's call */
        flag_await(CALLING, 1);
        self.publishing.timeout_ns = 2 * WCAST_SECOND;
    } else {
        flag_raise(CALLING);
    }
    CHECK_OK(queue_publish(&self));
    flag_raise(QUEUED);
    flag_await(QUEUED, 2);
    flag_await(OVERWRITTEN, argument);
    gpusim_resume(self.publishing.stream);
    CHECK_FAILS(wcast_publisher_flush(self.publisher, WCAST_FOREVER), WCAST_ERR_TIMEOUT,
                "waiting for rank 1 to write its shards");
    if (argument == 1)
        flag_raise(LANDED);
    else
        publish_around_the_late_rank();
    self.publishing.timeout_ns = PATIENCE_NS;
    CHECK_OK(rank_publish(&self, 3, NULL));
    if (argument == 0)
        expect(4, 3);
    end(&self);
}

TEST(a_slot_is_not_used_again_while_a_late_stream_may_write_it) {
    RUN_RANKS(2, lag);
}

CHILD(meet_a_device_error) {
    rank self;
    start(&self, argument);
    rank_fill(&self, 2);
    gpusim_hold(self.publishing.stream);
    gpusim_set("DEVICE_ERROR", argument);
    CHECK_OK(queue_publish(&self));
    flag_raise(QUEUED);
    flag_await(QUEUED, 2);
    gpusim_resume(self.publishing.stream);
    if (argument == 1) {
        CHECK_FAILS(wcast_publisher_close(self.publisher), WCAST_ERR_DEVICE, "cuda:1 failed");
        return;
    }
    CHECK_FAILS(queue_publish(&self), WCAST_ERR_DEVICE,
                "the publish before this one failed: rank 1 gave up: work queued earlier");
    expect(1, 1);
    end(&self);
}

TEST(a_device_error_on_one_rank_fails_the_next_call_of_another) {
    RUN_RANKS(2, meet_a_device_error);
}

CHILD(lack_ipc) {
    rank self;
    rank_init(&self, argument, 2, device_of(argument));
    CHECK_FAILS(rank_create(&self), WCAST_ERR_DEVICE, "keep them in host memory");
    self.options.memory = WCAST_HOST;
    CHECK_OK(rank_create(&self));
    CHECK_OK(rank_publish(&self, 1, NULL));
    expect(1, 1);
    rank_end(&self);
}

TEST(without_ipc_the_error_names_a_remedy_that_works) {
    setenv("GPUSIM_IPC_REFUSED", "1", 1);
    RUN_RANKS(2, lack_ipc);
}
