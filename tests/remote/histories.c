/* Random histories of a job that spans hosts. No reader may ever hold other bits than the learner's
 * under a run and a number, and all must end on the last version.
 *
 * REMOTE_SEED is the first history's seed, REMOTE_HISTORIES their count, and REMOTE_VERBOSE=1
 * prints each event. A seed replays the events, but not the order in which the library's threads
 * run. */
#include "job.h"
#include "stored.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { EVENTS = 60, USED_HOSTS = 3, MOST_KEPT = 4, SMALL_BYTES = 8192, READY = 0, GO };

/* An open may have nothing to wait for but a later event. */
#define BRIEF_NS (20 * MILLISECOND)

typedef struct history {
    uint64_t random;
    bool may_damage;
    int64_t model_bytes;
    learner trainer;
    uint64_t kept[MOST_KEPT]; /* numbers, or 0 */
    actor readers[USED_HOSTS];
    pid_t fetchers[USED_HOSTS];

    bool is_damaged;
    bool may_have_strays; /* a writer that was replaced leaves its last parts to the next */
    uint64_t highest;     /* number that the log has been seen to have */
    stored_head old_head;
    size_t old_head_bytes;
} history;

static uint64_t below(history *self, uint64_t limit) {
    return next_random(&self->random) % limit;
}

/* Reading. */

/* A subscriber refuses a successor's other tensors, and is then opened again. */
static void read_on(history *self, int host, uint64_t number, int64_t open_ns) {
    actor *reader = &self->readers[host];
    wcast_status status = reader->subscriber ? WCAST_OK : actor_try_open(reader, host, open_ns);
    if (status == WCAST_OK)
        status = actor_pull(reader, number, 0);
    if (status == WCAST_ERR_MISMATCH)
        actor_close(reader);
    else if (status != WCAST_OK && status != WCAST_ERR_TIMEOUT && status != WCAST_ERR_PEER_LOST &&
             !(status == WCAST_ERR_NOT_FOUND && number != 0) &&
             !(status == WCAST_ERR_REFUSED && self->is_damaged))
        FAIL("status %d on host %d: %s", status, host, wcast_last_error());
}

static bool holds_last(history *self, int host) {
    read_on(self, host, 0, WCAST_SECOND);
    const wcast_version *held = &self->readers[host].held, *last = &self->trainer.last;
    return held->number == last->number && held->channel_id == last->channel_id;
}

static void read_newest(history *self) {
    read_on(self, (int)below(self, USED_HOSTS), 0, BRIEF_NS);
}

static void read_kept(history *self) {
    int host = (int)below(self, USED_HOSTS);
    read_on(self, host, self->kept[below(self, MOST_KEPT)], BRIEF_NS);
}

static void close_reader(history *self) {
    actor_close(&self->readers[below(self, USED_HOSTS)]);
}

/* Whatever a reader of the log is given must be right, even while it is pruned or damaged. */
static void read_log(history *self) {
    wcast_log *log;
    wcast_status status = wcast_log_open(NAME, remote_folder(), &remote_options, &log);
    if (status == WCAST_ERR_REFUSED && self->is_damaged)
        return;
    CHECK_OK(status);
    for (const wcast_log_entry *entry = wcast_log_list(log)->entries; entry; entry = entry->next) {
        const wcast_snapshot *read;
        status = wcast_log_read(log, &entry->version, NULL, NULL, &read);
        if (status == WCAST_OK)
            check_version(read->version, read->tensors, read->count, read->meta);
        else if (status != WCAST_ERR_NOT_FOUND &&
                 !(status == WCAST_ERR_REFUSED && self->is_damaged))
            FAIL("status %d: %s", status, wcast_last_error());
    }
    wcast_log_close(log);
}

CHILD(fetcher_that_is_killed) {
    fetcher_open((int)argument);
    for (;;)
        pause();
}

static void start_or_kill_fetcher(history *self) {
    int host = (int)below(self, USED_HOSTS);
    if (self->fetchers[host])
        kill_child(self->fetchers[host]);
    self->fetchers[host] = self->fetchers[host] ? 0 : SPAWN(fetcher_that_is_killed, host);
}

/* Publishing. */

static unsigned any_changes(history *self) {
    static const unsigned sizes[] = {FEW, FEW, FEW, MANY, MANY, ALL};
    unsigned changes = sizes[below(self, 6)];
    changes |= below(self, 3) ? 0 : WITH_META;
    return changes | (below(self, 3) ? 0 : ONLY_ONE);
}

static void push(history *self, unsigned changes) {
    wcast_version version = learner_push(&self->trainer, changes);
    CHECK(version.number > self->highest);
    self->highest = version.number;
}

static void push_one(history *self) {
    push(self, any_changes(self));
}

static void push_many(history *self) {
    for (uint64_t count = below(self, 50); count > 0; count--)
        push_one(self);
}

