/* The stand-in's ids and communicators. */
#include "comm.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define SHARED_BYTES (MAX_RANKS * sizeof(member))

ncclsim_state ncclsim;
static _Atomic(const char *) last_error = "";

static ncclResult_t fail(ncclComm_t comm, ncclResult_t error, const char *text) {
    last_error = text;
    return comm->error = error;
}

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage  ? "invalid usage"
           : result == ncclRemoteError ? "remote process exited or there was a network error"
                                       : "another error";
}

const char *ncclGetLastError(ncclComm_t comm __attribute__((unused))) {
    return last_error;
}

/* The file stays open for good, as the real listener's thread may. */
ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    int fd = memfd_create("ncclsim", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, SHARED_BYTES) != 0)
        return ncclSystemError;
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "/proc/%d/fd/%d", getpid(), fd);
    return ncclSuccess;
}

static member *map_members(ncclUniqueId id) {
    id.internal[sizeof id.internal - 1] = '\0';
    int fd = strncmp(id.internal, "/proc/", 6) == 0 ? open(id.internal, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return NULL;
    void *members = lseek(fd, 0, SEEK_END) == SHARED_BYTES
                        ? mmap(NULL, SHARED_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
                        : MAP_FAILED;
    close(fd);
    return members == MAP_FAILED ? NULL : members;
}

static void check_config(const ncclConfig_t *config) {
    ncclConfig_t usual = NCCL_CONFIG_INITIALIZER;
    if (!config || config->magic != usual.magic || config->version > usual.version ||
        config->size < offsetof(ncclConfig_t, splitShare) || config->size > sizeof usual)
        gpusim_violation("ncclCommInitRankConfig was given no valid ncclConfig_t");
    if (config->blocking != 0)
        gpusim_violation("a blocking communicator cannot be aborted safely");
    if (config->cgaClusterSize != usual.cgaClusterSize || config->minCTAs != usual.minCTAs ||
        config->maxCTAs != usual.maxCTAs || config->netName != usual.netName)
        gpusim_violation("the stand-in for NCCL has no tuning");
}

static void take_seat(ncclComm_t comm) {
    member *own = &comm->members[comm->rank];
    struct cudaDeviceProp gpu;
    if (atomic_fetch_add(&own->arrivals, 1) != 0) {
        fail(comm, ncclInternalError, "this rank has already used this id");
    } else if (cudaGetDeviceProperties(&gpu, comm->device) != cudaSuccess) {
        fail(comm, ncclUnhandledCudaError, "cudaGetDeviceProperties failed");
    } else {
        const char *host = getenv("NCCL_HOSTID");
        memcpy(own->place, &gpu.uuid, sizeof gpu.uuid);
        snprintf(own->place + sizeof gpu.uuid, 64, "%s", host ? host : "");
        own->rank_count = comm->rank_count;
        own->seated = 1;
    }
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t *config) {
    check_config(config);
    if (nranks > MAX_RANKS || rank < 0 || rank >= nranks)
        return ncclInvalidArgument;
    ncclComm_t fresh = *comm = malloc(sizeof *fresh);
    if (!fresh)
        return ncclSystemError;
    *fresh = (struct ncclComm){.members = map_members(commId),
                               .rank = rank,
                               .rank_count = nranks,
                               .device = gpusim_current_device(),
                               .references = 1};
    if (fresh->members)
        take_seat(fresh);
    else
        fail(fresh, ncclRemoteError, "the maker of the id is gone");
    return ncclInProgress;
}

static ncclResult_t try_connect(ncclComm_t comm) {
    const member *members = comm->members;
    for (int i = 0; i < comm->rank_count; i++) {
        if (!members[i].seated)
            return ncclInProgress;
        if (members[i].rank_count != comm->rank_count)
            return fail(comm, ncclInvalidUsage, "the ranks differ on their number");
        for (int other = 0; other < i; other++)
            if (memcmp(members[i].place, members[other].place, sizeof members->place) == 0)
                return fail(comm, ncclInvalidUsage, "Duplicate GPU detected");
    }
    comm->connected = true;
    return ncclSuccess;
}

static ncclResult_t advance(ncclComm_t comm) {
    if (comm->error != ncclSuccess)
        return comm->error;
    if (!comm->connected)
        return try_connect(comm);
    if (!comm->pending)
        return ncclSuccess;
    if (comm->polls_left-- > 0)
        return ncclInProgress;
    return comm->error = launch_pending(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
    *asyncError = advance(comm);
    return ncclSuccess;
}

void comm_release(ncclComm_t comm) {
    if (atomic_fetch_sub(&comm->references, 1) > 1)
        return;
    if (comm->members)
        munmap(comm->members, SHARED_BYTES);
    free(comm);
}

/* Returns before its operations have ended: they do when their streams next run. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
    while (ncclsim.abort_hangs)
        usleep(10000);
    if (comm->pending)
        launch_pending(comm);
    comm->aborted = true;
    comm_release(comm);
    return ncclSuccess;
}
