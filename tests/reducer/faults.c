/* A worker that also folds meets a fault at every step, while the owner contributes and folds too.
 * Each contribution is a power of four, so the total of all versions shows how often each was
 * counted. */
#include "faults/sweep.h"
#include "kit.h"

enum { ELEMENTS = 600, OWNER_FIRST = 8 /* the power of the owner's first */ };

typedef struct notes {
    unsigned begun, returned; /* the victim's contributions */
} notes;

static double power(unsigned index) {
    return (double)(UINT64_C(1) << 2 * index);
}

/* Two tensors are always contributed together, so that half of one contribution shows. A sum gets
 * the third only with the victim's first contribution, and must have zeros for it otherwise. */
enum { RARE = 2, TENSORS };

typedef struct gradients {
    vector vectors[TENSORS];
    wcast_tensor tensors[TENSORS];
} gradients;

static void gradients_create(gradients *g) {
    static const char *const names[TENSORS] = {"a", "b", "rare"};
    for (int i = 0; i < TENSORS; i++) {
        vector_create(&g->vectors[i], names[i], WCAST_FLOAT64, i == RARE ? 1 : ELEMENTS,
                      test_device());
        g->tensors[i] = g->vectors[i].tensor;
    }
}

static void gradients_free(gradients *g) {
    for (int i = 0; i < TENSORS; i++)
        vector_free(&g->vectors[i]);
}

static wcast_status contribute(wcast_reducer *reducer, gradients *g, double value) {
    wcast_contribute_options options = WCAST_CONTRIBUTE_OPTIONS_INIT;
    options.timeout_ns = 0;
    wcast_reduction reduction;
    CHECK_OK(wcast_reducer_reduction(reducer, &reduction));
    size_t count = reduction == WCAST_MEAN || value == power(0) ? TENSORS : RARE;
    for (size_t i = 0; i < count; i++)
        vector_fill(&g->vectors[i], value);
    wcast_status status = wcast_reducer_contribute(reducer, g->tensors, count, &options);
    return status == WCAST_OK ? wcast_reducer_flush(reducer, WCAST_FOREVER) : status;
}

static wcast_status fold(wcast_reducer *reducer, bool norm) {
    wcast_fold_options options = WCAST_FOLD_OPTIONS_INIT;
    options.timeout_ns = 0;
    options.norm = norm;
    return wcast_reducer_fold(reducer, &options, NULL);
}

/* A stopped victim may hold the writer lock; nothing else keeps the owner waiting. */
static bool succeeded(wcast_status status) {
    if (status == WCAST_ERR_TIMEOUT && victim_is_stopped())
        return false;
    CHECK_OK(status);
    return true;
}

typedef struct tally {
    wcast_reducer *reducer;
    gradients seen;
    uint64_t version;
    double total;
} tally;

/* The victim yields after each fold, so no version is missed. A mean is of one contribution or two,
 * and has a bit set for each. */
static void add_newest(tally *sums, wcast_reduction reduction) {
    uint64_t version;
    CHECK_OK(wcast_reducer_read(sums->reducer, sums->seen.tensors, TENSORS, NULL, &version));
    CHECK_OK(wcast_reducer_flush(sums->reducer, WCAST_FOREVER));
    if (version == sums->version)
        return;
    CHECK_EQ(version, ++sums->version);
    double value = vector_value(&sums->seen.vectors[0]);
    CHECK_VALUE(vector_value(&sums->seen.vectors[1]), value);
    CHECK_VALUE(vector_value(&sums->seen.vectors[RARE]),
                reduction == WCAST_MEAN ? value : (double)((uint64_t)value % 4));
    uint64_t doubled = (uint64_t)(2 * value);
    sums->total +=
        reduction == WCAST_MEAN && __builtin_popcountll(doubled) == 2 ? 2 * value : value;
}

static void check_total(double total, unsigned owner_count) {
    const notes *victim = sweep_notes();
    double want = 0;
    for (unsigned i = 0; i < owner_count; i++)
        want += power(OWNER_FIRST + i);
    for (unsigned i = 0; i < victim->returned; i++)
        want += power(i);
    if (victim->begun == victim->returned || total != want + power(victim->returned))
        CHECK_VALUE(total, want);
}

