/* Windows. On a GPU they show the host mirror's slots. Each case also runs under a seccomp filter
 * that makes the kernel refuse to move page tables, as one before Linux 5.13 does. */
#include "weights.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void act_as_an_old_kernel(void) {
    enum { DONTUNMAP = 4 };
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_mremap, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[3])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, DONTUNMAP, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) != 0)
        skip("seccomp filters are not available");
}

#define ON_BOTH_KERNELS(name)                                                                      \
    static void play_##name(void);                                                                 \
    TEST(name) {                                                                                   \
        play_##name();                                                                             \
    }                                                                                              \
    TEST(name##_on_an_old_kernel) {                                                                \
        act_as_an_old_kernel();                                                                    \
        play_##name();                                                                             \
    }                                                                                              \
    static void play_##name(void)

/* Must not move. */
typedef struct stage {
    weights learner;
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    const wcast_window *window;
} stage;

static void start(stage *run, wcast_device device, uint32_t slots) {
    weights_create(&run->learner, device);
    run->publisher = create(&run->learner, device, slots);
    run->subscriber = subscribe(WCAST_HOST);
    CHECK_OK(wcast_window_open(run->subscriber, NULL, 0, &run->window));
}

static void end(stage *run) {
    wcast_window_close(run->window);
    CHECK_OK(wcast_subscriber_close(run->subscriber));
    CHECK_OK(wcast_publisher_close(run->publisher));
    weights_free(&run->learner);
}

static wcast_status show(const stage *run, uint64_t version) {
    const wcast_snapshot *snapshot;
    wcast_version before = {.number = version - 1};
    CHECK_OK(wcast_subscriber_wait(run->subscriber, &before, 60 * WCAST_SECOND, NULL));
    CHECK_OK(wcast_subscriber_snapshot_of(run->subscriber, version, 0, &snapshot));
    wcast_status status = wcast_window_show(run->window, snapshot);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    return status;
}

static void advance(stage *run, uint64_t seed) {
    CHECK_OK(show(run, publish(run->publisher, &run->learner, seed)));
    CHECK_EQ(run->window->version.step, seed);
    weights_check(run->window->tensors, seed);
}

static wcast_status publish_at_once(const stage *run) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    return wcast_publisher_publish(run->publisher, run->learner.tensors, WEIGHT_COUNT, &options,
                                   NULL);
}

/* Slots are the files whose names end in #SERIAL.SLOT. */
static int count_slot_mappings(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(maps);
    int count = 0;
    for (char line[1024]; fgets(line, sizeof line, maps);)
        count += strrchr(line, '#') && strchr(strrchr(line, '#'), '.');
    fclose(maps);
    return count;
}

ON_BOTH_KERNELS(addresses_stay_over_a_thousand_versions) {
    stage run;
    start(&run, WCAST_HOST, 0);
    wcast_tensor first[WEIGHT_COUNT];
    memcpy(first, run.window->tensors, sizeof first);
    CHECK_EQ(*(int32_t *)first[0].data, 0);
    for (uint64_t seed = 1; seed <= 1000; seed++) {
        advance(&run, seed);
        weights_check(first, seed);
        CHECK(run.window->is_shared);
    }
    end(&run);
    CHECK_EQ(count_slot_mappings(), 0);
}

ON_BOTH_KERNELS(a_window_leaves_snapshots_alone_and_goes_back_to_theirs) {
    stage run;
    const wcast_snapshot *held[3];
    start(&run, test_device(), 0);
    for (int i = 0; i < 3; i++) {
        advance(&run, 1 + i);
        CHECK_OK(wcast_subscriber_snapshot(run.subscriber, 0, &held[i]));
    }
    for (int turn = 0; turn < 9; turn++) {
        advance(&run, 4 + turn);
        CHECK_OK(wcast_window_show(run.window, held[turn % 3]));
        CHECK(run.window->is_shared);
        weights_check(run.window->tensors, 1 + turn % 3);
        for (int i = 0; i < 3; i++)
            weights_check(held[i]->tensors, 1 + i);
    }
    for (int i = 0; i < 3; i++)
        CHECK_OK(wcast_snapshot_release(held[i], NULL));
    end(&run);
}

