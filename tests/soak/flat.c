/* Memory, descriptors and shared files do not grow with use. */
#include "faults/payload.h"
#include "faults/usage.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

/* For malloc's caches, and stacks and code that are touched late. */
enum { HEAP_SLACK_BYTES = 16 << 10, RESIDENT_SLACK_KIB = 512 };

typedef struct footprint {
    usage held;
    long files, file_bytes, heap_bytes, resident_kib;
} footprint;

static long resident_kib(void) {
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status);
    long total = 0;
    for (char line[256]; fgets(line, sizeof line, status);)
        if (strncmp(line, "RssAnon:", 8) == 0 || strncmp(line, "RssShmem:", 9) == 0)
            total += strtol(strchr(line, ':') + 1, NULL, 10);
    fclose(status);
    return total;
}

static long bytes_of(const char *name) {
    struct stat file;
    CHECK_EQ(stat(shared_path(name), &file), 0);
    return file.st_blocks * 512;
}

static footprint measure(void) {
    return (footprint){usage_now(), shared_files(),
                       bytes_of("weightcast." CHANNEL) + bytes_of("weightcast." CHANNEL "#1"),
                       (long)mallinfo2().uordblks, resident_kib()};
}

/* Measures after a tenth of the rounds, and after all. */
static void check_flat(void (*round)(wcast_publisher *, wcast_subscriber *, payload *, long),
                       long rounds) {
    payload weights = payload_create(test_device());
    wcast_publisher *publisher;
    wcast_subscriber *subscriber;
    CHECK_OK(payload_own(&weights, 3, &publisher));
    CHECK_OK(payload_publish(&weights, publisher, 1));
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    footprint before = {0};
    for (long i = 0; i < rounds; i++) {
        if (i == rounds / 10)
            before = measure();
        round(publisher, subscriber, &weights, i);
    }
    footprint after = measure();
    printf("     %ld rounds: heap %+ld bytes, resident %+ld KiB\n", rounds,
           after.heap_bytes - before.heap_bytes, after.resident_kib - before.resident_kib);
    check_usage(before.held);
    CHECK_EQ(after.files, before.files);
    CHECK_EQ(after.file_bytes, before.file_bytes);
    /* A sanitizer holds freed memory back, and keeps a heap that mallinfo2 does not see. */
    CHECK(SANITIZED || after.heap_bytes <= before.heap_bytes + HEAP_SLACK_BYTES);
    CHECK(SANITIZED || after.resident_kib <= before.resident_kib + RESIDENT_SLACK_KIB);
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
    payload_free(&weights);
}

static void publish_and_read(wcast_publisher *publisher, wcast_subscriber *subscriber,
                             payload *weights, long round) {
    static wcast_version held;
    const wcast_snapshot *snapshot;
    wcast_publish_options options = payload_change(weights, 1 + round % 7, (uint64_t)round);
    CHECK_OK(wcast_publisher_publish(publisher, weights->tensors, PAYLOAD_TENSORS, &options, NULL));
    CHECK_OK(wcast_publisher_flush(publisher, WCAST_FOREVER));
    CHECK_OK(wcast_subscriber_pull(subscriber, weights->tensors, PAYLOAD_TENSORS, NULL, &held));
    CHECK_OK(wcast_subscriber_snapshot(subscriber, 0, &snapshot));
    CHECK_EQ(snapshot->version.number, round + 2);
    CHECK_OK(wcast_snapshot_release(snapshot, NULL));
    CHECK_OK(wcast_subscriber_flush(subscriber, WCAST_FOREVER));
}

TEST(nothing_grows_with_publishes) {
    bool is_slow = SANITIZED || test_device() != WCAST_HOST;
    check_flat(publish_and_read, is_slow ? setting("SOAK_PUBLISHES", 2000) : 1000000);
}

static void open_and_close(wcast_publisher *publisher, wcast_subscriber *subscriber,
                           payload *weights, long round) {
    wcast_publisher *other;
    CHECK_OK(wcast_publisher_attach(CHANNEL, 0, &publisher));
    CHECK_OK(wcast_subscriber_open(CHANNEL, NULL, &subscriber));
    CHECK_OK(wcast_publisher_create("other", weights->tensors, PAYLOAD_TENSORS, NULL, &other));
    CHECK_OK(payload_publish(weights, publisher, (uint64_t)round));
    CHECK_EQ(payload_pull(weights, subscriber), round + 2);
    CHECK_OK(wcast_publisher_close(other));
    CHECK_OK(wcast_subscriber_close(subscriber));
    CHECK_OK(wcast_publisher_close(publisher));
}

TEST(nothing_grows_with_opens_and_closes) {
    if (test_device() != WCAST_HOST)
        skip(
            "the simulator's own heap keeps every destroyed event; the sweeps count a GPU's leaks");
    check_flat(open_and_close, SANITIZED ? 100 : 1000);
}
