/* Slots in host memory that the slot thread adds, ahead of need or while a publish waits. The
 * program is linked so that it sees each allocation, and can hold one back or make it fail. */
#include "base/clock.h"
#include "faults/usage.h"
#include "idle.h"
#include "weights.h"

#include <errno.h>
#include <sys/mman.h>
#include <sys/resource.h>

enum { ALLOCATION_BEGUN, ALLOCATION_MAY_END };

static _Thread_local int own_allocations;
static atomic_int allocations;
static atomic_bool holds_next, fails_all;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_posix_fallocate(int fd, off_t offset, off_t length);
int __wrap_posix_fallocate(int fd, off_t offset, off_t length);

int __wrap_posix_fallocate(int fd, off_t offset, off_t length) {
    own_allocations++;
    allocations++;
    if (atomic_exchange(&holds_next, false)) {
        long turn = flag_value(ALLOCATION_BEGUN) + 1;
        flag_raise(ALLOCATION_BEGUN);
        flag_await(ALLOCATION_MAY_END, turn);
    }
    return fails_all ? EIO : __real_posix_fallocate(fd, offset, length);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static const wcast_snapshot *hold_newest(const job *run) {
    const wcast_snapshot *snapshot;
    CHECK_OK(wcast_subscriber_snapshot(run->subscriber, 0, &snapshot));
    return snapshot;
}

static void check_and_release(const wcast_snapshot *snapshot) {
    weights_check(snapshot->tensors, (uint64_t)snapshot->version.step);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
}

/* Publishes as if the learner paused for an hour each time, so that no plan falls due by itself. */
static void publish_after_an_hour(wcast_publisher *publisher, weights *model, uint64_t seed) {
    const int64_t hour_ns = 3600 * WCAST_SECOND;
    pthread_mutex_lock(&publisher->writer.mutex);
    publisher->writer.growth.pause_ns = hour_ns;
    pthread_mutex_unlock(&publisher->writer.mutex);
    atomic_store(&publisher->writer.channel->control->last_commit_ns, wc_now_ns() - hour_ns);
    publish(publisher, model, seed);
}

/* Leaves one of two slots the head, and the other held by the snapshot that it returns. */
static const wcast_snapshot *use_up_slots(job *run, wcast_publisher *publisher) {
    publish(publisher, &run->learner, 1);
    const wcast_snapshot *held = hold_newest(run);
    publish_after_an_hour(publisher, &run->learner, 2);
    CHECK_EQ(slot_count(publisher), 2);
    return held;
}

static void hold_planned_slot(wcast_publisher *publisher) {
    long turn = flag_value(ALLOCATION_BEGUN) + 1;
    holds_next = true;
    hasten_planned_slot(publisher);
    flag_await(ALLOCATION_BEGUN, turn);
}

static wcast_status publish_within(job *run, wcast_publisher *publisher, int64_t timeout_ns) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = timeout_ns;
    options.step = 7;
    weights_set(run->learner.tensors, 7);
    return wcast_publisher_publish(publisher, run->learner.tensors, WEIGHT_COUNT, &options, NULL);
}

static long own_page_faults(void) {
    struct rusage used;
    CHECK_EQ(getrusage(RUSAGE_THREAD, &used), 0);
    return used.ru_minflt;
}

TEST(a_slot_is_there_and_mapped_before_the_publish_that_needs_it) {
    const int64_t length = 5 << 20;
    wcast_tensor large = {.name = "w", .dtype = WCAST_UINT8, .rank = 1, .shape = &length};
    wcast_publish_options keep = WCAST_PUBLISH_OPTIONS_INIT;
    wcast_publisher *publisher;
    keep.keep = true;
    large.data = memset(test_alloc(WCAST_HOST, length), 1, length);
    wcast_set_threads(1);
    CHECK_OK(wcast_publisher_create(NAME, &large, 1, NULL, &publisher));
    CHECK_OK(wcast_publisher_publish(publisher, &large, 1, &keep, NULL));
    CHECK_OK(wcast_publisher_publish(publisher, &large, 1, NULL, NULL));
    while (slot_count(publisher) < 3)
        usleep(200);
    int before = allocations;
    long faults = own_page_faults();
    CHECK_OK(wcast_publisher_publish(publisher, &large, 1, NULL, NULL));
    CHECK(own_page_faults() - faults < 50 || SANITIZED); /* the slot has 1,280 pages */
    await_planned_slot(publisher);
    CHECK_EQ(allocations, before);
    CHECK_OK(wcast_publisher_release(publisher, 1, WCAST_FOREVER));
    await_slot_count(publisher, 2);
    CHECK_OK(wcast_publisher_close(publisher));
    test_free(WCAST_HOST, large.data);
}

TEST(no_slot_is_added_for_a_reader_that_leaves_early_in_the_pause) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    int before = allocations;
    CHECK(growth_of(run.publisher).due_ns > wc_now_ns() + 800 * WCAST_SECOND);
    check_and_release(held);
    await_planned_slot(run.publisher);
    CHECK_EQ(allocations, before);
    job_end(&run);
}

