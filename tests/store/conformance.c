/* What store.h promises of every kind of storage. */
#include "store/kit.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define TEXT(text) text, strlen(text)

TEST(kinds_give_back_the_bytes_of_any_size) {
    open_log("sizes");
    static uint64_t data[(9 << 20) / sizeof(uint64_t)];
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof data / sizeof *data; i++)
        data[i] = next_random(&seed);
    const size_t sizes[] = {0, 1, 65537, sizeof data - 3, 100};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        char key[WC_MAX_KEY];
        snprintf(key, sizeof key, "part-%zu.bin", i);
        CHECK_OK(wc_store_put(&writer, key, data, sizes[i]));
        CHECK_OK(wc_store_sync(&writer, key));
        CHECK_OK(wc_store_get(&reader, key, sizes[i], &got, NULL));
        CHECK_EQ(got.size, sizes[i]);
        CHECK(got.buffer.at && memcmp(got.buffer.at, data, got.size) == 0);
        if (sizes[i] > 0)
            CHECK_FAILS(wc_store_get(&reader, key, sizes[i] - 1, &got, NULL), WCAST_ERR_REFUSED,
                        "longer than");
    }
}

TEST(kinds_tell_what_is_missing) {
    open_stores("missing");
    wc_tag tag = {""};
    CHECK_FAILS(wc_store_get(&reader, "head", 100, &got, &tag), WCAST_ERR_NOT_FOUND, "/head: ");
    CHECK(!*listed("") && !*listed("hosts/"));
    tag = open_log("missing");
    CHECK_FAILS(wc_store_get(&reader, "hosts/1f", 100, &got, NULL), WCAST_ERR_NOT_FOUND,
                "missing/hosts/1f: ");
    CHECK_OK(wc_store_get(&reader, "head", 100, &got, &tag));
    for (int i = 0; i < 2; i++)
        CHECK_OK(wc_store_remove(&writer, "head"));
    CHECK_OK(wc_store_remove(&writer, "hosts/1f"));
    CHECK_OK(wc_store_sync(&writer, "head"));
    CHECK_FAILS(wc_store_get(&reader, "head", 100, &got, &tag), WCAST_ERR_NOT_FOUND, "");
    CHECK(!*tag.text);
}

/* They all have one size, and come within a second or so. */
TEST(kinds_show_each_replacement_at_once) {
    wc_tag written = open_log("fresh"), seen = {""};
    for (int i = 0; i < 20; i++) {
        char text[16];
        snprintf(text, sizeof text, "%05d", i);
        CHECK_OK(wc_store_replace(&writer, "head", TEXT(text), i < 10 ? &written : NULL));
        for (int again = 0; again < 2; again++) {
            wc_tag before = seen;
            CHECK_OK(wc_store_get(&reader, "head", 100, &got, &seen));
            CHECK(got.size == 5 && memcmp(got.buffer.at, text, 5) == 0);
            CHECK_EQ(strcmp(before.text, seen.text) == 0, again);
        }
    }
}

TEST(kinds_replace_only_what_the_writer_expects) {
    wc_tag first = open_log("conditions"), none = {""}, second = {""};
    CHECK_FAILS(wc_store_replace(&writer, "head", TEXT("wrong"), &none), WCAST_ERR_EXISTS,
                "another writer");
    CHECK_OK(wc_store_get(&writer, "head", 100, &got, &second));
    CHECK(strcmp(first.text, second.text) == 0);
    CHECK_OK(wc_store_replace(&writer, "head", TEXT("second"), &second));
    CHECK_FAILS(wc_store_replace(&writer, "head", TEXT("wrong"), &first), WCAST_ERR_EXISTS, "");
    CHECK(has_text("head", "second"));
    CHECK_OK(wc_store_remove(&writer, "head"));
    CHECK_FAILS(wc_store_replace(&writer, "head", TEXT("wrong"), &second), WCAST_ERR_EXISTS, "");
    CHECK(!*listed(""));
}

enum { RACERS = 4, READY = 0, TRIED, WON };