ON_BOTH_KERNELS(a_window_pins_one_slot_until_it_is_detached) {
    stage run;
    start(&run, WCAST_HOST, 2);
    advance(&run, 1);
    advance(&run, 2);
    publish(run.publisher, &run.learner, 3);
    CHECK_FAILS(publish_at_once(&run), WCAST_ERR_TIMEOUT, "");
    CHECK_OK(wcast_window_detach(run.window));
    CHECK_OK(publish_at_once(&run));
    weights_check(run.window->tensors, 2);
    weights_set(run.window->tensors, 9);
    CHECK(run.window->is_writable && !run.window->is_shared);
    CHECK_OK(show(&run, 4));
    weights_check(run.window->tensors, 3);
    CHECK(!run.window->is_writable && run.window->is_shared);
    end(&run);
}

ON_BOTH_KERNELS(a_window_outlives_its_subscriber_and_the_channel) {
    stage run;
    start(&run, test_device(), 0);
    advance(&run, 1);
    const wcast_window *window = run.window;
    run.window = NULL;
    end(&run);
    weights_check(window->tensors, 1);
    wcast_window_close(window);
}

ON_BOTH_KERNELS(a_single_slot_is_copied_and_the_learner_goes_on) {
    stage run;
    start(&run, WCAST_HOST, 1);
    for (uint64_t seed = 1; seed < 4; seed++) {
        advance(&run, seed);
        CHECK(!run.window->is_shared);
        CHECK_OK(publish_at_once(&run));
    }
    CHECK_OK(show(&run, 6));
    CHECK_OK(wcast_window_detach(run.window));
    weights_set(run.window->tensors, 9);
    CHECK_OK(show(&run, 6));
    weights_check(run.window->tensors, 3);
    end(&run);
}

static void hold_a_hundred_versions(uint32_t slots, int expected_shared) {
    enum { COUNT = 100 };
    stage run;
    const wcast_window *windows[COUNT];
    int shared = 0;
    start(&run, test_device(), slots);
    for (int i = 0; i < COUNT; i++) {
        advance(&run, 1 + i);
        shared += run.window->is_shared;
        windows[i] = run.window;
        CHECK_OK(wcast_window_open(run.subscriber, NULL, 0, &run.window));
    }
    CHECK_EQ(shared, expected_shared);
    advance(&run, 1 + COUNT);
    CHECK(!run.window->is_shared);
    for (int i = 0; i < COUNT; i++) {
        weights_check(windows[i]->tensors, 1 + i);
        wcast_window_close(windows[i]);
    }
    advance(&run, 2 + COUNT);
    CHECK(run.window->is_shared);
    end(&run);
}

TEST(windows_copy_before_they_hold_every_slot) {
    hold_a_hundred_versions(0, 48);
    hold_a_hundred_versions(8, 6);
}

static void take_over(stage *run, wcast_device memory, uint32_t slots) {
    CHECK_OK(wcast_publisher_close(run->publisher));
    run->publisher = create(&run->learner, memory, slots);
}

static void swap_two_tensors(weights *model) {
    wcast_tensor first = model->tensors[0];
    model->tensors[0] = model->tensors[2];
    model->tensors[2] = first;
}

ON_BOTH_KERNELS(a_window_follows_owners_that_move_and_reorder_the_slots) {
    stage run;
    start(&run, test_device(), 3);
    for (uint64_t seed = 1; seed < 4; seed++)
        advance(&run, seed);
    take_over(&run, WCAST_HOST, 4);
    advance(&run, 4);
    CHECK(run.window->is_shared);
    swap_two_tensors(&run.learner);
    take_over(&run, WCAST_HOST, 0);
    advance(&run, 5);
    advance(&run, 6);
    CHECK(!run.window->is_shared);
    CHECK_EQ(run.window->tensors[0].name[0], 'a');
    swap_two_tensors(&run.learner);
    take_over(&run, test_device(), 0);
    advance(&run, 7);
    CHECK(run.window->is_shared);
    end(&run);
}

TEST(a_window_on_replaced_slots_does_not_hold_up_their_successor) {
    stage run;
    wcast_version newest;
    start(&run, WCAST_HOST, 2);
    advance(&run, 1);
    take_over(&run, WCAST_HOST, 1);
    CHECK_OK(wcast_subscriber_version(run.subscriber, &newest));
    weights_set(run.learner.tensors, 2);
    CHECK_OK(publish_at_once(&run));
    weights_check(run.window->tensors, 1);
    advance(&run, 3);
    end(&run);
}

TEST(the_slots_of_an_earlier_owner_are_unmapped) {
    stage run;
    start(&run, WCAST_HOST, 2);
    advance(&run, 1);
    int at_first = count_slot_mappings();
    take_over(&run, WCAST_HOST, 6);
    for (uint64_t seed = 2; seed < 14; seed++)
        advance(&run, seed);
    take_over(&run, WCAST_HOST, 2);
    advance(&run, 14);
    CHECK_EQ(count_slot_mappings(), at_first);
    end(&run);
}

