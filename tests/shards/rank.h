/* One rank's share of a small model that is cut in every way, and whose every element follows from
 * a seed. A version's step is its seed. */
#ifndef TESTS_SHARDS_RANK_H
#define TESTS_SHARDS_RANK_H

#include "support/memory.h"

#define NAME "policy"
#define PATIENCE_NS (100 * WCAST_SECOND)
#define BRIEF_NS (WCAST_SECOND / 50)

enum {
    ROWS,       /* cut unevenly along its first dimension */
    COLUMNS,    /* along its second, and stored transposed */
    MIDDLE,     /* along the second of three, which leaves a third rank nothing */
    LAST,       /* held by the last rank alone */
    REPLICATED, /* held by all, with other values on each: rank 0's count */
    SCALAR,     /* likewise */
    ROWS_TIED,
    LAST_TIED,
    TENSOR_COUNT
};

/* Must not move. */
typedef struct rank {
    wcast_group group;
    wcast_device device;
    wcast_tensor tensors[TENSOR_COUNT];
    wcast_shard shards[TENSOR_COUNT];
    int64_t shapes[TENSOR_COUNT][3], transposed[2];
    wcast_publisher_options options;
    wcast_publish_options publishing;
    wcast_publisher *publisher;
} rank;

/* The host in a host test, and else a GPU of that rank's own as far as there are enough. */
wcast_device device_of(uint32_t number);

/* A group of 1 holds the whole model. */
void rank_init(rank *self, uint32_t number, uint32_t size, wcast_device device);
wcast_status rank_create(rank *self);
void rank_fill(rank *self, int64_t seed);

/* Fills, publishes and flushes. `version` may be NULL. */
wcast_status rank_publish(rank *self, int64_t seed, uint64_t *version);

/* Closes the publisher, which must go well, and frees the shards. */
void rank_end(rank *self);

/* Runs `part` for each rank: rank 0's here, and the others as that CHILD, given its number. */
#define RUN_RANKS(size, child) run_ranks(size, #child, child)
void run_ranks(uint32_t size, const char *name, void (*part)(long));

/* Fails unless whole tensors, in the order above, are all from that seed. */
void check_tensor(const wcast_tensor *wholes, int index, int64_t seed);
void check_tensors(const wcast_tensor *wholes, int64_t seed);

/* A subscriber that reads where the slots are. */
wcast_subscriber *subscribe(void);

/* The newest version must have that number, and be whole from that seed. */
void expect(uint64_t version, int64_t seed);

#endif