static void play_owner(wcast_reduction reduction) {
    gradients own;
    tally sums = {.version = 1};
    gradients_create(&own);
    gradients_create(&sums.seen);
    wcast_reducer_options options = options_for(reduction);
    options.workers = 2;
    options.load_initial = true;
    vector_fill(&own.vectors[RARE], -1);
    sums.reducer = create(own.tensors, TENSORS, options);
    unsigned count = 0;
    for (bool is_running = true; is_running;) {
        is_running = victim_run();
        add_newest(&sums, reduction);
        if (!is_running || victim_is_stopped()) {
            succeeded(fold(sums.reducer, false));
            add_newest(&sums, reduction);
        }
        count += succeeded(contribute(sums.reducer, &own, power(OWNER_FIRST + count)));
        add_newest(&sums, reduction);
    }
    wcast_reducer *successor = attach(WCAST_NO_RANK); /* the victim's entry is to be had */
    CHECK_OK(contribute(successor, &own, power(OWNER_FIRST + count++)));
    CHECK_OK(fold(successor, false));
    add_newest(&sums, reduction);
    check_total(sums.total, count);
    CHECK_OK(wcast_reducer_close(successor));
    CHECK_OK(wcast_reducer_close(sums.reducer));
    gradients_free(&own);
    gradients_free(&sums.seen);
}

static void owner_of_a_sum(void) {
    play_owner(WCAST_SUM);
}

static void owner_of_a_mean(void) {
    play_owner(WCAST_MEAN);
}

static void contribute_and_fold(void) {
    notes *progress = sweep_notes();
    gradients own;
    gradients_create(&own);
    wcast_reducer *reducer;
    SURVIVE(wcast_reducer_attach(NAME, 0, 0, &reducer));
    for (unsigned i = 0; i < 4; i++) {
        progress->begun++;
        SURVIVE(contribute(reducer, &own, power(i)));
        progress->returned++;
        victim_yield();
        if (i == 2) {
            SURVIVE(fold(reducer, true));
            victim_yield();
        }
    }
    victim_begins("close");
    wcast_reducer_close(reducer);
    gradients_free(&own);
}
SWEEPS(a_worker_in_a_sum, owner_of_a_sum, contribute_and_fold)
SWEEPS(a_worker_in_a_mean, owner_of_a_mean, contribute_and_fold)

/* Wherever the worker stands, a successor starts afresh. None of the worker's calls may fail. */
static void owners_that_start_afresh(void) {
    wcast_tensor x = {.name = "x", .data = &(double){0}, .dtype = WCAST_FLOAT64};
    wcast_reducer_options options = options_for(WCAST_MEAN);
    options.load_initial = options.afresh = true;
    options.timeout_ns = 0;
    wcast_reducer *owner = create(&x, 1, options);
    for (victim_run(); victim_run();) { /* the first run ends when it has attached */
        CHECK_OK(wcast_reducer_close(owner));
        succeeded(wcast_reducer_create(NAME, &x, 1, &options, &owner));
    }
    CHECK_OK(wcast_reducer_close(owner));
}

static void use_every_call(void) {
    wcast_tensor x = {.name = "x", .data = &(double){1}, .dtype = WCAST_FLOAT64};
    wcast_reducer *reducer;
    SURVIVE(wcast_reducer_attach(NAME, 0, 0, &reducer));
    victim_yield();
    SURVIVE(wcast_reducer_contribute(reducer, &x, 1, NULL));
    SURVIVE(wcast_reducer_contribute(reducer, &x, 1, NULL));
    SURVIVE(wcast_reducer_fold(reducer, NULL, NULL));
    SURVIVE(wcast_reducer_load(reducer, &x, 1, 0, NULL));
    SURVIVE(wcast_reducer_read(reducer, &x, 1, NULL, NULL));
    victim_begins("close");
    wcast_reducer_close(reducer);
}

TEST(a_worker_is_stopped_while_its_state_is_replaced) {
    sweep(FAULT_STOP, owners_that_start_afresh, use_every_call);
}