/* It uses the stores of its parent, whose connections must survive that. */
static void race(int racer, long rounds) {
    for (int round = 1; round <= rounds; round++) {
        wc_tag tag = {""};
        wcast_status status = wc_store_get(&writer, "raced", 100, &got, &tag);
        CHECK_EQ(status, round == 1 ? WCAST_ERR_NOT_FOUND : WCAST_OK);
        flag_raise(READY);
        flag_await(READY, round * RACERS);
        char text[32];
        snprintf(text, sizeof text, "%d by %d", round, racer);
        status = wc_store_replace(&writer, "raced", TEXT(text), &tag);
        CHECK(status == WCAST_OK || status == WCAST_ERR_EXISTS);
        if (status == WCAST_OK)
            flag_raise(WON);
        flag_raise(TRIED);
        flag_await(TRIED, round * RACERS);
        CHECK_EQ(flag_value(WON), round);
        tag = (wc_tag){""};
        CHECK_OK(wc_store_get(&reader, "raced", 100, &got, &tag));
        bool is_own = got.size == strlen(text) && memcmp(got.buffer.at, TEXT(text)) == 0;
        CHECK_EQ(is_own, status == WCAST_OK);
    }
    wc_store_close(&writer);
    wc_store_close(&reader);
}

TEST(kinds_let_exactly_one_of_several_racing_writers_win) {
    open_log("race");
    CHECK(has_text("head", "first"));
    long rounds = setting("STORE_RACES", 200);
    pid_t racers[RACERS];
    for (int i = 0; i < RACERS; i++)
        if ((racers[i] = fork_bound()) == 0) {
            race(i, rounds);
            _exit(0);
        }
    flag_await(TRIED, rounds * RACERS);
    for (int i = 0; i < RACERS; i++)
        join_child(racers[i]);
    CHECK(has_text("head", "first"));
}

TEST(kinds_list_more_keys_than_a_page_holds) {
    enum { COUNT = 1100 };
    static char expected[COUNT * sizeof "0000 "];
    open_log("pages");
    for (int i = 0; i < COUNT; i++) {
        char key[WC_MAX_KEY];
        snprintf(key, sizeof key, "hosts/%04d", i);
        CHECK_OK(wc_store_replace(&writer, key, TEXT(""), NULL));
        snprintf(expected + strlen(expected), sizeof "0000 ", "%04d ", i);
    }
    CHECK(strcmp(listed("hosts/"), expected) == 0);
    CHECK(strcmp(listed(""), "head ") == 0);
}

/* Some of these would be another's if they were not escaped, or were escaped twice. */
TEST(kinds_keep_logs_of_odd_names_apart) {
    static const char *const names[] = {"a",     "ab",          "a b",   "a+b", "a%20b",  "a%2520b",
                                        "a?b=c", "a#b",         "a%2Fb", "a&b", "a&amp;", "<Key>",
                                        "größe", "模型 🙂", "'\"*",  "..a", "a;b,c:d"};
    enum { COUNT = sizeof names / sizeof *names };
    for (int i = 0; i < COUNT; i++) {
        open_log(names[i]);
        CHECK_OK(wc_store_put(&writer, "name", TEXT(names[i])));
    }
    for (int i = 0; i < COUNT; i++) {
        open_stores(names[i]);
        CHECK(has_text("name", names[i]));
        if (strcmp(listed(""), "head name ") != 0)
            FAIL("the log %s lists as \"%s\"", names[i], listed(""));
    }
}

TEST(kinds_list_the_keys_of_others_as_they_are) {
    open_log("others");
    const char *const keys[] = {"a b", "a+b%41", "x<&>\"'", "é\t", "deeper/down"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
        CHECK_OK(wc_store_put(&writer, keys[i], TEXT("theirs")));
    CHECK(strcmp(listed(""), "a b a+b%41 head x<&>\"' é\t ") == 0);
}

static bool always(void *context) {
    (void)context;
    return true;
}

TEST(kinds_begin_nothing_once_told_to_stop) {
    open_log("stop");
    writer.config.should_stop = always;
    CHECK_FAILS(wc_store_remove(&writer, "head"), WCAST_ERR_INTERRUPTED, "interrupted");
    CHECK(has_text("head", "first"));
}
