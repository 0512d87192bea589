/* The pool that these tests use, and contents that show whose they are. */
#ifndef TESTS_POOL_SETS_H
#define TESTS_POOL_SETS_H

#include "pool/control.h"
#include "support/memory.h"

#define POOL "frames"
enum { PIXELS = 600, LABELS = 5 };

/* "image", float32[20, 30], and "label", int64[5]; without data. */
extern const wcast_tensor set_tensors[2];

wcast_status try_create(uint32_t sets, int64_t expiry_ns, wcast_pool **pool);

/* These must succeed at once. */
wcast_pool *create_pool(uint32_t sets, int64_t expiry_ns);
wcast_pool *create_spilling_pool(uint32_t sets);
wcast_pool *attach_pool(void);
const wcast_buffer_set *acquire(wcast_pool *pool);
const wcast_buffer_set *redeem(wcast_pool *pool, uint64_t ticket);
const wcast_buffer_set *get(wcast_pool *pool);

/* Fills a set with the stamp, puts it and releases it. */
void put_stamped(wcast_pool *pool, int stamp);

/* Gets a set, which must be whole, releases it and gives its stamp; -1 if the queue is empty. */
int get_stamp(wcast_pool *pool);

/* Fills a set with the stamp, sends it and releases it. */
uint64_t send_stamped(wcast_pool *pool, int stamp);

void stamp_set(const wcast_buffer_set *set, int stamp);

/* The stamp of a set, which must be whole. */
int stamp_of(const wcast_buffer_set *set);

/* The tensors may be on any device. */
void check_stamp(const wcast_tensor *tensors, int stamp);

/* Acquires all it can without waiting, scribbles on them, releases them and gives their number. */
int free_sets(wcast_pool *pool);

/* The shared memory behind a handle, to look into it or to backdate it. */
const wc_storage *storage_of(const wcast_pool *pool);

/* Memory for a copy of a set. */
typedef struct copy {
    wcast_tensor tensors[2];
} copy;
copy copy_create(wcast_device device);
void copy_free(copy *self);

#endif
