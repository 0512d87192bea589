/* Creating a sharded publisher. Each rank opens an ordinary one, joins the group, and works out
 * which box of each tensor its shard is. */
#include "channel/publisher/publisher.h"

#include "channel/protocol/learner.h"

#include <stdlib.h>
#include <string.h>

/* One rank's arguments, with each tensor also described as the whole that it is part of. */
typedef struct request {
    const wcast_tensor *parts;
    const wcast_shard *shards;
    wcast_tensor *wholes;
    size_t count;
    wcast_group group;
    wcast_publisher_options options;
    wc_path path;
    wc_wait wait;
} request;

/* Each whole tensor keeps its shard's address and strides, by which the layout finds tied
 * tensors. */
static wcast_status describe_wholes(request *asked) {
    WC_TRY(wc_tensors_check(asked->parts, asked->count));
    asked->wholes = calloc(asked->count + 1, sizeof *asked->wholes);
    if (!asked->wholes)
        return wc_fail_memory();
    for (size_t i = 0; i < asked->count; i++) {
        asked->wholes[i] = asked->parts[i];
        asked->wholes[i].shape = asked->shards[i].whole_shape;
        if (wc_tensor_elements(&asked->parts[i]) == 0)
            asked->wholes[i].data = NULL;
    }
    return wc_tensors_check(asked->wholes, asked->count);
}

static wcast_status create_as_owner(request *asked, wcast_publisher **out) {
    WC_TRY(wc_publisher_create(&asked->path, asked->wholes, asked->count, &asked->options, out));
    wcast_publisher *publisher = *out;
    return wc_commit_state_create(&publisher->group.state, publisher->writer.channel, asked->group,
                                  publisher->layout.count);
}

/* No publisher can attach to a mirror, but rank 0 may be about to make it a channel of its own. */
static wcast_status await_own_channel(request *asked) {
    wc_channel *channel;
    WC_TRY(wc_channel_open(&asked->path, WC_PARTICIPANT_OBSERVER, &asked->wait, &channel));
    wcast_status status = WCAST_OK;
    while (status == WCAST_OK && wc_channel_is_mirror(channel))
        status = wc_wait_on(&asked->wait, &channel->control->published,
                            "rank 0 to take over the mirror on this host");
    wc_channel_release(channel);
    return status;
}

/* Until the rank has joined, the arena that it opened may be a previous owner's. So it opens the
 * arena again afterwards. */
static wcast_status join_as_member(request *asked, wcast_publisher **out) {
    WC_TRY(await_own_channel(asked));
    WC_TRY(wc_publisher_attach(&asked->path, &asked->wait, out));
    wcast_publisher *publisher = *out;
    wc_commit_state *state = &publisher->group.state;
    WC_TRY(wc_commit_state_join(state, publisher->writer.channel, asked->group, &asked->wait));
    return wc_commit_abort(state, wc_publisher_reopen(publisher));
}

static wcast_status find_box(const request *asked, size_t position, const wc_layout *layout,
                             wc_box *boxes) {
    const wcast_tensor *whole = &asked->wholes[position];
    uint32_t index = wc_layout_find(layout, "", whole->name);
    if (index == WC_NO_TENSOR)
        return wc_fail(WCAST_ERR_MISMATCH, "rank 0 has no tensor of that name%s",
                       wc_layout_nearest(layout, "", whole->name).text);
    if (!wc_tensor_same_shape(whole, &layout->tensors[index]))
        return wc_fail(WCAST_ERR_MISMATCH, "the whole of it is %s here, but %s on rank 0",
                       wc_tensor_format(whole).text,
                       wc_tensor_format(&layout->tensors[index]).text);
    return wc_box_of(&asked->parts[position], asked->shards[position].offset, whole, &boxes[index]);
}

