/* Host publish and pull against the best flat copy of the same bytes, and what casts, partial
 * publishes and waking cost. Usage: bench_copy [NAME...], where a name is a model's or "wake". */
#include "flat.h"
#include "rig.h"
#include "wake.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PUBLISH, PULL, BOTH, STEPS, MAX_FLATS = 4, TURN_BYTES = 16 << 20 };

static char folder[] = "/dev/shm/wcast-bench-XXXXXX";
static size_t wrong_in_all;

/* One way from the learner to the actor: a channel, or else flat copies. A channel whose readers
 * keep up alternates between two slots, so the flat copies do too. */
typedef struct contender {
    channel *channel;
    char *slots[2];
    bool stream;
    unsigned threads, version;
    series times[STEPS];
} contender;

static void take_step(const rig *r, contender *c, int step) {
    if (c->channel)
        (step == PUBLISH ? channel_publish : channel_pull)(c->channel);
    else if (step == PUBLISH)
        flat_copy(c->slots[++c->version % 2], r->learner_block, r->model.size_bytes, c->stream,
                  c->threads);
    else
        flat_copy(r->actor_block, c->slots[c->version % 2], r->model.size_bytes, c->stream,
                  c->threads);
}

/* The untimed versions put the cache in the state that this contender's own loop leaves. */
static void take_turn(const rig *r, contender *c, int untimed, int timed) {
    double spent[BOTH] = {0};
    for (int version = -untimed; version < timed; version++) {
        for (int step = PUBLISH; step <= PULL; step++) {
            double start = now_seconds();
            take_step(r, c, step);
            spent[step] += version < 0 ? 0 : (now_seconds() - start) / timed;
        }
    }
    series_add(&c->times[PUBLISH], spent[PUBLISH]);
    series_add(&c->times[PULL], spent[PULL]);
    series_add(&c->times[BOTH], spent[PUBLISH] + spent[PULL]);
}

static void race(const rig *r, contender *all, int count) {
    size_t size = r->model.size_bytes;
    int rounds = size < TURN_BYTES ? 101 : size < 16 * TURN_BYTES ? 31 : 11;
    for (int round = 0; round < rounds; round++) {
        for (int i = 0; i < count; i++) {
            contender *c = &all[(i + round) % count];
            /* A partial publish always fits in the cache. */
            bool is_cached = size < TURN_BYTES || (c->channel && c->channel->options.only);
            take_turn(r, c, is_cached || round == 0 ? 2 : 0, is_cached ? 8 : 1);
        }
    }
}

static size_t count_wrong(channel *c) {
    size_t wrong = channel_count_wrong(c);
    wrong_in_all += wrong;
    return wrong;
}

static double kibibytes_beyond_slots(const channel *c) {
    double bytes = -(double)c->slots * (double)c->rig->model.size_bytes;
    DIR *files = opendir(folder);
    must_system(files, folder);
    struct stat status;
    for (struct dirent *file; (file = readdir(files));)
        if (fstatat(dirfd(files), file->d_name, &status, 0) == 0 && S_ISREG(status.st_mode))
            bytes += (double)status.st_size;
    closedir(files);
    return bytes / 1024;
}

static void print_step(const rig *r, const contender *all, int count, int step) {
    const contender *best = &all[1];
    for (const contender *flat = all + 2; flat < all + count; flat++)
        if (series_median(&flat->times[step]) < series_median(&best->times[step]))
            best = flat;
    double seconds = series_median(&all->times[step]), size = (double)r->model.size_bytes;
    printf(" | %10.1f %5.1f %5.1f %s/%-2u %5.2f", seconds * 1e6, size / seconds / 1e9,
           size / series_median(&best->times[step]) / 1e9, best->stream ? "stream" : "memcpy",
           best->threads, median_ratio(&best->times[step], &all->times[step]));
}

/* A flat copy may leave its other threads idle, as the library may. */
static void compare_with_flat(const char *name, rig *r, unsigned threads) {
    static contender all[1 + MAX_FLATS];
    channel plain = channel_open(r, "plain", WCAST_DTYPE_NONE);
    char *slots = map_shared(2 * r->block_bytes);
    int count = 0;
    all[count++] = (contender){.channel = &plain};
    for (int way = 0; way < (threads > 1 ? MAX_FLATS : 2); way++)
        all[count++] = (contender){.slots = {slots, slots + r->block_bytes},
                                   .stream = way % 2,
                                   .threads = way < 2 ? threads : 1};
    race(r, all, count);
    printf("%-12s %7zu %7.1f %3u", name, r->model.count, (double)r->model.size_bytes / 1e6,
           threads);
    print_step(r, all, count, PUBLISH);
    print_step(r, all, count, PULL);
    printf(" | %9.0f %5zu\n", kibibytes_beyond_slots(&plain), count_wrong(&plain));
    munmap(slots, 2 * r->block_bytes);
    channel_close(&plain);
}