/* Most of them are skipped. */
static void publish_burst(history *self) {
    for (uint64_t count = 1 + below(self, 8); count > 0; count--)
        learner_publish(&self->trainer, any_changes(self));
}

static void keep_or_release(history *self) {
    uint64_t *kept = &self->kept[below(self, MOST_KEPT)];
    unsigned changes = any_changes(self);
    if (*kept)
        CHECK_OK(wcast_publisher_release(self->trainer.publisher, *kept, PATIENCE_NS));
    *kept = *kept ? 0 : learner_publish(&self->trainer, changes | KEPT).number;
}

/* A damaged log gets a version that depends on nothing before it. */
static void catch_up(history *self) {
    int host = (int)below(self, USED_HOSTS);
    unsigned changes = any_changes(self);
    push(self, self->is_damaged ? ALL : changes);
    AWAIT(holds_last(self, host));
}

/* Restarts. */

/* A successor needs the head or its backup, and a resume needs a sound version. */
static void start_learner(history *self) {
    int host = (int)below(self, USED_HOSTS);
    bool changes_tensors = below(self, 4) == 0, resumes = below(self, 2) && !changes_tensors;
    self->model_bytes = changes_tensors ? SMALL_BYTES << below(self, 2) : self->model_bytes;
    learner_init(&self->trainer, host, self->model_bytes);
    wcast_status status = resumes ? learner_resume(&self->trainer) : WCAST_ERR_MISMATCH;
    if (status == WCAST_ERR_MISMATCH || (status == WCAST_ERR_REFUSED && self->is_damaged))
        status = learner_create(&self->trainer);
    CHECK_OK(status);
    memset(self->kept, 0, sizeof self->kept);
    self->old_head_bytes = 0;
    self->may_have_strays = false;
}

static void end_learner(history *self) {
    CHECK_OK(below(self, 2) ? learner_close(&self->trainer) : learner_abandon(&self->trainer));
}

static void restart(history *self) {
    end_learner(self);
    start_learner(self);
}

/* It publishes until it is killed or replaced. */
CHILD(other_learner) {
    learner trainer;
    remote_options.silence_ns = 20 * MILLISECOND;
    learner_init(&trainer, HOSTS - 1, argument);
    trainer.random ^= (uint64_t)flag_value(READY) << 32;
    CHECK_OK(learner_resume(&trainer) == WCAST_OK ? WCAST_OK : learner_create(&trainer));
    learner_push(&trainer, FEW);
    flag_raise(READY);
    wcast_status status = WCAST_OK;
    for (unsigned i = 0; status == WCAST_OK; i++, usleep(100))
        status = learner_try_publish(&trainer, i % 3);
    CHECK_FAILS(status, WCAST_ERR_EXISTS, "taken over");
    CHECK_EQ(learner_close(&trainer), WCAST_ERR_EXISTS);
}

/* Another learner has the log for a while. It is killed, or stopped and woken once it is replaced.
 */
static void lose_a_learner(history *self) {
    bool is_killed = below(self, 2);
    useconds_t life_us = (useconds_t)below(self, 5000);
    long started = flag_value(READY);
    end_learner(self);
    pid_t other = SPAWN(other_learner, self->model_bytes);
    flag_await(READY, started + 1);
    usleep(life_us);
    if (is_killed) {
        kill_child(other);
        reclaim_host(HOSTS - 1);
    } else {
        kill(other, SIGSTOP);
        CHECK_EQ(waitpid(other, NULL, WUNTRACED), other);
    }
    start_learner(self);
    push_one(self);
    if (!is_killed) {
        kill(other, SIGCONT);
        publish_burst(self);
        join_child(other);
        self->may_have_strays = true;
    }
}

/* The head's silence is long, so only a change of the head can end the rival's wait. */
CHILD(rival_pusher) {
    wcast_pusher *pusher;
    go_to_host(HOSTS - 2);
    CHECK_FAILS(wcast_pusher_open(NAME, remote_folder(), NULL, &pusher), WCAST_ERR_EXISTS, "");
    flag_raise(GO);
}

static void meet_a_rival(history *self) {
    long refused = flag_value(GO);
    pid_t rival = SPAWN(rival_pusher, 0);
    while (flag_value(GO) == refused) {
        push(self, FEW);
        check_children();
        usleep(1000);
    }
    join_child(rival);
}

/* Damage. */

static file_path any_part(history *self) {
    const stored_head *head = read_head(WC_HEAD_KEY);
    uint64_t index = next_random(&self->random);
    return head->is.entry_count ? part_file(head->entries[index % head->is.entry_count], 0)
                                : outside_file("nothing");
}

