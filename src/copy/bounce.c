/* Cuts a plan's ops into pieces that each lie in one chunk, and moves them chunk by chunk. */
#include "copy/bounce.h"

#include <stdlib.h>

/* A chunk begins at a multiple of this, so that the buffer is aligned as the slot is. */
enum { CHUNK_ALIGNMENT = 256 };

/* Tensors are aligned to at least this in a slot, so a smaller gap between whole ones is unused. */
enum { TENSOR_ALIGNMENT = 64 };

/* The state of one task on its way through the buffer. */
typedef struct bounce_state {
    wc_bounce *bounce;
    const wc_executor *executor;
    const wc_task *task;
    char *slot;
    uintptr_t buffer_for_tensors, buffer_for_slot; /* as each side's kernels reach it */
    bool into_slot;
    bool may_bridge_gaps;   /* no other rank writes the gaps between neighbouring pieces */
    uint64_t chunk;         /* the offset in the slot that the buffer stands for */
    uint64_t averages_skew; /* of the pieces gathered so far */
} bounce_state;

static uint64_t slot_offset(const bounce_state *state, const wc_op *op) {
    return state->into_slot ? op->dst : op->src;
}

static uint8_t stored_size(const bounce_state *state, const wc_op *op) {
    return state->into_slot ? op->dst_size : op->src_size;
}

static wcast_status add_to_side(wc_chunk_plan *side, wc_op op, const wc_walk *walk,
                                bool for_engine) {
    if (walk) {
        WC_TRY(wc_reserve(side->walks, side->plan.walk_count + 1));
        side->walks.at[side->plan.walk_count++] = *walk;
        side->plan.walks = side->walks.at;
        op.walk = (uint32_t)side->plan.walk_count;
    }
    return wc_plan_add(&side->plan, op, for_engine);
}

/* Lengthens the last stretch for the copy engine if the bytes at `offset` go on from it. */
static bool extend_stretch(const bounce_state *state, uint64_t offset, uint64_t size_bytes) {
    wc_plan *plan = &state->bounce->slot_side.plan;
    if (plan->engine_count == 0)
        return false;
    wc_op *last = &plan->engine_ops.at[plan->engine_count - 1];
    uint64_t end = last->src + last->count;
    if (offset < end || offset - end >= (state->may_bridge_gaps ? TENSOR_ALIGNMENT : 1))
        return false;
    last->count = offset + size_bytes - last->src;
    return true;
}

/* Adds the copy of a piece's elements between the slot and the same place in the buffer, for which
 * WC_BASE_PREVIOUS stands. The piece takes up `span` elements of the slot, gaps included. */
static wcast_status add_to_slot_side(const bounce_state *state, const wc_op *piece,
                                     const wc_walk *walk, uint64_t span) {
    wc_bounce *bounce = state->bounce;
    uint64_t offset = slot_offset(state, piece);
    wc_op op = {.count = piece->count,
                .src = offset,
                .dst = offset,
                .src_base = state->into_slot ? WC_BASE_PREVIOUS : WC_BASE_SLOT,
                .dst_base = state->into_slot ? WC_BASE_SLOT : WC_BASE_PREVIOUS};
    op.src_dtype = op.dst_dtype = state->into_slot ? piece->dst_dtype : piece->src_dtype;
    op.src_size = op.dst_size = stored_size(state, piece);
    if (span > piece->count) {
        wc_walk in_slot = *walk;
        for (int64_t d = 0; d < walk->dimensions; d++)
            in_slot.src_strides[d] = in_slot.dst_strides[d] =
                state->into_slot ? walk->dst_strides[d] : walk->src_strides[d];
        return add_to_side(&bounce->slot_side, op, &in_slot, false);
    }
    op.count *= op.src_size;
    op.src_dtype = op.dst_dtype = WCAST_UINT8;
    op.src_size = op.dst_size = 1;
    if (extend_stretch(state, offset, op.count))
        return WCAST_OK;
    return add_to_side(&bounce->slot_side, op, NULL, bounce->at_slot.device != WCAST_HOST);
}

/* Moves the pieces gathered so far. Ops hold offsets in the slot, so the chunk's own offset is
 * subtracted from each base that stands for the buffer. */
