/* What dead jobs left is removed by later creates, and nothing else is. */
#include "support/check.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { READY };

static wcast_publisher *create_named(const char *kind, long number) {
    char name[64];
    snprintf(name, sizeof name, "%s-%ld", kind, number);
    wcast_publisher *publisher;
    wcast_tensor scalar = {.name = "x", .dtype = WCAST_INT32};
    CHECK_OK(wcast_publisher_create(name, &scalar, 1, NULL, &publisher));
    return publisher;
}

static void count(const char *name, void *total) {
    (void)name;
    ++*(int *)total;
}

static int objects(void) {
    int total = 0;
    CHECK_OK(wcast_objects_list(count, &total));
    return total;
}

CHILD(hold_a_channel_and_a_pool) {
    wcast_pool *pool;
    create_named("dead", argument);
    CHECK_OK(wcast_pool_create("frames", &(wcast_tensor){.name = "x", .dtype = WCAST_INT8}, 1, NULL,
                               &pool));
    flag_raise(READY);
    pause();
}

static void leave_two_dead_objects(void) {
    long before = flag_value(READY);
    pid_t child = SPAWN(hold_a_channel_and_a_pool, 0);
    flag_await(READY, before + 1);
    kill_child(child);
}

TEST(a_create_removes_dead_objects_and_leaves_the_ownerless_and_the_foreign) {
    wcast_subscriber *reader;
    wcast_publisher *gone = create_named("ownerless", 0);
    CHECK_OK(wcast_subscriber_open("ownerless-0", NULL, &reader));
    CHECK_OK(wcast_publisher_close(gone));
    char notes[256];
    snprintf(notes, sizeof notes, "%s/weightcast.notes", getenv("WEIGHTCAST_DIR"));
    FILE *foreign = fopen(notes, "w");
    CHECK(foreign && fputs("not ours", foreign) >= 0 && fclose(foreign) == 0);
    leave_two_dead_objects();
    CHECK_EQ(objects(), 4);
    CHECK_OK(wcast_publisher_close(create_named("later", 0)));
    CHECK_EQ(objects(), 2);
    CHECK_OK(wcast_subscriber_close(reader));
    CHECK_EQ(unlink(notes), 0);
}

TEST(among_many_live_objects_the_dead_go_within_a_few_creates) {
    enum { LIVE = 100 };
    wcast_publisher *live[LIVE];
    for (int i = 0; i < LIVE; i++)
        live[i] = create_named("live", i);
    leave_two_dead_objects();
    for (int i = 0; i < 4; i++)
        CHECK_OK(wcast_publisher_close(create_named("later", i)));
    CHECK_EQ(objects(), LIVE);
    for (int i = 0; i < LIVE; i++)
        CHECK_OK(wcast_publisher_close(live[i]));
}

/* Each of its creates looks at the objects that the others are making, opening and removing. */
CHILD(create_and_open_in_a_loop) {
    char name[64];
    snprintf(name, sizeof name, "busy-%ld", argument);
    wcast_subscriber_options at_once = WCAST_SUBSCRIBER_OPTIONS_INIT;
    at_once.timeout_ns = 0;
    for (int round = 0; round < 200; round++) {
        wcast_publisher *publisher = create_named("busy", argument);
        wcast_subscriber *subscriber;
        CHECK_OK(wcast_subscriber_open(name, &at_once, &subscriber));
        CHECK_OK(wcast_publisher_close(publisher));
        CHECK_OK(wcast_subscriber_close(subscriber));
    }
}

TEST(concurrent_creates_never_remove_each_others_objects) {
    pid_t children[4];
    for (int i = 0; i < 4; i++)
        children[i] = SPAWN(create_and_open_in_a_loop, i);
    for (int i = 0; i < 4; i++)
        join_child(children[i]);
    CHECK_EQ(objects(), 0);
}
