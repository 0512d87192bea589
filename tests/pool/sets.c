/* Short ways to make the tests' pool, and to fill, pass and check its sets. */
#include "sets.h"

const wcast_tensor set_tensors[2] = {
    {.name = "image", .dtype = WCAST_FLOAT32, .rank = 2, .shape = (const int64_t[]){20, 30}},
    {.name = "label", .dtype = WCAST_INT64, .rank = 1, .shape = (const int64_t[]){LABELS}},
};

wcast_status try_create(uint32_t sets, int64_t expiry_ns, wcast_pool **pool) {
    wcast_pool_options options = WCAST_POOL_OPTIONS_INIT;
    options.sets = sets;
    options.expiry_ns = expiry_ns;
    return wcast_pool_create(POOL, set_tensors, 2, &options, pool);
}

wcast_pool *create_pool(uint32_t sets, int64_t expiry_ns) {
    wcast_pool *pool;
    CHECK_OK(try_create(sets, expiry_ns, &pool));
    return pool;
}

wcast_pool *create_spilling_pool(uint32_t sets) {
    wcast_pool_options options = WCAST_POOL_OPTIONS_INIT;
    options.sets = sets;
    options.spills = true;
    wcast_pool *pool;
    CHECK_OK(wcast_pool_create(POOL, set_tensors, 2, &options, &pool));
    return pool;
}

wcast_pool *attach_pool(void) {
    wcast_pool *pool;
    CHECK_OK(wcast_pool_attach(POOL, 0, &pool));
    return pool;
}

const wcast_buffer_set *acquire(wcast_pool *pool) {
    const wcast_buffer_set *set;
    CHECK_OK(wcast_pool_acquire(pool, 0, &set));
    return set;
}

const wcast_buffer_set *redeem(wcast_pool *pool, uint64_t ticket) {
    const wcast_buffer_set *set;
    CHECK_OK(wcast_pool_redeem(pool, ticket, &set));
    return set;
}

const wcast_buffer_set *get(wcast_pool *pool) {
    const wcast_buffer_set *set;
    CHECK_OK(wcast_pool_get(pool, 0, &set));
    return set;
}

void put_stamped(wcast_pool *pool, int stamp) {
    const wcast_buffer_set *set = acquire(pool);
    stamp_set(set, stamp);
    CHECK_OK(wcast_buffer_set_put(set));
    wcast_buffer_set_release(set);
}

int get_stamp(wcast_pool *pool) {
    const wcast_buffer_set *set;
    wcast_status status = wcast_pool_get(pool, 0, &set);
    if (status != WCAST_OK) {
        CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "a set to be put");
        return -1;
    }
    int stamp = stamp_of(set);
    wcast_buffer_set_release(set);
    return stamp;
}

uint64_t send_stamped(wcast_pool *pool, int stamp) {
    uint64_t ticket;
    const wcast_buffer_set *set = acquire(pool);
    stamp_set(set, stamp);
    CHECK_OK(wcast_buffer_set_send(set, &ticket));
    wcast_buffer_set_release(set);
    return ticket;
}

void stamp_set(const wcast_buffer_set *set, int stamp) {
    for (int i = 0; i < PIXELS; i++)
        ((float *)set->tensors[0].data)[i] = (float)(stamp + i);
    for (int i = 0; i < LABELS; i++)
        ((int64_t *)set->tensors[1].data)[i] = stamp - i;
}

void check_stamp(const wcast_tensor *tensors, int stamp) {
    float image[PIXELS];
    int64_t label[LABELS];
    test_read(tensors[0].device, image, tensors[0].data, sizeof image);
    test_read(tensors[1].device, label, tensors[1].data, sizeof label);
    for (int i = 0; i < PIXELS; i++)
        CHECK_EQ(image[i], stamp + i);
    for (int i = 0; i < LABELS; i++)
        CHECK_EQ(label[i], stamp - i);
}

int stamp_of(const wcast_buffer_set *set) {
    int stamp = (int)*(const int64_t *)set->tensors[1].data;
    check_stamp(set->tensors, stamp);
    return stamp;
}

const wc_storage *storage_of(const wcast_pool *pool) {
    return (const wc_storage *)pool; /* a handle's first member */
}

int free_sets(wcast_pool *pool) {
    const wcast_buffer_set *set;
    wcast_status status = wcast_pool_acquire(pool, 0, &set);
    if (status != WCAST_OK) {
        CHECK_FAILS(status, WCAST_ERR_TIMEOUT, "a free set");
        return 0;
    }
    stamp_set(set, -1000);
    int others = free_sets(pool);
    wcast_buffer_set_release(set);
    return 1 + others;
}

copy copy_create(wcast_device device) {
    copy self = {{set_tensors[0], set_tensors[1]}};
    for (int i = 0; i < 2; i++) {
        self.tensors[i].device = device;
        self.tensors[i].data = test_alloc(device, wcast_tensor_size(&self.tensors[i]));
    }
    return self;
}

void copy_free(copy *self) {
    for (int i = 0; i < 2; i++)
        test_free(self->tensors[i].device, self->tensors[i].data);
}
