/* Fuzzes a channel's files. An input is a list of wounds to the control segment and the arena of a
 * channel that someone holds open. Then it is inspected, read, published to and taken over: any of
 * that may fail with a message, but none may crash or hang. */
#include "target.h"

#include "channel/protocol/control.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <weightcast/weightcast.h>

#define NAME "fuzzed"

enum { TENSORS = 4, TRUNCATE = 0xff };

/* Four bytes of input. It replaces one 32-bit word of a region, or cuts the file off there. */
typedef struct wound {
    uint8_t region, word, kind, value;
} wound;

static const struct region {
    bool in_arena;
    size_t offset, size_bytes;
} regions[] = {
    {false, 0, offsetof(wc_segment_header, roster)},
    {false, offsetof(wc_segment_header, roster), 3 * sizeof(wc_entry)},
    {false, sizeof(wc_segment_header), 128},
    {false, sizeof(wc_segment_header), sizeof(wc_control)},
    {true, 0, 32},
    {true, 0, offsetof(wc_arena_header, slot_headers) + 3 * sizeof(wc_slot_header)},
    {true, sizeof(wc_arena_header), 400}, /* the modified versions and the table */
    {true, offsetof(wc_arena_header, descriptors), 3 * sizeof(wc_export_descriptor)},
};

long fuzz_accepted;

static float floats[6];
static int64_t counter;
static const int64_t shape[] = {2, 3}, no_elements[] = {0};
static const wcast_tensor tensors[TENSORS] = {
    {.name = "weight", .data = floats, .dtype = WCAST_FLOAT32, .rank = 2, .shape = shape},
    {.name = "tied", .data = floats, .dtype = WCAST_FLOAT32, .rank = 2, .shape = shape},
    {.name = "counter", .data = &counter, .dtype = WCAST_INT64},
    {.name = "empty", .dtype = WCAST_BOOL, .rank = 1, .shape = no_elements}};

static bool ok(wcast_status status) {
    if (status != WCAST_OK)
        require_printable(wcast_last_error());
    return status == WCAST_OK;
}

static uint32_t wounded(uint32_t word, wound harm) {
    switch (harm.kind % 5) {
    case 0:
        return harm.value;
    case 1:
        return UINT32_MAX - harm.value;
    case 2:
        return word + (uint32_t)(int8_t)harm.value;
    case 3:
        return word ^ UINT32_C(1) << harm.value % 32;
    default:
        return harm.value * UINT32_C(0x01010101);
    }
}

static void inflict(const wc_path *segment, wound harm) {
    const struct region *region = &regions[harm.region % (sizeof regions / sizeof *regions)];
    off_t offset = (off_t)(region->offset + 4 * (size_t)harm.word % region->size_bytes);
    wc_path path = region->in_arena ? wc_path_data_file(segment, 1) : *segment;
    int fd = open(path.text, O_RDWR);
    uint32_t word;
    REQUIRE(fd >= 0);
    if (harm.kind == TRUNCATE) {
        REQUIRE(ftruncate(fd, offset) == 0);
    } else if (pread(fd, &word, sizeof word, offset) == sizeof word) {
        word = wounded(word, harm);
        REQUIRE(pwrite(fd, &word, sizeof word, offset) == sizeof word);
    }
    close(fd);
}

static void touch_tensors(const wcast_tensor *described, size_t count) {
    for (size_t i = 0; i < count; i++) {
        touch_bytes(described[i].name, strlen(described[i].name));
        touch_bytes(described[i].data, wcast_tensor_size(&described[i]));
    }
}

static bool read_from(wcast_subscriber *subscriber) {
    static wcast_version held;
    wcast_pull_options options = WCAST_PULL_OPTIONS_INIT;
    options.timeout_ns = 0;
    const wcast_snapshot *snapshot;
    if (!subscriber)
        return false;
    ok(wcast_subscriber_wait(subscriber, NULL, 0, NULL));
    if (ok(wcast_subscriber_snapshot(subscriber, 0, &snapshot))) {
        touch_tensors(snapshot->tensors, snapshot->count);
        REQUIRE(ok(wcast_snapshot_release(snapshot, NULL)));
    }
    return ok(wcast_subscriber_pull(subscriber, tensors, TENSORS, &options, &held));
}

static void publish_and_close(wcast_publisher *publisher) {
    wcast_publish_options options = WCAST_PUBLISH_OPTIONS_INIT;
    options.timeout_ns = 0;
    options.only = &tensors[2].name;
    options.only_count = 1;
    const wcast_tensor *slot;
    size_t count;
    for (int i = 0; i < 2; i++)
        ok(wcast_publisher_publish(publisher, tensors, TENSORS, &options, NULL));
    if (ok(wcast_publisher_claim(publisher, &options, &slot, &count))) {
        touch_tensors(slot, count);
        REQUIRE(ok(wcast_publisher_commit(publisher, NULL)));
    }
    REQUIRE(ok(wcast_publisher_close(publisher)));
}

static wcast_status create(wcast_publisher **publisher) {
    wcast_publisher_options options = WCAST_PUBLISHER_OPTIONS_INIT;
    options.slots = 3;
    options.timeout_ns = 0;
    return wcast_publisher_create(NAME, tensors, TENSORS, &options, publisher);
}

static void use_channel(void) {
    wcast_subscriber_options options = WCAST_SUBSCRIBER_OPTIONS_INIT;
    options.device = WCAST_HOST;
    options.timeout_ns = 0;
    wcast_subscriber *subscriber;
    wcast_publisher *publisher;
    ok(wcast_subscriber_open(NAME, &options, &subscriber));
    fuzz_accepted += read_from(subscriber);
    const wcast_stats *stats;
    if (ok(wcast_stats_read(NAME, &stats)))
        wcast_stats_free(stats);
    if (ok(wcast_publisher_attach(NAME, 0, &publisher)))
        publish_and_close(publisher);
    read_from(subscriber);
    if (ok(create(&publisher)))
        publish_and_close(publisher);
    read_from(subscriber);
    REQUIRE(ok(wcast_subscriber_close(subscriber)));
}

static void remove_file(const wc_path *path, void *unused) {
    (void)unused;
    REQUIRE(unlink(path->text) == 0);
}

/* The holder is a bare lock: a process that had the files mapped would fault once they are cut. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    wc_path path;
    wc_locks holder;
    wcast_publisher *publisher;
    REQUIRE(ok(wc_path_of(NAME, &path)) && ok(create(&publisher)));
    REQUIRE(ok(wc_locks_open(&holder, &path, false)));
    REQUIRE(ok(wc_lock(&holder, WC_BYTE_LIFETIME, WC_SHARED)));
    publish_and_close(publisher);
    for (; size >= sizeof(wound); data += sizeof(wound), size -= sizeof(wound))
        inflict(&path, (wound){data[0], data[1], data[2], data[3]});
    use_channel();
    wc_locks_close(&holder);
    REQUIRE(ok(wc_path_each(path.text, remove_file, NULL)));
    return 0;
}
