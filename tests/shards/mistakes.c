/* One rank's mistake is an error on every rank, which says whose and what it was. */
#include "rank.h"

/* Rank 1 makes each in turn. */
static const char *spoil_creation(rank *self, int which, bool spoils) {
    wcast_shard *rows = &self->shards[ROWS], *columns = &self->shards[COLUMNS];
    switch (which) {
    case 0:
        self->shapes[COLUMNS][1] -= spoils;
        return "\"columns\": the group's shards hold 240 of the 246 elements of float32[6, 41]";
    case 1:
        columns->offset[1] -= spoils;
        return "\"columns\": the shards of ranks 0 and 1 overlap";
    case 2:
        columns->offset[1] += spoils;
        return "at 22 in dimension 1, lies outside float32[6, 41]";
    case 3:
        columns->whole_shape[1] += spoils;
        return "\"columns\": the whole of it is float32[6, 42] here, but float32[6, 41] on rank 0";
    case 4:
        self->tensors[SCALAR].name = spoils ? "other" : "scalar";
        return "\"other\": rank 0 has no tensor of that name";
    case 5:
        rows->offset[0] -= spoils;
        return "\"rows\" and \"rows_tied\" are tied on rank 0";
    default:
        self->tensors[SCALAR].dtype = spoils ? WCAST_INT32 : WCAST_FLOAT32;
        return "\"scalar\": it is int32[] here, but this rank's shard is float32[]";
    }
}

CHILD(create_wrongly) {
    for (int which = 0; which <= 6; which++) {
        rank self;
        rank_init(&self, argument, 2, device_of(argument));
        const char *complaint = spoil_creation(&self, which, argument == 1);
        CHECK_FAILS(rank_create(&self), WCAST_ERR_MISMATCH, complaint);
        CHECK(!self.publisher);
        rank_end(&self);
    }
}

TEST(shards_that_do_not_tile_are_refused) {
    RUN_RANKS(2, create_wrongly);
}

CHILD(publish_wrongly) {
    rank self;
    bool spoils = argument == 1;
    rank_init(&self, argument, 2, device_of(argument));
    CHECK_OK(rank_create(&self));

    CHECK_FAILS(wcast_publisher_publish(self.publisher, self.tensors + spoils * 2,
                                        TENSOR_COUNT - spoils * 2, NULL, NULL),
                WCAST_ERR_MISMATCH, spoils ? "\"rows\" is missing" : "rank 1 gave up: tensor");
    CHECK_OK(rank_publish(&self, 1, NULL));

    CHECK_FAILS(rank_publish(&self, 2 + spoils, NULL), WCAST_ERR_MISMATCH,
                "rank 0 publishes step 2 and rank 1 step 3");
    CHECK_OK(rank_publish(&self, 2, NULL));

    self.publishing.only = (const char *[]){spoils ? "rows" : "columns"};
    self.publishing.only_count = 1;
    CHECK_FAILS(rank_publish(&self, 3, NULL), WCAST_ERR_MISMATCH, "differ in `only`");
    self.publishing.only = NULL;
    CHECK_OK(rank_publish(&self, 3, NULL));

    if (spoils)
        CHECK_OK(wcast_publisher_withdraw(self.publisher, "the loss is NaN"));
    else
        CHECK_FAILS(rank_publish(&self, 4, NULL), WCAST_ERR_INVALID,
                    "rank 1 gave up: the loss is NaN");
    CHECK_OK(rank_publish(&self, 5, NULL));
    if (argument == 0)
        expect(4, 5);
    rank_end(&self);
}

TEST(a_wrong_publish_fails_on_every_rank_and_the_next_succeeds) {
    RUN_RANKS(2, publish_wrongly);
}

TEST(a_rank_does_not_wait_for_ever_or_join_strangers) {
    rank self, stranger;
    rank_init(&stranger, 0, 1, test_device());
    rank_init(&self, 0, 2, test_device());
    self.options.timeout_ns = BRIEF_NS;
    CHECK_FAILS(rank_create(&self), WCAST_ERR_TIMEOUT, "waiting for rank 1 to join");
    self.group.rank = 1;
    CHECK_FAILS(rank_create(&self), WCAST_ERR_TIMEOUT, "to be created");
    CHECK_OK(rank_create(&stranger));
    CHECK_FAILS(rank_create(&self), WCAST_ERR_TIMEOUT, "a group of another size or id");
    CHECK_OK(rank_publish(&stranger, 1, NULL));
    rank_end(&stranger);
    rank_end(&self);
}

TEST(wrong_arguments_are_named) {
    rank self;
    const wcast_tensor *slot;
    size_t count;
    rank_init(&self, 0, 1, test_device());
    CHECK_FAILS(wcast_publisher_create_sharded(NAME, self.tensors, NULL, 1, self.group, NULL,
                                               &self.publisher),
                WCAST_ERR_INVALID, "shards");
    self.group = (wcast_group){1, 1, 0};
    CHECK_FAILS(rank_create(&self), WCAST_ERR_INVALID, "a group of 1 has no rank 1");
    self.group = (wcast_group){0, WCAST_MAX_GROUP_SIZE + 1, 0};
    CHECK_FAILS(rank_create(&self), WCAST_ERR_LIMIT, "past the limit of 256");
    self.group.rank_count = 1;
    self.options.ema_decay = 0.5;
    CHECK_FAILS(rank_create(&self), WCAST_ERR_INVALID, "a group cannot publish with an ema_decay");
    self.options.ema_decay = 0;
    CHECK_OK(rank_create(&self));
    CHECK_FAILS(wcast_publisher_claim(self.publisher, NULL, &slot, &count), WCAST_ERR_INVALID,
                "cannot fill a slot in place");
    CHECK_OK(wcast_publisher_close(self.publisher));
    CHECK_OK(wcast_publisher_create(NAME, self.tensors, TENSOR_COUNT, NULL, &self.publisher));
    CHECK_FAILS(wcast_publisher_withdraw(self.publisher, NULL), WCAST_ERR_INVALID,
                "only a sharded publisher");
    rank_end(&self);
}