static wcast_status move_chunk(const bounce_state *state) {
    wc_bounce *bounce = state->bounce;
    if (wc_plan_is_empty(&bounce->tensor_side.plan))
        return WCAST_OK;
    uintptr_t slot = (uintptr_t)state->slot, buffer = (uintptr_t)bounce->buffer - state->chunk;
    wc_task for_tensors = *state->task;
    for_tensors.plan = &bounce->tensor_side.plan;
    for_tensors.bases = wc_bases_at(state->buffer_for_tensors - state->chunk, 0);
    for_tensors.averages_skew = state->averages_skew;
    for_tensors.engine_bases = wc_bases_at(buffer, 0);
    wc_task for_slot = {.plan = &bounce->slot_side.plan,
                        .bases = wc_bases_at(slot, state->buffer_for_slot - state->chunk),
                        .engine_bases = wc_bases_at(slot, buffer),
                        .stream = WC_OWN_STREAM};
    if (state->into_slot)
        WC_TRY(wc_executor_run(state->executor, &for_tensors));
    WC_TRY(wc_executor_run(&bounce->at_slot, &for_slot));
    if (!state->into_slot)
        WC_TRY(wc_executor_run(state->executor, &for_tensors));
    wc_plan_clear(&bounce->tensor_side.plan);
    wc_plan_clear(&bounce->slot_side.plan);
    return WCAST_OK;
}

/* Gives how many of the piece's elements fit in the chunk. If the piece begins outside the chunk,
 * this first moves what has been gathered and starts a new chunk at the piece. */
static wcast_status make_room(bounce_state *state, const wc_op *piece, uint64_t *room) {
    uint64_t offset = slot_offset(state, piece), size_bytes = state->bounce->size_bytes;
    if (wc_plan_is_empty(&state->bounce->tensor_side.plan) || offset < state->chunk ||
        offset >= state->chunk + size_bytes) {
        WC_TRY(move_chunk(state));
        state->chunk = offset / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
    }
    *room = (state->chunk + size_bytes - offset) / stored_size(state, piece);
    return WCAST_OK;
}

/* Moves an op's addresses on to its element of that number, and gives that element's index. */
static void seek(wc_op *op, const wc_walk *walk, uint64_t number, int64_t *index) {
    for (int64_t d = walk->dimensions; d-- > 0; number /= (uint64_t)walk->shape[d]) {
        index[d] = (int64_t)(number % (uint64_t)walk->shape[d]);
        op->src += (uint64_t)(index[d] * walk->src_strides[d] * op->src_size);
        op->dst += (uint64_t)(index[d] * walk->dst_strides[d] * op->dst_size);
    }
}

/* Finds the largest box that begins at `index`, is next in row-major order, and takes up at most
 * `room` elements of the slot, where the strides are as given. Gives how many it does take up. */
static uint64_t cut_box(const wc_walk *whole, const int64_t *strides, const int64_t *index,
                        int64_t room, wc_walk *box, uint64_t *count) {
    int64_t d = whole->dimensions - 1, span = 1;
    for (; d > 0 && index[d] == 0 && span + (whole->shape[d] - 1) * strides[d] <= room; d--)
        span += (whole->shape[d] - 1) * strides[d];
    int64_t extent = (room - span) / strides[d] + 1;
    if (extent > whole->shape[d] - index[d])
        extent = whole->shape[d] - index[d];
    *box = (wc_walk){0};
    *count = 1;
    for (int64_t from = d; from < whole->dimensions; from++) {
        int64_t length = from == d ? extent : whole->shape[from];
        if (length == 1 && from < whole->dimensions - 1)
            continue;
        box->shape[box->dimensions] = length;
        box->src_strides[box->dimensions] = whole->src_strides[from];
        box->dst_strides[box->dimensions++] = whole->dst_strides[from];
        *count *= (uint64_t)length;
    }
    wc_walk_finish(box);
    return (uint64_t)(span + (extent - 1) * strides[d]);
}

/* A kernel takes one address for all its averages, so a piece with another skew (see averager.h)
 * starts a new chunk. */
static wcast_status set_skew(bounce_state *state, const wc_op *op, uint64_t first) {
    uint64_t skew = state->task->averager ? wc_averager_skew(state->task->averager, op, first) : 0;
    if (skew != state->averages_skew)
        WC_TRY(move_chunk(state));
    state->averages_skew = skew;
    return WCAST_OK;
}

