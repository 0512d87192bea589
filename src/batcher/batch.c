/* A batch in the server's hands: its tensors, its copies and its answer. The answer goes out when
 * the server has given it and the last copy has ended. */
#include "batcher/batcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wcast_status wc_served_init(wc_served *served, wcast_batcher *batcher, uint32_t label,
                            uint32_t set) {
    const wcast_label *fields = &batcher->labels[label];
    size_t count = fields->input_count + fields->reply_count;
    served->batcher = batcher;
    served->tensors = calloc(count + 1, sizeof *served->tensors);
    served->shapes = calloc(count + 1, sizeof *served->shapes);
    if (!served->tensors || !served->shapes)
        return wc_fail_memory();
    WC_TRY(wcast_batcher_buffer(batcher, label, set, served->tensors));
    for (size_t i = 0; i < count; i++)
        served->tensors[i].shape =
            memcpy(served->shapes[i], served->tensors[i].shape, sizeof *served->shapes);
    served->public = (wcast_batch){.label = label,
                                   .buffer = set,
                                   .inputs = served->tensors,
                                   .input_count = fields->input_count,
                                   .replies = served->tensors + fields->input_count,
                                   .reply_count = fields->reply_count};
    return WCAST_OK;
}

void wc_served_free(wc_served *served) {
    free(served->tensors);
    free(served->shapes);
}

/* Where a field's rows lie in the batch's set, and in its buffer if that is staged. */
typedef struct field_rows {
    char *served, *staged;
    size_t size_bytes;
} field_rows;

static field_rows rows_of(const wc_served *served, uint32_t field) {
    const wc_buffer_group *group = wc_served_group(served);
    const wc_location *location = &group->layout.locations[field];
    return (field_rows){wc_storage_set(&served->batcher->storage, group, served->public.buffer) +
                            location->offset,
                        served->staged_rows ? served->staged_rows + location->offset : NULL,
                        location->size_bytes / group->shape.rows * served->public.rows};
}

/* Every byte of the batch is written anew, by its clients or here. So whatever the server leaves
 * out of a reply in place, no client gets the bytes of an earlier batch. */
static void fill_set(const wc_served *served) {
    const wc_layout *layout = &wc_served_group(served)->layout;
    for (uint32_t field = 0; field < layout->count; field++) {
        field_rows rows = rows_of(served, field);
        if (!(layout->tensors[field].flags & WC_FIELD_INPUT))
            memset(rows.served, 0, rows.size_bytes);
        else if (rows.staged)
            memcpy(rows.served, rows.staged, rows.size_bytes);
    }
}

static void copy_replies_back(const wc_served *served) {
    const wc_layout *layout = &wc_served_group(served)->layout;
    for (uint32_t field = 0; field < layout->count; field++) {
        field_rows rows = rows_of(served, field);
        if (rows.staged && layout->tensors[field].flags & WC_FIELD_REPLY)
            memcpy(rows.staged, rows.served, rows.size_bytes);
    }
}

const wcast_batch *wc_served_open(wc_served *served) {
    wcast_batch *batch = &served->public;
    for (size_t i = 0; i < batch->input_count + batch->reply_count; i++)
        served->shapes[i][0] = batch->rows;
    fill_set(served);
    served->is_rejected = served->copy_failed = false;
    served->uses = 1;
    served->is_open = true;
    return batch;
}

static void set_reason(const wc_served *served, const char *reason) {
    wc_buffer *buffer = wc_buffer_of(wc_served_group(served), served->buffer);
    snprintf(buffer->reason, sizeof buffer->reason, "%s", reason);
}

static void answer(const wc_served *served) {
    const wc_buffer_group *group = wc_served_group(served);
    if (served->copy_failed && !served->is_rejected)
        set_reason(served, "a copy to or from its GPU failed");
    wc_row_state state = served->is_rejected || served->copy_failed ? WC_REJECTED : WC_ANSWERED;
    if (state == WC_ANSWERED)
        copy_replies_back(served);
    wc_cursor at = wc_cursor_at(group, served->buffer, 0);
    while (wc_cursor_step(&at))
        if (wc_word_state(at.word) == WC_TAKEN)
            wc_row_move(at.row, at.word, state);
    const wc_storage *storage = &served->batcher->storage;
    bool is_staged = wc_buffer_is_staged(group, served->buffer);
    if (is_staged)
        wc_robust_unlock(&storage->segment, &wc_request_queue_of(group)->server_set);
    wc_robust_unlock(&storage->segment, &at.buffer->server);
    if (is_staged && wc_buffer_count(group) > wc_label_buffers(group))
        wc_futex_wake(&storage->body->futex); /* a spare's batch may be waiting for the set */
    wc_futex_wake(&at.buffer->answered);
    wc_buffer_wake_if_done(group, at.buffer);
}

static void end_use(void *context, bool ok) {
    wc_served *served = context;
    if (!ok)
        served->copy_failed = true;
    if (atomic_fetch_sub(&served->uses, 1) == 1)
        answer(served);
}

static wcast_status report(const wc_served *served, wcast_status status) {
    return wc_storage_report(&served->batcher->storage,
                             wc_about(status, "label", wc_served_group(served)->shape.name));
}

static wcast_status check_open(const wc_served *batch) {
    WC_REQUIRE(batch);
    WC_TRY(wc_batcher_usable(batch->batcher));
    return batch->is_open
               ? WCAST_OK
               : report(batch, wc_fail(WCAST_ERR_INVALID, "the batch has been answered"));
}

static wcast_status start_copy(wc_served *served, wc_direction direction,
                               const wcast_tensor *tensors, size_t count, void *stream) {
    wc_set_copy copy = {.group = wc_served_group(served),
                        .set = served->public.buffer,
                        .rows = served->public.rows,
                        .direction = direction,
                        .tensors = tensors,
                        .count = count,
                        .stream = stream,
                        .completion = {end_use, served}};
    atomic_fetch_add(&served->uses, 1);
    wcast_status status = wc_storage_copy(&served->batcher->storage, &copy);
    if (status != WCAST_OK)
        end_use(served, true);
    return report(served, status);
}

static void close_batch(wc_served *served) {
    if (atomic_exchange(&served->is_open, false))
        end_use(served, true);
}

wcast_status wcast_batch_upload(const wcast_batch *batch, const wcast_tensor *tensors, size_t count,
                                void *stream) {
    wc_served *served = (wc_served *)batch;
    WC_TRY(check_open(served));
    return start_copy(served, WC_OUT_OF_SLOT, tensors, count, stream);
}

wcast_status wcast_batch_reply(const wcast_batch *batch, const wcast_tensor *tensors, size_t count,
                               void *stream) {
    wc_served *served = (wc_served *)batch;
    WC_TRY(check_open(served));
    if (tensors || count > 0) {
        uint8_t fields[WCAST_MAX_FIELDS];
        const wc_buffer_group *group = wc_served_group(served);
        WC_TRY(report(served, wc_label_match(group, WC_FIELD_REPLY, true, tensors, count, fields)));
        WC_TRY(start_copy(served, WC_INTO_SLOT, tensors, count, stream));
    }
    close_batch(served);
    return WCAST_OK;
}

wcast_status wcast_batch_reject(const wcast_batch *batch, const char *reason) {
    wc_served *served = (wc_served *)batch;
    WC_TRY(check_open(served));
    set_reason(served, reason ? reason : "it gave no reason");
    served->is_rejected = true;
    close_batch(served);
    return WCAST_OK;
}
