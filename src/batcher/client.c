/* A client's request, from its checks to its reply. Its state is on the stack, so any number of
 * threads can submit at once. */
#include "base/clock.h"
#include "batcher/batcher.h"
#include "kernels/host/copy.h"
#include "tensor/geometry.h"

#include <string.h>

/* A wait must be this old before it spends system calls on asking whether the server lives. */
#define LIVENESS_CHECK_NS (WCAST_SECOND / 100)

/* The caller's tensors for one direction, and the field of each. */
typedef struct side {
    const wcast_tensor *tensors;
    size_t count;
    wc_direction direction;
    uint8_t fields[WCAST_MAX_FIELDS];
} side;

typedef struct exchange {
    wcast_batcher *batcher;
    const wc_buffer_group *group;
    uint32_t label, rows;
    bool has_row_axis;
    side inputs, replies;
    wc_wait wait;
    wc_reservation reservation;
    char *memory; /* of the reserved buffer */
} exchange;

static wcast_status check_tensor(const exchange *call, const wcast_tensor *given, uint32_t field,
                                 wc_direction direction) {
    wcast_tensor wanted = call->group->layout.tensors[field];
    int64_t shape[WCAST_MAX_RANK];
    memcpy(shape, wanted.shape, sizeof shape); /* a layout's shapes all have this room */
    shape[0] = call->rows;
    wanted.shape = shape + !call->has_row_axis;
    wanted.rank -= !call->has_row_axis;
    WC_TRY(wc_tensor_check_fit(given, &wanted, "the request needs"));
    if (given->device != WCAST_HOST)
        return wc_fail(WCAST_ERR_INVALID, "it is on a GPU, and a request must be on the host");
    return wc_tensor_elements(given) ? wc_geometry_check(given, direction == WC_OUT_OF_SLOT)
                                     : WCAST_OK;
}

static wcast_status check_side(const exchange *call, side *part, const wcast_tensor *tensors,
                               size_t count, wc_direction direction) {
    bool is_input = direction == WC_INTO_SLOT;
    part->tensors = tensors;
    part->count = count;
    part->direction = direction;
    WC_TRY(wc_label_match(call->group, is_input ? WC_FIELD_INPUT : WC_FIELD_REPLY, is_input,
                          tensors, count, part->fields));
    for (size_t i = 0; i < count; i++)
        WC_TRY(wc_about(check_tensor(call, &tensors[i], part->fields[i], direction), "tensor",
                        tensors[i].name));
    return WCAST_OK;
}

static void copy_tensor(const wcast_tensor *tensor, wcast_dtype stored, char *rows,
                        wc_direction direction) {
    bool inwards = direction == WC_INTO_SLOT;
    wc_walk walk;
    bool is_strided = wc_geometry_walk(tensor, inwards, &walk);
    if (!is_strided && tensor->dtype == stored) {
        memcpy(inwards ? rows : tensor->data, inwards ? tensor->data : rows,
               wcast_tensor_size(tensor));
        return;
    }
    wc_op op = wc_op_between(tensor, stored, 0, direction);
    op.walk = is_strided;
    wc_copy copy = {.ops = &op, .walks = &walk, .op_count = 1, .end = wc_op_work(&op)};
    copy.bases[WC_BASE_SLOT] = (uintptr_t)rows;
    wc_host_copy(&copy);
}

static void copy_side(const exchange *call, const side *part) {
    const wc_buffer_group *group = call->group;
    for (size_t i = 0; i < part->count; i++) {
        const wc_location *location = &group->layout.locations[part->fields[i]];
        char *rows = call->memory + location->offset +
                     location->size_bytes / group->shape.rows * call->reservation.first;
        if (location->size_bytes > 0)
            copy_tensor(&part->tensors[i], group->layout.tensors[part->fields[i]].dtype, rows,
                        part->direction);
    }
}

static uint64_t owner_of(const exchange *call) {
    return atomic_load(&call->batcher->storage.segment.header->owner);
}

static wcast_status fail_lost(const exchange *call) {
    bool is_finished = wc_batcher_is_finished(call->batcher);
    return wc_fail_peer(is_finished, "its server has %s",
                        is_finished ? "finished" : "died or given up");
}

/* Any server will do for a request that none has taken, so a successor keeps the wait going. */
static wcast_status sleep_on(exchange *call, wc_futex *futex, const char *what) {
    const wc_segment *segment = &call->batcher->storage.segment;
    int64_t started_ns = call->wait.started_ns;
    bool is_overdue = started_ns != 0 && wc_now_ns() - started_ns > LIVENESS_CHECK_NS;
    if (is_overdue ? !wc_owner_alive(segment) : owner_of(call) == 0)
        return fail_lost(call);
    wcast_status status = wc_wait_on(&call->wait, futex, what);
    if (status != WCAST_ERR_TIMEOUT)
        return status;
    if (!wc_owner_alive(segment))
        return fail_lost(call);
    wc_request_queue_name_blockers(&call->batcher->storage, call->group);
    return status;
}

/* Waits until the reserved request is out of the server's hands, and gives its state. The state is
 * read again after any failure, since an answer is good even if its server has gone since. */
