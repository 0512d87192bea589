/* What many participants cost in probes of their locks, which the program is linked to count. */
#include "idle.h"
#include "weights.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/resource.h>

static _Thread_local int probes;

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
int __real_fcntl(int fd, int command, ...);
int __wrap_fcntl(int fd, int command, void *argument);

int __wrap_fcntl(int fd, int command, void *argument) {
    probes += command == F_OFD_GETLK;
    return __real_fcntl(fd, command, argument);
}
/* NOLINTEND(bugprone-reserved-identifier) */

static job run;
static wc_segment readers[WCAST_MAX_PARTICIPANTS];

static wcast_status join(size_t index) {
    return wc_segment_open(&readers[index], &run.publisher->writer.channel->segment.path,
                           &wc_channel_kind, WC_PARTICIPANT_READER, NULL);
}

static void start_with(size_t count) {
    struct rlimit files;
    CHECK_EQ(getrlimit(RLIMIT_NOFILE, &files), 0);
    if (files.rlim_max < count + 64)
        skip("the process may not open that many files");
    files.rlim_cur = files.rlim_max;
    CHECK_EQ(setrlimit(RLIMIT_NOFILE, &files), 0);
    job_start(&run, WCAST_HOST, 0);
    for (size_t i = 0; i < count; i++)
        CHECK_OK(join(i));
}

/* Leaves its entry as a death would. */
static void lose(size_t index) {
    wc_locks_close(&readers[index].locks);
    wc_file_unmap(&readers[index].mapping);
}

static void end(void) {
    for (size_t i = WCAST_MAX_PARTICIPANTS; i-- > 0;)
        wc_segment_close(&readers[i]);
    job_end(&run);
}

static size_t roster_size(void) {
    return wc_roster_size(&run.publisher->writer.channel->segment);
}

TEST(a_join_seldom_asks_who_lives_but_finds_the_dead_in_a_full_roster) {
    const size_t last = WCAST_MAX_PARTICIPANTS - 3;
    start_with(last);
    probes = 0;
    CHECK_OK(join(last));
    CHECK_EQ(probes, 1); /* whether the segment does */
    CHECK_FAILS(join(last + 1), WCAST_ERR_LIMIT, "participants");
    lose(1000);
    CHECK_OK(join(1000));
    end();
}

TEST(a_roster_stays_small_while_its_readers_die_and_restart) {
    uint64_t random = 1;
    start_with(200);
    probes = 0;
    for (int restart = 0; restart < 500; restart++) {
        size_t index = next_random(&random) % 200;
        lose(index);
        CHECK_OK(join(index));
    }
    CHECK_EQ(roster_size(), 256);
    CHECK(probes < 10 * 500);
    end();
}

TEST(one_live_reader_vouches_for_a_slot_however_many_pin_it) {
    start_with(100);
    const wc_channel *channel = run.publisher->writer.channel;
    for (size_t i = 0; i < 100; i++)
        atomic_store(&readers[i].entry->words[WC_WORD_PINS], i == 70 ? 3 : 1);
    atomic_store(&readers[80].entry->words[WC_WORD_REVOCABLE_PINS], 4);
    lose(0), lose(70), lose(80);
    probes = 0;
    CHECK(wc_channel_drop_dead_pins(channel));
    CHECK_EQ(probes, 4);
    CHECK_EQ(wc_channel_pins(channel), 1);
    CHECK_EQ(wc_channel_revocable_pins(channel), 0);
    end();
}

TEST(only_live_readers_count_as_readers) {
    start_with(2);
    const wc_segment *segment = &run.publisher->writer.channel->segment;
    CHECK_OK(wcast_subscriber_close(run.subscriber));
    run.subscriber = NULL;
    lose(0);
    CHECK(wc_roster_any(segment, WC_PARTICIPANT_READER));
    CHECK(!wc_roster_any(&readers[1], WC_PARTICIPANT_READER));
    wc_roster_retire(&readers[1]);
    CHECK(!wc_roster_any(segment, WC_PARTICIPANT_READER));
    end();
}