TEST(no_slot_is_planned_while_one_is_spare_or_the_channel_is_not_to_grow) {
    for (uint32_t slots = 0; slots <= 2; slots++) {
        weights model;
        wcast_publisher *publisher;
        wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
        wcast_publish_options keep = WCAST_PUBLISH_OPTIONS_INIT;
        options.slots = slots == 2 ? 2 : 0;
        options.no_spare = slots == 1;
        keep.keep = slots == 2;
        weights_create(&model, WCAST_HOST);
        CHECK_OK(wcast_publisher_create(NAME, model.tensors, WEIGHT_COUNT, &options, &publisher));
        for (int i = 0; i < (options.no_spare ? 1 : 2); i++)
            CHECK_OK(wcast_publisher_publish(publisher, model.tensors, WEIGHT_COUNT, &keep, NULL));
        CHECK(!publisher->writer.has_slot_thread);
        CHECK_OK(wcast_publisher_close(publisher));
        weights_free(&model);
    }
}

TEST(after_a_needless_slot_none_is_added_ahead_until_a_publish_has_lacked_one) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    await_planned_slot(run.publisher);
    CHECK_EQ(slot_count(run.publisher), 3);
    check_and_release(held);
    publish(run.publisher, &run.learner, 3);
    atomic_store(&run.publisher->writer.arena.header->slot_headers[2].used_ns, INT64_MIN);
    wake_slot_threads(run.publisher);
    while (slot_count(run.publisher) > 2)
        usleep(200);

    held = use_up_slots(&run, run.publisher);
    await_planned_slot(run.publisher);
    CHECK_EQ(slot_count(run.publisher), 2);
    const wcast_snapshot *next = hold_newest(&run);
    publish(run.publisher, &run.learner, 3);
    await_planned_slot(run.publisher);
    CHECK_EQ(slot_count(run.publisher), 4);
    check_and_release(held);
    check_and_release(next);
    job_end(&run);
}

TEST(a_publish_that_comes_too_soon_has_the_thread_add_the_slot_whatever_its_timeout) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    int before = own_allocations;
    CHECK_OK(publish_within(&run, run.publisher, 0));
    CHECK_EQ(own_allocations, before);
    CHECK_EQ(slot_count(run.publisher), 3);
    expect(run.subscriber, &run.actor, 3);
    check_and_release(held);
    job_end(&run);
}

static void *release_during_allocation(void *snapshot) {
    flag_await(ALLOCATION_BEGUN, 1);
    check_and_release(snapshot);
    return NULL;
}

TEST(a_publish_takes_a_slot_that_comes_free_before_the_new_one_is_ready) {
    job run;
    pthread_t reader;
    job_start(&run, WCAST_HOST, 0);
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    holds_next = true;
    CHECK_EQ(pthread_create(&reader, NULL, release_during_allocation, (void *)held), 0);
    publish(run.publisher, &run.learner, 3);
    CHECK_EQ(pthread_join(reader, NULL), 0);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 4));
    CHECK_EQ(slot_count(run.publisher), 2);
    flag_raise(ALLOCATION_MAY_END);
    await_planned_slot(run.publisher);
    CHECK_EQ(slot_count(run.publisher), 3);
    CHECK(growth_of(run.publisher).was_needless);
    job_end(&run);
}

TEST(another_publisher_does_not_wait_for_a_slot_that_is_being_added) {
    job run;
    wcast_publisher *partner;
    job_start(&run, WCAST_HOST, 0);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    hold_planned_slot(run.publisher);
    CHECK_OK(publish_within(&run, partner, 0));
    flag_raise(ALLOCATION_MAY_END);
    await_planned_slot(run.publisher);
    CHECK_EQ(slot_count(run.publisher), 3);
    expect(run.subscriber, &run.actor, 3);
    for (uint64_t seed = 4; seed < 6; seed++)
        expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, seed));
    check_and_release(held);
    CHECK_OK(wcast_publisher_close(partner));
    job_end(&run);
}

TEST(of_two_publishers_that_add_the_same_slot_the_later_one_prevails) {
    job run;
    wcast_publisher *partner;
    job_start(&run, WCAST_HOST, 0);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    hold_planned_slot(run.publisher);
    check_and_release(held);
    held = hold_newest(&run);
    publish_after_an_hour(partner, &run.learner, 3);
    hold_planned_slot(partner);
    flag_raise(ALLOCATION_MAY_END);
    await_planned_slot(run.publisher);
    CHECK_EQ(slot_count(run.publisher), 2);
    flag_raise(ALLOCATION_MAY_END);
    await_planned_slot(partner);
    CHECK_EQ(slot_count(run.publisher), 3);
    expect(run.subscriber, &run.actor, publish(run.publisher, &run.learner, 4));
    check_and_release(held);
    CHECK_OK(wcast_publisher_close(partner));
    job_end(&run);
}