static wcast_status await_answer(exchange *call, wc_row_state *state) {
    wc_buffer *buffer = wc_buffer_of(call->group, call->reservation.buffer);
    for (wcast_status status = WCAST_OK; status != WCAST_ERR_INTERRUPTED;) {
        *state = wc_word_state(atomic_load(&call->reservation.row->word));
        if (*state != WC_READY && *state != WC_TAKEN)
            return WCAST_OK;
        WC_TRY(status);
        bool taker_has_gone = *state == WC_TAKEN && atomic_load(&buffer->server) != owner_of(call);
        status = taker_has_gone ? fail_lost(call) : sleep_on(call, &buffer->answered, "a reply");
    }
    return WCAST_ERR_INTERRUPTED;
}

static wcast_status read_answer(exchange *call, wc_row_state *state) {
    WC_TRY(await_answer(call, state));
    const wc_buffer *buffer = wc_buffer_of(call->group, call->reservation.buffer);
    if (*state == WC_ANSWERED)
        copy_side(call, &call->replies);
    else if (*state != WC_RETURNED)
        return wc_fail(WCAST_ERR_REJECTED, "the server rejected the batch: %.*s",
                       (int)sizeof buffer->reason - 1, buffer->reason);
    return WCAST_OK;
}

/* Writes the reserved rows and waits for the server. A write that took too long is counted in
 * *writing. A request that was returned keeps its arrival, and so its deadline. */
static wcast_status use_reservation(exchange *call, wc_row_state *writing, int64_t *arrived_ns,
                                    wc_row_state *state) {
    int64_t reserved_ns = wc_now_ns();
    WC_TRY(wc_buffer_memory(call->batcher, call->label, call->reservation.buffer, &call->memory));
    copy_side(call, &call->inputs);
    int64_t written_ns = wc_now_ns();
    if (written_ns - reserved_ns > wc_write_patience_ns(*writing) && *writing < WC_WRITING_LAST)
        (*writing)++;
    *arrived_ns = *arrived_ns ? *arrived_ns : written_ns;
    wc_request_commit(&call->batcher->storage, call->group, &call->reservation, *arrived_ns);
    return read_answer(call, state);
}

static wcast_status send_and_wait(exchange *call) {
    const wc_storage *storage = &call->batcher->storage;
    if (owner_of(call) == 0)
        return fail_lost(call);
    int64_t arrived_ns = 0;
    for (wc_row_state writing = WC_WRITING, state = WC_RETURNED; state == WC_RETURNED;) {
        uint64_t word = wc_request_word(writing, call->rows, storage->segment.participant_id);
        while (!wc_request_reserve(storage, call->group, word, &call->reservation))
            WC_TRY(sleep_on(call, &wc_request_queue_of(call->group)->room, "room in a batch"));
        wcast_status status = use_reservation(call, &writing, &arrived_ns, &state);
        wc_request_finish(call->group, &call->reservation);
        WC_TRY(status);
    }
    return WCAST_OK;
}

/* Sends the request to one server after another, until one answers or finishes. */
static wcast_status send_to_any_server(exchange *call) {
    const wc_storage *storage = &call->batcher->storage;
    for (;;) {
        wcast_status status = send_and_wait(call);
        if (status != WCAST_ERR_PEER_LOST || wcast_peer_finished())
            return status;
        while (!wc_owner_alive(&storage->segment) && !wc_batcher_is_finished(call->batcher))
            WC_TRY(wc_wait_on(&call->wait, &storage->body->futex, "a new server"));
    }
}

static wcast_status submit_to(wcast_batcher *batcher, uint32_t label,
                              const wcast_request *request) {
    const wc_buffer_group *group = &batcher->storage.groups[label];
    if (request->rows > group->shape.rows)
        return wc_fail(WCAST_ERR_LIMIT, "%u rows do not fit in a batch of %u", request->rows,
                       group->shape.rows);
    exchange call = {.batcher = batcher,
                     .label = label,
                     .group = group,
                     .rows = request->rows ? request->rows : 1,
                     .has_row_axis = request->rows > 0,
                     .wait = wc_wait_for(request->timeout_ns)};
    WC_TRY(check_side(&call, &call.inputs, request->inputs, request->input_count, WC_INTO_SLOT));
    WC_TRY(
        check_side(&call, &call.replies, request->replies, request->reply_count, WC_OUT_OF_SLOT));
    return request->retry ? send_to_any_server(&call) : send_and_wait(&call);
}

static wcast_status submit(wcast_batcher *batcher, const wcast_request *given) {
    const wc_storage *storage = &batcher->storage;
    wcast_request request = WCAST_REQUEST_INIT;
    WC_TRY(wc_read_options(&request, given));
    WC_REQUIRE(request.label);
    for (uint32_t i = 0; i < storage->group_count; i++)
        if (strcmp(storage->groups[i].shape.name, request.label) == 0)
            return wc_about(submit_to(batcher, i, &request), "label", request.label);
    return wc_fail(WCAST_ERR_MISMATCH, "it has no label \"%.200s\"", request.label);
}

wcast_status wcast_batcher_submit(wcast_batcher *batcher, const wcast_request *request) {
    WC_TRY(wc_batcher_usable(batcher));
    return wc_storage_report(&batcher->storage, submit(batcher, request));
}
