/* The stand-in's operations. Each reaches its stream only after some polls. A broadcast goes in
 * chunks from rank to rank; one that is aborted writes garbage, and the ranks after it then finish
 * with garbage and no error. */
#include "comm.h"

#include <stdlib.h>
#include <string.h>

enum { GARBAGE = 0xdd, SERIAL_SHIFT = 48 };

typedef struct operation {
    ncclComm_t comm;
    cudaStream_t stream;
    uint64_t serial, sum_serial;
    bool is_sum, stalled;
    void *data;
    size_t size_bytes, received, sent;
} operation;

static size_t chunk_at(const operation *op, size_t offset) {
    size_t chunk = op->size_bytes / 4 < INBOX_BYTES ? op->size_bytes / 4 + 1 : INBOX_BYTES;
    return chunk < op->size_bytes - offset ? chunk : op->size_bytes - offset;
}

static void check_order(const operation *op) {
    member *members = op->comm->members;
    uint64_t shape = op->serial << SERIAL_SHIFT | (uint64_t)op->is_sum << 47 | op->size_bytes;
    members[op->comm->rank].shapes[op->serial % 2] = shape;
    for (int i = 0; i < op->comm->rank_count; i++) {
        uint64_t theirs = members[i].shapes[op->serial % 2];
        if (theirs != 0 && theirs >> SERIAL_SHIFT == shape >> SERIAL_SHIFT && theirs != shape)
            gpusim_violation("ranks %d and %d issued different operations", op->comm->rank, i);
    }
}

/* A rank is at most one sum ahead of another, so two sides are enough. */
static bool advance_sum(const operation *op, int64_t *words) {
    member *members = op->comm->members, *own = &members[op->comm->rank];
    if (own->summed < op->sum_serial) {
        memcpy(own->words[op->sum_serial % 2], words, op->size_bytes);
        own->summed = op->sum_serial;
    }
    for (int i = 0; i < op->comm->rank_count; i++)
        if (members[i].summed < op->sum_serial)
            return false;
    for (size_t at = 0; at < op->size_bytes / sizeof *words; at++) {
        uint64_t total = 0;
        for (int i = 0; i < op->comm->rank_count; i++)
            total += (uint64_t)members[i].words[op->sum_serial % 2][at];
        words[at] = (int64_t)total;
    }
    return true;
}

static void receive(operation *op, char *bytes) {
    member *own = &op->comm->members[op->comm->rank];
    bool cut_short = own[-1].aborted_in == op->serial;
    if (own->taken < own->put) {
        size_t size_bytes = chunk_at(op, op->received);
        memcpy(bytes + op->received, own->inbox, size_bytes);
        op->received += size_bytes;
        own->taken++;
    } else if (cut_short) {
        memset(bytes + op->received, GARBAGE, op->size_bytes - op->received);
        op->received = op->size_bytes;
    }
}

static void pass_on(operation *op, const char *bytes) {
    member *next = &op->comm->members[op->comm->rank + 1];
    if (next->taken < next->put)
        return;
    size_t size_bytes = chunk_at(op, op->sent);
    memcpy(next->inbox, bytes + op->sent, size_bytes);
    op->sent += size_bytes;
    next->put++;
}

static bool is_stalled(operation *op) {
    size_t from = ncclsim.stall_from_bytes, done = op->comm->rank == 0 ? op->sent : op->received;
    bool stalled = from != 0 && op->size_bytes >= from && done >= op->size_bytes / 2;
    ncclsim.stalls += stalled && !op->stalled;
    return op->stalled = stalled;
}

static bool advance_broadcast(operation *op, char *bytes) {
    bool is_last = op->comm->rank == op->comm->rank_count - 1;
    if (is_stalled(op))
        return false;
    if (op->received < op->size_bytes)
        receive(op, bytes);
    if (!is_last && op->sent < op->received)
        pass_on(op, bytes);
    if ((is_last ? op->received : op->sent) < op->size_bytes)
        return false;
    ncclsim.broadcasts++;
    ncclsim.broadcast_bytes += op->size_bytes;
    return true;
}

static bool advance(operation *op) {
    ncclComm_t comm = op->comm;
    char *bytes =
        gpusim_translate(comm->device, op->data, op->size_bytes, op->is_sum || comm->rank != 0);
    if (comm->aborted) {
        memset(bytes + op->received, GARBAGE, op->size_bytes - op->received);
        comm->members[comm->rank].aborted_in = op->serial;
        return true;
    }
    check_order(op);
    return op->is_sum ? advance_sum(op, (int64_t *)bytes) : advance_broadcast(op, bytes);
}

static void discard(operation *op) {
    comm_release(op->comm);
    free(op);
}

static bool work(void *op, bool cancelled) {
    if (!cancelled && !advance(op))
        return false;
    discard(op);
    return true;
}

ncclResult_t launch_pending(ncclComm_t comm) {
    operation *op = comm->pending;
    comm->pending = NULL;
    comm->references++;
    if (gpusim_enqueue(op->stream, work, op) == cudaSuccess)
        return ncclSuccess;
    discard(op);
    return ncclUnhandledCudaError;
}

static ncclResult_t issue(operation fresh, const void *from) {
    ncclComm_t comm = fresh.comm;
    struct cudaPointerAttributes memory;
    if (!comm->connected || comm->pending || comm->error != ncclSuccess)
        gpusim_violation("an operation was issued on a communicator that is busy or has failed");
    if (from != fresh.data)
        gpusim_violation("the stand-in for NCCL works only in place");
    if (cudaPointerGetAttributes(&memory, fresh.data) != cudaSuccess)
        return ncclUnhandledCudaError;
    if (memory.type != cudaMemoryTypeDevice || memory.device != comm->device ||
        gpusim_stream_device(fresh.stream) != comm->device)
        gpusim_violation("NCCL was given a buffer or stream that is not on its GPU");
    fresh.serial = ++comm->operations;
    fresh.sum_serial = fresh.is_sum ? ++comm->sums : 0;
    comm->pending = malloc(sizeof fresh);
    if (!comm->pending)
        return ncclSystemError;
    *comm->pending = fresh;
    comm->polls_left = (int)(fresh.serial % 3);
    return ncclInProgress;
}

ncclResult_t ncclBroadcast(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
    if (datatype != ncclUint8 || root != 0)
        gpusim_violation("the stand-in for NCCL broadcasts only bytes, from rank 0");
    return issue((operation){.comm = comm,
                             .stream = stream,
                             .data = recvbuff,
                             .size_bytes = count,
                             .received = comm->rank == 0 ? count : 0},
                 sendbuff);
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
    if (datatype != ncclInt64 || op != ncclSum || count > MAX_WORDS)
        gpusim_violation("the stand-in for NCCL sums only a few int64");
    return issue((operation){.comm = comm,
                             .stream = stream,
                             .is_sum = true,
                             .data = recvbuff,
                             .size_bytes = count * sizeof(int64_t)},
                 sendbuff);
}