static void damage_part(history *self) {
    static char bytes[2][4 * SMALL_BYTES];
    file_path one = any_part(self), other = any_part(self);
    uint64_t way = below(self, 4), place = next_random(&self->random);
    size_t size_bytes = read_file(one, bytes[0], sizeof bytes[0]);
    size_t other_bytes = read_file(other, bytes[1], sizeof bytes[1]);
    if (!self->may_damage || size_bytes == 0 || other_bytes == 0)
        return;
    self->is_damaged = true;
    if (way == 0) {
        flip_bit(one, place);
    } else if (way == 1) {
        (void)!truncate(one.text, (off_t)(place % size_bytes));
    } else if (way == 2) {
        unlink(one.text);
    } else {
        write_file(one, bytes[1], other_bytes);
        write_file(other, bytes[0], size_bytes);
    }
    read_log(self);
}

/* A writer knows a damaged head for its own only by the backup. */
static void damage_head(history *self) {
    uint64_t place = next_random(&self->random);
    if (!self->may_damage)
        return;
    push(self, FEW);
    uint64_t writer = read_head(WC_HEAD_KEY)->is.writer;
    AWAIT(read_head(WC_BACKUP_KEY)->is.writer == writer);
    self->is_damaged = true;
    flip_bit(log_file(WC_HEAD_KEY), place);
}

/* As a cache or a restored copy would. The first call only saves one. */
static void bring_back_old_head(history *self) {
    if (self->may_damage && self->old_head_bytes != 0) {
        self->is_damaged = true;
        write_file(log_file(WC_HEAD_KEY), &self->old_head, self->old_head_bytes);
    } else {
        self->old_head_bytes =
            read_file(log_file(WC_HEAD_KEY), &self->old_head, sizeof self->old_head);
    }
}

#define EVENT(name, weight)                                                                        \
    { #name, name, weight }
static const struct event {
    const char *name;
    void (*happen)(history *);
    uint64_t weight;
} events[] = {EVENT(push_one, 16),      EVENT(push_many, 4),
              EVENT(publish_burst, 10), EVENT(keep_or_release, 10),
              EVENT(read_newest, 16),   EVENT(read_kept, 6),
              EVENT(read_log, 3),       EVENT(catch_up, 6),
              EVENT(close_reader, 3),   EVENT(start_or_kill_fetcher, 6),
              EVENT(restart, 6),        EVENT(lose_a_learner, 2),
              EVENT(meet_a_rival, 1),   EVENT(damage_part, 6),
              EVENT(damage_head, 2),    EVENT(bring_back_old_head, 3)};

static const struct event *any_event(history *self) {
    uint64_t total = 0;
    for (size_t i = 0; i < sizeof events / sizeof *events; i++)
        total += events[i].weight;
    const struct event *event = events;
    for (uint64_t dice = below(self, total); dice >= event->weight; event++)
        dice -= event->weight;
    return event;
}

static void finish(history *self) {
    push(self, self->is_damaged ? ALL : FEW);
    CHECK_OK(learner_close(&self->trainer));
    for (int host = 0; host < USED_HOSTS; host++) {
        AWAIT(holds_last(self, host));
        for (int i = 0; i < MOST_KEPT && !self->is_damaged; i++) {
            AWAIT(self->kept[i] == 0 || actor_keeps(&self->readers[host], self->kept[i]));
            CHECK_OK(actor_pull(&self->readers[host], self->kept[i], PATIENCE_NS));
        }
        if (self->fetchers[host])
            kill_child(self->fetchers[host]);
        actor_close(&self->readers[host]);
        reclaim_host(host);
    }
    if (self->is_damaged)
        read_log(self);
    else if (self->may_have_strays)
        CHECK(check_log() > 0);
    else
        check_finished_log(self->trainer.last);
}

CHILD(one_history) {
    static history self;
    self = (history){.random = (uint64_t)argument, .model_bytes = SMALL_BYTES};
    self.may_damage = below(&self, 2);
    remote_options.keeps_all = below(&self, 4) == 0;
    remote_options.silence_ns = 2 * WCAST_SECOND; /* so that no load lets a rival in */
    start_learner(&self);
    for (int i = 0; i < EVENTS; i++) {
        const struct event *event = any_event(&self);
        if (getenv("REMOTE_VERBOSE"))
            fprintf(stderr, "%s, after version %" PRIu64 " on host %d\n", event->name,
                    self.trainer.last.number, self.trainer.host);
        event->happen(&self);
    }
    finish(&self);
}

TEST(no_reader_ever_holds_other_bits_than_the_learners_and_all_end_on_the_last_version) {
    long first = setting("REMOTE_SEED", 1), count = setting("REMOTE_HISTORIES", SANITIZED ? 6 : 12);
    for (long seed = first; seed < first + count; seed++) {
        int status;
        pid_t child = SPAWN(one_history, seed);
        CHECK_EQ(waitpid(child, &status, 0), child);
        if (status != 0)
            FAIL("the history with REMOTE_SEED=%ld has failed", seed);
    }
}