static void check_write_faults(const wcast_window *window) {
    pid_t child = fork_bound();
    if (child == 0) {
        signal(SIGSEGV, SIG_DFL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0});
        *(volatile char *)window->tensors[0].data = 1;
        _exit(0);
    }
    int status;
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV);
}

ON_BOTH_KERNELS(a_forked_child_keeps_its_version_and_may_show_others) {
    stage run;
    start(&run, WCAST_HOST, 2);
    advance(&run, 1);
    pid_t child = fork_bound();
    if (child == 0) {
        flag_await(0, 1);
        weights_check(run.window->tensors, 1);
        run.subscriber = subscribe(WCAST_HOST);
        CHECK_OK(show(&run, 5));
        weights_check(run.window->tensors, 5);
        CHECK(run.window->is_shared);
        wcast_window_close(run.window);
        CHECK_OK(wcast_subscriber_close(run.subscriber));
        _exit(0);
    }
    weights_check(run.window->tensors, 1);
    for (uint64_t seed = 2; seed <= 5; seed++)
        advance(&run, seed);
    CHECK(run.window->is_shared);
    flag_raise(0);
    join_child(child);
    check_write_faults(run.window);
    end(&run);
}

static atomic_bool stops;

static void *keep_reading(void *word) {
    while (!atomic_load(&stops))
        CHECK(*(volatile uint32_t *)word != 0);
    return NULL;
}

ON_BOTH_KERNELS(another_thread_never_finds_the_window_empty) {
    stage run;
    pthread_t thread;
    start(&run, WCAST_HOST, 0);
    advance(&run, 1);
    CHECK_EQ(pthread_create(&thread, NULL, keep_reading, run.window->tensors[3].data), 0);
    for (uint64_t seed = 2; seed < 300; seed++) {
        advance(&run, seed);
        if (seed % 10 == 0)
            CHECK_OK(wcast_window_detach(run.window));
    }
    atomic_store(&stops, true);
    CHECK_EQ(pthread_join(thread, NULL), 0);
    end(&run);
}

TEST(a_window_has_the_tensors_named_and_refuses_bad_input) {
    stage run;
    const wcast_window *other;
    start(&run, WCAST_HOST, 0);
    CHECK_FAILS(wcast_window_open(run.subscriber, (const char *[]){"e"}, 1, &other),
                WCAST_ERR_MISMATCH, "nothing is stored under \"e\"");
    CHECK_FAILS(wcast_window_open(run.subscriber, (const char *[]){"a", "a"}, 2, &other),
                WCAST_ERR_INVALID, "twice");
    CHECK_FAILS(wcast_window_open(NULL, NULL, 0, &other), WCAST_ERR_INVALID, "NULL");
    CHECK_FAILS(wcast_window_show(run.window, NULL), WCAST_ERR_INVALID, "snapshot");
    wcast_window_close(run.window);
    CHECK_OK(wcast_window_open(run.subscriber, (const char *[]){"c", "a"}, 2, &run.window));
    CHECK_OK(show(&run, publish(run.publisher, &run.learner, 1)));
    CHECK_OK(wcast_window_detach(run.window));
    CHECK_EQ(run.window->count, 2);
    CHECK_EQ(run.window->tensors[0].name[0], 'c');
    tensor_check(&run.window->tensors[0], 1);
    tensor_check(&run.window->tensors[1], 1);
    end(&run);
}

TEST(a_window_refuses_other_tensors_and_keeps_its_version) {
    stage run;
    start(&run, WCAST_HOST, 0);
    advance(&run, 1);
    run.learner.tensors[1].dtype = WCAST_UINT32;
    take_over(&run, WCAST_HOST, 0);
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    run.subscriber = subscribe(WCAST_HOST);
    CHECK_FAILS(show(&run, publish(run.publisher, &run.learner, 2)), WCAST_ERR_MISMATCH, "\"b\"");
    weights_check(run.window->tensors, 1);
    end(&run);
}

TEST(a_window_refuses_device_memory) {
    require_gpus(1);
    stage run;
    start(&run, test_device(), 0);
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    run.subscriber = subscribe(test_device());
    CHECK_FAILS(show(&run, publish(run.publisher, &run.learner, 1)), WCAST_ERR_INVALID, "GPU");
    end(&run);
}
