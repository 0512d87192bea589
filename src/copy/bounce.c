/* Cuts a plan's ops into pieces that each lie in one chunk, and moves them chunk by chunk. */
#include "copy/bounce.h"

#include <stdlib.h>

/* A chunk begins at a multiple of this, so that the buffer is aligned as the slot is. */
enum { CHUNK_ALIGNMENT = 256 };

/* Tensors are aligned to at least this in a slot, so a smaller gap between whole ones is unused. */
enum { TENSOR_ALIGNMENT = 64 };

/* One plan's passage through the buffer. */
typedef struct passage {
    wc_bounce *bounce;
    const wc_executor *executor;
    const wc_task *task;
    char *slot;
    uintptr_t buffer_for_tensors, buffer_for_slot; /* as each side's kernels reach it */
    bool into_slot;
    bool may_bridge_gaps;   /* what lies between neighbouring pieces is nobody else's to write */
    uint64_t chunk;         /* the offset in the slot that the buffer stands for */
    uint64_t averages_skew; /* of the pieces gathered so far */
} passage;

static uint64_t slot_offset(const passage *way, const wc_op *op) {
    return way->into_slot ? op->dst : op->src;
}

static uint8_t stored_size(const passage *way, const wc_op *op) {
    return way->into_slot ? op->dst_size : op->src_size;
}

static wcast_status add_to_leg(wc_leg *leg, wc_op op, const wc_walk *walk, bool for_engine) {
    if (walk) {
        WC_TRY(wc_reserve(leg->walks, leg->plan.walk_count + 1));
        leg->walks.at[leg->plan.walk_count++] = *walk;
        leg->plan.walks = leg->walks.at;
        op.walk = (uint32_t)leg->plan.walk_count;
    }
    return wc_plan_add(&leg->plan, op, for_engine);
}

/* Lengthens the last stretch for the copy engine if the bytes at `offset` go on from it. */
static bool extend_stretch(const passage *way, uint64_t offset, uint64_t size_bytes) {
    wc_plan *plan = &way->bounce->slot_leg.plan;
    if (plan->engine_count == 0)
        return false;
    wc_op *last = &plan->engine_ops.at[plan->engine_count - 1];
    uint64_t end = last->src + last->count;
    if (offset < end || offset - end >= (way->may_bridge_gaps ? TENSOR_ALIGNMENT : 1))
        return false;
    last->count = offset + size_bytes - last->src;
    return true;
}

/* Adds the copy of a piece's elements between the slot and the same place in the buffer, for which
 * WC_BASE_PREVIOUS stands. The piece takes up `span` elements of the slot, gaps included. */
static wcast_status add_slot_leg(const passage *way, const wc_op *piece, const wc_walk *walk,
                                 uint64_t span) {
    wc_bounce *bounce = way->bounce;
    uint64_t offset = slot_offset(way, piece);
    wc_op op = {.count = piece->count,
                .src = offset,
                .dst = offset,
                .src_base = way->into_slot ? WC_BASE_PREVIOUS : WC_BASE_SLOT,
                .dst_base = way->into_slot ? WC_BASE_SLOT : WC_BASE_PREVIOUS};
    op.src_dtype = op.dst_dtype = way->into_slot ? piece->dst_dtype : piece->src_dtype;
    op.src_size = op.dst_size = stored_size(way, piece);
    if (span > piece->count) {
        wc_walk in_slot = *walk;
        for (int64_t d = 0; d < walk->dimensions; d++)
            in_slot.src_strides[d] = in_slot.dst_strides[d] =
                way->into_slot ? walk->dst_strides[d] : walk->src_strides[d];
        return add_to_leg(&bounce->slot_leg, op, &in_slot, false);
    }
    op.count *= op.src_size;
    op.src_dtype = op.dst_dtype = WCAST_UINT8;
    op.src_size = op.dst_size = 1;
    if (extend_stretch(way, offset, op.count))
        return WCAST_OK;
    return add_to_leg(&bounce->slot_leg, op, NULL, bounce->at_slot.device != WCAST_HOST);
}