static void print_ratio(const char *name, unsigned threads, const char *what, const series *ours,
                        const series *baseline, size_t wrong) {
    printf("%-12s %3u  %-44s %9.1f %9.1f %7.4f %5zu\n", name, threads, what,
           series_median(ours) * 1e6, series_median(baseline) * 1e6, median_ratio(ours, baseline),
           wrong);
}

/* Races a channel with a plain one, and closes it. */
static void compare_with_plain(const char *name, const char *what, channel *varied, int step) {
    static contender pair[2];
    channel plain = channel_open(varied->rig, "plain", WCAST_DTYPE_NONE);
    pair[0] = (contender){.channel = varied};
    pair[1] = (contender){.channel = &plain};
    race(varied->rig, pair, 2);
    print_ratio(name, wcast_threads(), what, &pair[0].times[step], &pair[1].times[step],
                count_wrong(varied));
    channel_close(&plain);
    channel_close(varied);
}

static void compare_cast(const char *name, rig *r, unsigned threads __attribute__((unused))) {
    channel cast = channel_open(r, "cast", WCAST_BFLOAT16);
    compare_with_plain(name, "publish as bfloat16 / as float32", &cast, PUBLISH);
}

/* The last weight matrices that fit in 1% of the bytes. */
static void compare_partial(const char *name, rig *r, unsigned threads __attribute__((unused))) {
    const char *only[16];
    channel partial = channel_open(r, "partial", WCAST_DTYPE_NONE);
    size_t chosen = 0, bytes = 0;
    for (size_t i = r->model.count; i-- > 0 && chosen < sizeof only / sizeof *only;) {
        size_t size = wcast_tensor_size(&r->learner[i]);
        if (r->learner[i].rank >= 2 && (bytes + size) * 100 <= r->model.size_bytes) {
            only[chosen++] = r->learner[i].name;
            bytes += size;
        }
    }
    partial.options.only = only;
    partial.options.only_count = chosen;
    char what[64];
    snprintf(what, sizeof what, "publish and pull of %.2f%% / of all",
             100.0 * (double)bytes / (double)r->model.size_bytes);
    compare_with_plain(name, what, &partial, BOTH);
}

static void compare_wake(bool in_place) {
    series through_channel = {.count = 0}, through_futex = {.count = 0};
    size_t wrong = measure_wake(in_place, &through_channel, &through_futex);
    wrong_in_all += wrong;
    print_ratio("wake", 1,
                in_place ? "commit until woken / bare futex" : "publish until woken / bare futex",
                &through_channel, &through_futex, wrong);
}

static char **chosen_names;

static bool is_chosen(const char *name) {
    for (char **chosen = chosen_names; *chosen; chosen++)
        if (strcmp(*chosen, name) == 0)
            return true;
    return !*chosen_names;
}

/* At one thread and at all. */
static void run(void (*compare)(const char *, rig *, unsigned), const char *name, model m) {
    if (!is_chosen(name)) {
        model_free(&m);
        return;
    }
    rig r = rig_create(m);
    wcast_set_threads(1);
    compare(name, &r, 1);
    wcast_set_threads(0);
    if (wcast_threads() > 1)
        compare(name, &r, wcast_threads());
    rig_free(&r);
}

int main(int argc __attribute__((unused)), char **argv) {
    static const char step[] = " | %10s  GB/s  flat by           of";
    chosen_names = argv + 1;
    must_system(mkdtemp(folder), folder);
    setenv("WEIGHTCAST_DIR", folder, 1);
    setvbuf(stdout, NULL, _IOLBF, 0);
    print_hardware();

    printf("%-12s %7s %7s %3s", "model", "tensors", "MB", "thr");
    printf(step, "publish us");
    printf(step, "pull us");
    puts(" | extra KiB wrong");
    run(compare_with_flat, "policy", model_policy());
    run(compare_with_flat, "resnet50", model_resnet50(1));
    run(compare_with_flat, "gpt2", model_gpt2());
    run(compare_with_flat, "resnet50x10", model_resnet50(10));
    run(compare_with_flat, "tiny1k", model_tiny(1000));
    run(compare_with_flat, "tiny10k", model_tiny(10000));
    run(compare_with_flat, "tiny100k", model_tiny(100000));

    printf("\n%-12s %3s  %-44s %9s %9s %7s %5s\n", "model", "thr", "a / b", "a us", "b us", "ratio",
           "wrong");
    run(compare_cast, "policy", model_policy());
    run(compare_cast, "resnet50", model_resnet50(1));
    run(compare_cast, "gpt2", model_gpt2());
    run(compare_partial, "resnet50", model_resnet50(1));
    if (is_chosen("wake")) {
        compare_wake(true);
        compare_wake(false);
    }
    rmdir(folder);
    return wrong_in_all != 0;
}