TEST(a_slot_that_is_being_added_goes_with_the_arena_that_a_successor_replaces) {
    job run;
    wcast_publisher *partner;
    job_start(&run, WCAST_HOST, 0);
    CHECK_OK(wcast_publisher_attach(NAME, 0, &partner));
    const wcast_snapshot *held = use_up_slots(&run, partner);
    hold_planned_slot(partner);
    CHECK_OK(wcast_publisher_abandon(run.publisher));
    run.publisher = create(&run.learner, WCAST_HOST, 3);
    long files = shared_files();
    flag_raise(ALLOCATION_MAY_END);
    await_planned_slot(partner);
    CHECK_EQ(shared_files(), files);
    check_and_release(held);
    expect(run.subscriber, &run.actor, publish(partner, &run.learner, 3));
    CHECK_OK(wcast_publisher_close(partner));
    job_end(&run);
}

/* A channel whose slots take several allocations each. The first for its third slot is held back.
 */
typedef struct large_job {
    wcast_tensor tensor;
    wcast_publisher *owner, *partner;
    int allocations_so_far;
} large_job;

static void begin_large_slot(large_job *run) {
    static const int64_t length = 9 << 20;
    wcast_publish_options keep = WCAST_PUBLISH_OPTIONS_INIT;
    keep.keep = true;
    run->tensor = (wcast_tensor){.name = "w", .dtype = WCAST_UINT8, .rank = 1, .shape = &length};
    run->tensor.data = memset(test_alloc(WCAST_HOST, length), 1, length);
    CHECK_OK(wcast_publisher_create(NAME, &run->tensor, 1, NULL, &run->owner));
    CHECK_OK(wcast_publisher_attach(NAME, 0, &run->partner));
    CHECK_OK(wcast_publisher_publish(run->owner, &run->tensor, 1, &keep, NULL));
    holds_next = true;
    CHECK_OK(wcast_publisher_publish(run->partner, &run->tensor, 1, NULL, NULL));
    flag_await(ALLOCATION_BEGUN, 1);
    run->allocations_so_far = allocations;
}

/* Each has checked the room only for its own slot, so together they could fill the memory. */
TEST(an_allocation_stops_once_another_publisher_has_removed_its_file) {
    large_job run;
    begin_large_slot(&run);
    CHECK_OK(wcast_publisher_release(run.owner, 1, WCAST_FOREVER));
    CHECK_OK(wcast_publisher_publish(run.owner, &run.tensor, 1, NULL, NULL));
    flag_raise(ALLOCATION_MAY_END);
    await_planned_slot(run.partner);
    CHECK_EQ(allocations, run.allocations_so_far);
    CHECK_OK(wcast_publisher_close(run.partner));
    CHECK_OK(wcast_publisher_close(run.owner));
    test_free(WCAST_HOST, run.tensor.data);
}

static void *resume_once_cancelled(void *owner) {
    while (atomic_load(&((wcast_publisher *)owner)->writer.arena.header->changing))
        usleep(200);
    flag_raise(ALLOCATION_MAY_END);
    return NULL;
}

TEST(a_close_does_not_wait_for_a_slot_that_is_being_added) {
    large_job run;
    pthread_t resumer;
    begin_large_slot(&run);
    long files = shared_files();
    CHECK_EQ(pthread_create(&resumer, NULL, resume_once_cancelled, run.owner), 0);
    CHECK_OK(wcast_publisher_close(run.partner));
    CHECK_EQ(pthread_join(resumer, NULL), 0);
    CHECK_EQ(allocations, run.allocations_so_far);
    CHECK_EQ(shared_files(), files - 1);
    CHECK_EQ(slot_count(run.owner), 2);
    CHECK_OK(wcast_publisher_close(run.owner));
    test_free(WCAST_HOST, run.tensor.data);
}

TEST(the_mapping_of_a_removed_file_is_writable_but_not_populated) {
    const size_t size_bytes = 32 << 20;
    wc_path path;
    wc_mapping mapping;
    int fd;
    unsigned char resident;
    CHECK_OK(wc_path_of(NAME, &path));
    CHECK_OK(wc_file_create_empty(&path, &fd));
    CHECK_EQ(ftruncate(fd, size_bytes), 0);
    CHECK_EQ(unlink(path.text), 0);
    CHECK_OK(wc_file_map_descriptor(fd, &path, true, &mapping));
    char *last = mapping.base + size_bytes - WC_LARGEST_PAGE_BYTES;
    CHECK_EQ(mincore(last, 1, &resident), 0);
    CHECK_EQ(resident & 1, 0);
    *last = 1;
    wc_file_unmap(&mapping);
    close(fd);
}

TEST(a_publish_says_why_no_slot_can_be_added_and_does_not_keep_trying) {
    job run;
    job_start(&run, WCAST_HOST, 0);
    const wcast_snapshot *held = use_up_slots(&run, run.publisher);
    long files = shared_files();
    int before = allocations;
    fails_all = true;
    CHECK_FAILS(publish_within(&run, run.publisher, WCAST_SECOND / 20), WCAST_ERR_TIMEOUT,
                "since cannot reserve");
    CHECK(allocations - before < 10);
    CHECK_EQ(shared_files(), files);
    fails_all = false;
    CHECK_OK(publish_within(&run, run.publisher, 0));
    check_and_release(held);
    job_end(&run);
}
