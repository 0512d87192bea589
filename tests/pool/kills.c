/* Producers and consumers are killed at random under load, and every set is accounted for.
 * POOL_KILLS and POOL_SEED choose another run. */
#include "sets.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SETS = 6, CONSUMERS = 2, WORKERS = 5, STAMPS_PER_KILL = 200 };

typedef enum progress { FILLING, PUTTING, PUT } progress;

typedef struct record {
    _Atomic progress progress;
    _Atomic pid_t consumer;
} record;

/* Shared by the test and its workers. */
static struct {
    atomic_int stamps, allowed, delivered;
    _Atomic uint64_t participant_ids[WORKERS];
    record records[];
} * shared;

static void deliver(int stamp, pid_t consumer) {
    CHECK(stamp >= 0 && stamp < shared->stamps);
    CHECK(shared->records[stamp].progress != FILLING);
    pid_t earlier = atomic_exchange(&shared->records[stamp].consumer, consumer);
    if (earlier != 0)
        FAIL("set %d went to pid %d and to pid %d", stamp, earlier, consumer);
    shared->delivered++;
}

static wcast_status produce(wcast_pool *pool) {
    const wcast_buffer_set *set;
    WC_TRY(wcast_pool_acquire(pool, WCAST_FOREVER, &set));
    int stamp = shared->stamps;
    wcast_status status = WCAST_OK;
    if (stamp < shared->allowed &&
        atomic_compare_exchange_strong(&shared->stamps, &stamp, stamp + 1)) {
        stamp_set(set, stamp);
        shared->records[stamp].progress = PUTTING;
        status = wcast_buffer_set_put(set);
        shared->records[stamp].progress = status == WCAST_OK ? PUT : FILLING;
    } else {
        usleep(20);
    }
    wcast_buffer_set_release(set);
    return status;
}

static wcast_status consume(wcast_pool *pool) {
    const wcast_buffer_set *set;
    WC_TRY(wcast_pool_get(pool, WCAST_FOREVER, &set));
    int stamp = stamp_of(set);
    deliver(stamp, getpid());
    check_stamp(set->tensors, stamp);
    wcast_buffer_set_release(set);
    return WCAST_OK;
}

/* Worker 0 is the owner. Tickets never expire and no wait has a timeout, so neither can help. */
static pid_t start(int worker) {
    shared->participant_ids[worker] = 0;
    pid_t child = fork_bound();
    if (child != 0)
        return child;
    wcast_pool *pool = worker == 0 ? create_pool(SETS, WCAST_FOREVER) : attach_pool();
    shared->participant_ids[worker] = storage_of(pool)->segment.participant_id;
    while ((worker < CONSUMERS ? consume : produce)(pool) == WCAST_OK) {
    }
    CHECK(wcast_peer_finished());
    _exit(wcast_pool_close(pool));
}

/* A set that a consumer holds as it dies was delivered to it, even if it had no time to say so. */
static void deliver_what_it_holds(wcast_pool *pool, int worker, pid_t pid) {
    const wc_storage *storage = storage_of(pool);
    uint64_t id = shared->participant_ids[worker];
    for (uint32_t i = 0; id != 0 && i < SETS * WC_HOLD_COUNT; i++) {
        wc_hold_id hold = {i / WC_HOLD_COUNT, i % WC_HOLD_COUNT};
        if (atomic_load(wc_hold_at(storage, hold)) != id)
            continue;
        wcast_tensor tensors[2];
        wc_layout_describe(&storage->groups->layout, "",
                           wc_storage_set(storage, storage->groups, hold.set), WCAST_HOST, tensors);
        int stamp = stamp_of(&(wcast_buffer_set){.tensors = tensors});
        if (shared->records[stamp].consumer != pid)
            deliver(stamp, pid);
    }
}

static void kill_worker(wcast_pool *pool, int worker, pid_t pid) {
    int status = 0;
    CHECK_EQ(kill(pid, SIGSTOP), 0);
    CHECK_EQ(waitpid(pid, &status, WUNTRACED), pid);
    CHECK(WIFSTOPPED(status));
    if (worker < CONSUMERS)
        deliver_what_it_holds(pool, worker, pid);
    kill_child(pid);
}

static void await_opening(int worker) {
    for (; shared->participant_ids[worker] == 0; usleep(20))
        check_children();
}

TEST(no_set_is_lost_or_delivered_twice_or_half_written) {
    long kills = setting("POOL_KILLS", SANITIZED ? 100 : 1000);
    uint64_t random = (uint64_t)setting("POOL_SEED", 1);
    size_t size_bytes = sizeof *shared + (size_t)kills * STAMPS_PER_KILL * sizeof(record);
    shared = mmap(NULL, size_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    wcast_pool *creator = create_pool(SETS, WCAST_FOREVER), *pool = attach_pool();
    CHECK_OK(wcast_pool_abandon(creator));
    pid_t pids[WORKERS];
    for (int worker = 0; worker < WORKERS; worker++)
        pids[worker] = start(worker);

    for (long round = 0; round < kills; round++) {
        int victim = (int)(next_random(&random) % WORKERS);
        await_opening(victim);
        int awaited = shared->delivered + 1 + (int)(next_random(&random) % 20);
        for (shared->allowed = shared->stamps + STAMPS_PER_KILL; shared->delivered < awaited;
             usleep(20))
            check_children();
        kill_worker(pool, victim, pids[victim]);
        pids[victim] = start(victim);
    }

    await_opening(0); /* a takeover would undo the shutdown */
    CHECK_OK(wcast_pool_shutdown(pool));
    for (int worker = 0; worker < WORKERS; worker++)
        join_child(pids[worker]);
    int cut_short = 0;
    for (int stamp = 0; stamp < shared->stamps; stamp++) {
        if (shared->records[stamp].progress == PUT && shared->records[stamp].consumer == 0)
            FAIL("set %d was put and never got", stamp);
        cut_short += shared->records[stamp].progress != PUT;
    }
    printf("%ld kills, %d sets delivered, %d cut short\n", kills, shared->delivered, cut_short);
    wcast_pool *successor = create_pool(SETS, WCAST_FOREVER);
    CHECK_EQ(free_sets(successor), SETS);
    CHECK_OK(wcast_pool_close(successor));
    CHECK_OK(wcast_pool_close(pool));
    munmap(shared, size_bytes);
}
