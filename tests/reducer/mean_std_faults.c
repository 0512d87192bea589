/* A process that updates running statistics meets a fault at every step. Each batch has its own
 * power of two of rows, so the count shows which batches were counted, and from those follow the
 * mean and the variance. */
#include "faults/sweep.h"
#include "kit.h"

#include <math.h>

enum { COLUMNS = 3, VICTIM_BATCHES = 2, OWNER_BATCH = VICTIM_BATCHES };
enum { OWNER_ROWS = 1 << OWNER_BATCH };

typedef struct notes {
    int begun, returned; /* the victim's updates */
} notes;

static double value_in(int batch) {
    return 1e9 + 3 * batch;
}

/* Every element is the same, and a stride of 0 makes the batch go by way of a private copy. */
static wcast_status update(wcast_mean_std *stats, int index) {
    vector v;
    vector_create(&v, NULL, WCAST_FLOAT64, COLUMNS, test_device());
    vector_fill(&v, value_in(index));
    wcast_tensor batch = v.tensor;
    batch.rank = 2;
    batch.shape = (int64_t[]){1 << index, COLUMNS};
    batch.strides = (int64_t[]){0, 1};
    wcast_status status = wcast_mean_std_update(stats, &batch, 0, NULL);
    vector_free(&v);
    return status;
}

/* A stopped victim may hold the writer lock; nothing else keeps the scene waiting. */
static bool succeeded(wcast_status status) {
    if (status == WCAST_ERR_TIMEOUT && victim_is_stopped())
        return false;
    CHECK_OK(status);
    return true;
}

/* Checks that the statistics are those of whole batches, and returns their count. A read never
 * waits, wherever the victim stands. */
static int64_t check_whole(wcast_mean_std *stats) {
    double mean[COLUMNS], var[COLUMNS], sum = 0, squares = 0;
    wcast_moments got = {0, mean, var, NULL};
    CHECK_OK(wcast_mean_std_read(stats, &got));
    for (int batch = 0; batch <= OWNER_BATCH; batch++) {
        int64_t rows = got.count & (batch == OWNER_BATCH ? -OWNER_ROWS : 1 << batch);
        double gap = value_in(batch) - value_in(0);
        sum += (double)rows * gap;
        squares += (double)rows * gap * gap;
    }
    double rows = (double)got.count, shift = sum / rows;
    for (int i = 0; i < COLUMNS; i++) {
        CHECK(got.count ? fabs(mean[i] - value_in(0) - shift) < 1e-6 : mean[i] == 0);
        CHECK(got.count ? fabs(var[i] - (squares / rows - shift * shift)) < 1e-12 : var[i] == 1);
    }
    return got.count;
}

static void check_counted_once(wcast_mean_std *stats, int64_t own_rows) {
    const notes *victim = sweep_notes();
    int64_t theirs = check_whole(stats) - own_rows;
    if (theirs != (1 << victim->begun) - 1)
        CHECK_EQ(theirs, (1 << victim->returned) - 1);
}

static wcast_status create_stats(bool afresh, wcast_mean_std **stats) {
    wcast_mean_std_options options = WCAST_MEAN_STD_OPTIONS_INIT;
    options.timeout_ns = 0;
    options.afresh = afresh;
    return wcast_mean_std_create(NAME, &(int64_t){COLUMNS}, 1, &options, stats);
}

static void update_beside_the_victim(wcast_mean_std *stats) {
    int64_t own_rows = 0;
    for (bool is_running = true; is_running;) {
        is_running = victim_run();
        check_counted_once(stats, own_rows);
        own_rows += succeeded(update(stats, OWNER_BATCH)) ? OWNER_ROWS : 0;
        check_counted_once(stats, own_rows);
    }
    CHECK_OK(wcast_mean_std_close(stats));
}

static void update_and_close(wcast_mean_std *stats) {
    notes *progress = sweep_notes();
    victim_yield();
    for (int batch = 0; batch < VICTIM_BATCHES; batch++) {
        progress->begun++;
        SURVIVE(update(stats, batch));
        progress->returned++;
    }
    SURVIVE(wcast_mean_std_read(stats, &(wcast_moments){0}));
    victim_begins("close");
    wcast_mean_std_close(stats);
}

static void owner(void) {
    wcast_mean_std *stats;
    CHECK_OK(create_stats(false, &stats));
    update_beside_the_victim(stats);
}

static void worker(void) {
    wcast_mean_std *stats;
    SURVIVE(wcast_mean_std_attach(NAME, 0, &stats));
    update_and_close(stats);
}
SWEEPS(a_worker_of_running_statistics, owner, worker)

static void worker_without_an_owner(void) {
    wcast_mean_std *first, *stats;
    CHECK_OK(create_stats(false, &first));
    CHECK_OK(wcast_mean_std_attach(NAME, 0, &stats));
    CHECK_OK(wcast_mean_std_abandon(first));
    update_beside_the_victim(stats);
}

static void successor(void) {
    wcast_mean_std *stats;
    SURVIVE(create_stats(false, &stats));
    update_and_close(stats);
}

TEST(a_successor_of_running_statistics_is_killed) {
    sweep(FAULT_KILL, worker_without_an_owner, successor);
}

static void worker_of_old_statistics(void) {
    wcast_mean_std *first, *stats;
    CHECK_OK(create_stats(false, &first));
    CHECK_OK(wcast_mean_std_attach(NAME, 0, &stats));
    CHECK_OK(update(stats, OWNER_BATCH));
    CHECK_OK(wcast_mean_std_abandon(first));
    while (victim_run()) {
    }
    int64_t rows = check_whole(stats);
    CHECK(rows == 0 || fault_struck(FAULT_KILL));
    CHECK_OK(update(stats, OWNER_BATCH));
    CHECK_EQ(check_whole(stats), rows + OWNER_ROWS);
    CHECK_OK(wcast_mean_std_close(stats));
}

static void successor_that_starts_afresh(void) {
    wcast_mean_std *stats;
    SURVIVE(create_stats(true, &stats));
    victim_begins("close");
    wcast_mean_std_close(stats);
}

TEST(a_successor_that_starts_afresh_is_killed) {
    sweep(FAULT_KILL, worker_of_old_statistics, successor_that_starts_afresh);
}

/* None of the worker's calls may fail for having been overtaken. */
static void owners_of_fresh_statistics(void) {
    wcast_mean_std *stats;
    CHECK_OK(create_stats(true, &stats));
    for (victim_run(); victim_run();) {
        CHECK_OK(wcast_mean_std_close(stats));
        if (succeeded(create_stats(true, &stats)))
            CHECK_EQ(check_whole(stats), 0);
    }
    CHECK_OK(wcast_mean_std_close(stats));
}

TEST(a_worker_is_stopped_while_its_statistics_are_replaced) {
    sweep(FAULT_STOP, owners_of_fresh_statistics, worker);
}