static wcast_status add_op(bounce_state *state, const wc_op *op) {
    wc_walk dense = {.shape = {(int64_t)op->count}, {1}, {1}, .dimensions = 1}, box;
    const wc_walk *walk = op->walk ? &state->task->plan->walks[op->walk - 1] : &dense;
    const int64_t *strides = state->into_slot ? walk->dst_strides : walk->src_strides;
    bool on_gpu = state->executor->device != WCAST_HOST;
    for (uint64_t done = 0, room; done < op->count;) {
        wc_op piece = *op;
        int64_t index[WCAST_MAX_RANK] = {0};
        seek(&piece, walk, done, index);
        WC_TRY(set_skew(state, op, done));
        WC_TRY(make_room(state, &piece, &room));
        uint64_t span = cut_box(walk, strides, index, (int64_t)room, &box, &piece.count);
        WC_TRY(add_to_side(&state->bounce->tensor_side, piece, op->walk ? &box : NULL,
                           on_gpu && !state->task->averager && wc_op_suits_engine(&piece)));
        WC_TRY(add_to_slot_side(state, &piece, &box, span));
        done += piece.count;
    }
    return WCAST_OK;
}

/* One of the two devices is a GPU, or the slot would be within reach. */
static wcast_status prepare(wc_bounce *bounce, wcast_device tensors, wcast_device slot,
                            uint64_t slot_bytes) {
    if (bounce->at_slot.device != slot) {
        wc_executor_close(&bounce->at_slot);
        WC_TRY(wc_executor_open(&bounce->at_slot, slot));
    }
    if (bounce->buffer)
        return WCAST_OK;
    void *buffer;
    bounce->allocated_by = tensors != WCAST_HOST ? tensors : slot;
    bounce->size_bytes = slot_bytes < WC_BOUNCE_BYTES ? slot_bytes : WC_BOUNCE_BYTES;
    WC_TRY(wc_gpu_for(bounce->allocated_by, &bounce->gpu));
    WC_TRY(bounce->gpu->pinned_alloc(bounce->allocated_by, bounce->size_bytes, &buffer));
    bounce->buffer = buffer;
    return WCAST_OK;
}

static wcast_status reach_buffer(const wc_bounce *bounce, wcast_device device, uintptr_t *address) {
    void *reached = bounce->buffer;
    if (device != WCAST_HOST)
        WC_TRY(bounce->gpu->pinned_address(device, bounce->buffer, &reached));
    *address = (uintptr_t)reached;
    return WCAST_OK;
}

wcast_status wc_bounce_run(wc_bounce *bounce, const wc_executor *executor, const wc_task *task,
                           const wc_binding *binding, const wc_memory *memory, uint64_t offset) {
    const wc_plan *plan = task->plan;
    if (wc_plan_is_empty(plan))
        return WCAST_OK;
    bool into_slot = binding->direction == WC_INTO_SLOT;
    bounce_state state = {.bounce = bounce,
                          .executor = executor,
                          .task = task,
                          .slot = memory->base + offset,
                          .into_slot = into_slot,
                          .may_bridge_gaps =
                              !into_slot || !(binding->has_shards || binding->boxes)};
    WC_TRY(prepare(bounce, executor->device, memory->device, binding->layout->size_bytes));
    WC_TRY(reach_buffer(bounce, executor->device, &state.buffer_for_tensors));
    WC_TRY(reach_buffer(bounce, memory->device, &state.buffer_for_slot));
    wc_plan_clear(&bounce->tensor_side.plan); /* a failure may have left pieces behind */
    wc_plan_clear(&bounce->slot_side.plan);
    for (size_t i = 0; i < plan->op_count; i++) {
        if (i >= plan->together) /* it overwrites some of what comes before it */
            WC_TRY(move_chunk(&state));
        WC_TRY(add_op(&state, &plan->ops.at[i]));
    }
    return move_chunk(&state);
}

static void free_side(wc_chunk_plan *side) {
    wc_plan_free(&side->plan);
    free(side->walks.at);
}

void wc_bounce_close(wc_bounce *bounce) {
    wc_executor_close(&bounce->at_slot);
    if (bounce->buffer)
        bounce->gpu->pinned_free(bounce->allocated_by, bounce->buffer);
    free_side(&bounce->tensor_side);
    free_side(&bounce->slot_side);
    *bounce = (wc_bounce){0};
}