static wcast_status find_boxes(wcast_publisher *publisher, const request *asked) {
    const wc_layout *layout = &publisher->layout;
    wc_box *boxes = publisher->group.boxes = calloc(layout->count, sizeof *boxes);
    publisher->copier.binding.boxes = boxes;
    if (!boxes)
        return wc_fail_memory();
    for (size_t i = 0; i < asked->count; i++)
        WC_TRY(wc_about(find_box(asked, i, layout, boxes), "tensor", asked->parts[i].name));
    for (uint32_t i = 0; i < layout->count; i++)
        if (memcmp(&boxes[i], &boxes[layout->locations[i].root], sizeof(wc_box)) != 0)
            return wc_fail(WCAST_ERR_MISMATCH,
                           "tensors \"%.200s\" and \"%.200s\" are tied on rank 0, but this rank "
                           "does not hold the same shard of both",
                           layout->tensors[layout->locations[i].root].name,
                           layout->tensors[i].name);
    return WCAST_OK;
}

/* Shards without any data are only described, and are checked at the first publish. */
static wcast_status check_shards(wc_binding *source, const request *asked) {
    bool has_data = false;
    for (size_t i = 0; i < asked->count; i++)
        has_data |= asked->parts[i].data != NULL;
    if (!has_data && asked->count == source->layout->count)
        return WCAST_OK;
    WC_TRY(wc_bind(source, asked->parts, asked->count));
    return wc_binding_require(source, source->first_absent);
}

/* Maps the slots for the GPU that the shards are on, even if they are all empty. */
static wcast_status map_slots(wcast_publisher *publisher, const request *asked) {
    wcast_device gpu = publisher->copier.binding.gpu;
    wcast_status status =
        wc_arena_map_near(&publisher->writer.arena, gpu ? gpu : asked->parts[0].device);
    if (status == WCAST_ERR_UNAVAILABLE || status == WCAST_ERR_DEVICE)
        return wc_fail(status, "%s; every rank must map the slots, so keep them in host memory",
                       wcast_last_error());
    return status;
}

/* It waits for every rank to join first, so that all of them hear of one rank's mistake. */
static wcast_status form(wcast_publisher *publisher, request *asked) {
    WC_TRY(wc_commit_await(&publisher->group.state, WC_JOINED, &asked->wait));
    WC_TRY(find_boxes(publisher, asked));
    WC_TRY(check_shards(&publisher->copier.binding, asked));
    WC_TRY(map_slots(publisher, asked));
    return wc_group_form(&publisher->group, &asked->wait);
}

static wcast_status create(const char *name, request *asked, const wcast_publisher_options *given,
                           wcast_publisher **out) {
    wcast_group group = asked->group;
    WC_REQUIRE(asked->shards || asked->count == 0);
    WC_TRY(wc_read_options(&asked->options, given));
    if (asked->options.ema_decay != 0)
        return wc_fail(WCAST_ERR_INVALID, "a group cannot publish with an ema_decay");
    if (group.rank_count > WCAST_MAX_GROUP_SIZE)
        return wc_fail(WCAST_ERR_LIMIT, "a group of %u ranks is past the limit of %d",
                       group.rank_count, WCAST_MAX_GROUP_SIZE);
    if (group.rank >= group.rank_count)
        return wc_fail(WCAST_ERR_INVALID, "a group of %u has no rank %u", group.rank_count,
                       group.rank);
    WC_TRY(wc_path_of(name, &asked->path));
    WC_TRY(describe_wholes(asked));
    asked->wait = wc_wait_for(asked->options.timeout_ns);
    WC_TRY(group.rank == 0 ? create_as_owner(asked, out) : join_as_member(asked, out));
    return wc_commit_abort(&(*out)->group.state, form(*out, asked));
}

wcast_status wcast_publisher_create_sharded(const char *name, const wcast_tensor *tensors,
                                            const wcast_shard *shards, size_t count,
                                            wcast_group group,
                                            const wcast_publisher_options *options,
                                            wcast_publisher **out) {
    WC_REQUIRE(out);
    *out = NULL;
    request asked = {.parts = tensors,
                     .shards = shards,
                     .count = count,
                     .group = group,
                     .options = WCAST_PUBLISHER_OPTIONS_INIT};
    wcast_status status = create(name, &asked, options, out);
    free(asked.wholes);
    if (status != WCAST_OK && *out) {
        wcast_publisher_abandon(*out); /* nothing is in flight, so it keeps the message */
        *out = NULL;
    }
    return wc_about(status, "channel", name);
}