/* Moves the pieces gathered so far. The bases lie before the buffer by the chunk's offset. */
static wcast_status move_chunk(const passage *way) {
    wc_bounce *bounce = way->bounce;
    if (wc_plan_is_empty(&bounce->tensor_leg.plan))
        return WCAST_OK;
    uintptr_t slot = (uintptr_t)way->slot, buffer = (uintptr_t)bounce->buffer - way->chunk;
    wc_task for_tensors = *way->task;
    for_tensors.plan = &bounce->tensor_leg.plan;
    for_tensors.bases = wc_bases_at(way->buffer_for_tensors - way->chunk, 0);
    for_tensors.averages_skew = way->averages_skew;
    for_tensors.engine_bases = wc_bases_at(buffer, 0);
    wc_task for_slot = {.plan = &bounce->slot_leg.plan,
                        .bases = wc_bases_at(slot, way->buffer_for_slot - way->chunk),
                        .engine_bases = wc_bases_at(slot, buffer),
                        .stream = WC_OWN_STREAM};
    if (way->into_slot)
        WC_TRY(wc_executor_run(way->executor, &for_tensors));
    WC_TRY(wc_executor_run(&bounce->at_slot, &for_slot));
    if (!way->into_slot)
        WC_TRY(wc_executor_run(way->executor, &for_tensors));
    wc_plan_clear(&bounce->tensor_leg.plan);
    wc_plan_clear(&bounce->slot_leg.plan);
    return WCAST_OK;
}

/* Gives how many elements the chunk has room for from the piece's first, moving it on if none. */
static wcast_status make_room(passage *way, const wc_op *piece, uint64_t *room) {
    uint64_t offset = slot_offset(way, piece), size_bytes = way->bounce->size_bytes;
    if (wc_plan_is_empty(&way->bounce->tensor_leg.plan) || offset < way->chunk ||
        offset >= way->chunk + size_bytes) {
        WC_TRY(move_chunk(way));
        way->chunk = offset / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
    }
    *room = (way->chunk + size_bytes - offset) / stored_size(way, piece);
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

/* One pass has one skew, so pieces that differ in it go separately. */
static wcast_status set_skew(passage *way, const wc_op *op, uint64_t first) {
    uint64_t skew = way->task->averager ? wc_averager_skew(way->task->averager, op, first) : 0;
    if (skew != way->averages_skew)
        WC_TRY(move_chunk(way));
    way->averages_skew = skew;
    return WCAST_OK;
}

static wcast_status add_op(passage *way, const wc_op *op) {
    wc_walk dense = {.shape = {(int64_t)op->count}, {1}, {1}, .dimensions = 1}, box;
    const wc_walk *walk = op->walk ? &way->task->plan->walks[op->walk - 1] : &dense;
    const int64_t *strides = way->into_slot ? walk->dst_strides : walk->src_strides;
    bool on_gpu = way->executor->device != WCAST_HOST;
    for (uint64_t done = 0, room; done < op->count;) {
        wc_op piece = *op;
        int64_t index[WCAST_MAX_RANK] = {0};
        seek(&piece, walk, done, index);
        WC_TRY(set_skew(way, op, done));
        WC_TRY(make_room(way, &piece, &room));
        uint64_t span = cut_box(walk, strides, index, (int64_t)room, &box, &piece.count);
        WC_TRY(add_to_leg(&way->bounce->tensor_leg, piece, op->walk ? &box : NULL,
                          on_gpu && !way->task->averager && wc_op_suits_engine(&piece)));
        WC_TRY(add_slot_leg(way, &piece, &box, span));
        done += piece.count;
    }
    return WCAST_OK;
}

/* One of the two devices is a GPU, or the slot would be within reach. */
static wcast_status equip(wc_bounce *bounce, wcast_device tensors, wcast_device slot,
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
    passage way = {.bounce = bounce,
                   .executor = executor,
                   .task = task,
                   .slot = memory->base + offset,
                   .into_slot = into_slot,
                   .may_bridge_gaps = !into_slot || !(binding->has_shards || binding->boxes)};
    WC_TRY(equip(bounce, executor->device, memory->device, binding->layout->size_bytes));
    WC_TRY(reach_buffer(bounce, executor->device, &way.buffer_for_tensors));
    WC_TRY(reach_buffer(bounce, memory->device, &way.buffer_for_slot));
    wc_plan_clear(&bounce->tensor_leg.plan); /* a failure may have left pieces behind */
    wc_plan_clear(&bounce->slot_leg.plan);
    for (size_t i = 0; i < plan->op_count; i++) {
        if (i >= plan->together) /* it overwrites some of what comes before it */
            WC_TRY(move_chunk(&way));
        WC_TRY(add_op(&way, &plan->ops.at[i]));
    }
    return move_chunk(&way);
}

static void free_leg(wc_leg *leg) {
    wc_plan_free(&leg->plan);
    free(leg->walks.at);
}

void wc_bounce_close(wc_bounce *bounce) {
    wc_executor_close(&bounce->at_slot);
    if (bounce->buffer)
        bounce->gpu->pinned_free(bounce->allocated_by, bounce->buffer);
    free_leg(&bounce->tensor_leg);
    free_leg(&bounce->slot_leg);
    *bounce = (wc_bounce){0};
}
