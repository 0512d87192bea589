/* A batch in the server's hands: its tensors, its copies and its answer. The answer goes out when
 * the server has given it and the last copy has ended. */
#include "batcher/batcher.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

wcast_status wc_served_init(wc_served *served, wcast_batcher *batcher, uint32_t label,
                            uint32_t buffer) {
    const wcast_label *fields = &batcher->labels[label];
    size_t count = fields->input_count + fields->reply_count;
    served->batcher = batcher;
    served->tensors = calloc(count + 1, sizeof *served->tensors);
    served->shapes = calloc(count + 1, sizeof *served->shapes);
    if (!served->tensors || !served->shapes)
        return wc_fail_memory();
    WC_TRY(wcast_batcher_buffer(batcher, label, buffer, served->tensors));
    for (size_t i = 0; i < count; i++)
        served->tensors[i].shape =
            memcpy(served->shapes[i], served->tensors[i].shape, sizeof *served->shapes);
    served->public = (wcast_batch){.label = label,
                                   .buffer = buffer,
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

const wcast_batch *wc_served_open(wc_served *served, uint32_t rows) {
    wcast_batch *batch = &served->public;
    batch->rows = rows;
    for (size_t i = 0; i < batch->input_count + batch->reply_count; i++)
        served->shapes[i][0] = rows;
    served->is_rejected = served->copy_failed = false;
    served->uses = 1;
    served->is_open = true;
    return batch;
}

static void set_reason(const wc_served *served, const char *reason) {
    wc_buffer *buffer = wc_buffer_of(wc_served_group(served), served->public.buffer);
    snprintf(buffer->reason, sizeof buffer->reason, "%s", reason);
}

static void answer(const wc_served *served) {
    const wc_buffer_group *group = wc_served_group(served);
    if (served->copy_failed && !served->is_rejected)
        set_reason(served, "a copy to or from its GPU failed");
    wc_row_state state = served->is_rejected || served->copy_failed ? WC_REJECTED : WC_ANSWERED;
    wc_cursor at = wc_cursor_at(group, served->public.buffer, 0);
    while (wc_cursor_step(&at))
        if (wc_word_state(at.word) == WC_TAKEN)
            wc_row_move(at.row, at.word, state);
    wc_robust_unlock(&served->batcher->storage.segment, &at.buffer->server);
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
