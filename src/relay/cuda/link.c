/* A link over a non-blocking NCCL communicator. A dead peer may raise no error, so nothing here
 * waits inside NCCL or CUDA: every wait polls, under the relay's own deadline. Ranks that are all
 * on one host use NCCL only to broadcast, and sum in shared memory. */
#include "base/clock.h"
#include "base/workers.h"
#include "relay/cuda/nccl_api.h"
#include "relay/id_file.h"
#include "relay/relay.h"
#include "relay/shared_sum.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What an abort gets at least, however short the relay's timeout. */
#define ABORT_TIMEOUT_NS (5 * WCAST_SECOND)

/* The sleep between looks at an operation. Linux's usual timer slack makes it twice as long. */
#define POLL_NS (WCAST_SECOND / 20000)

typedef struct nccl_link {
    const wc_gpu *gpu;
    wcast_device device;
    int64_t timeout_ns;
    wc_nccl_comm *comm;
    cudaStream_t stream;
    void *words, *pinned_words; /* for sums. A copy with pageable memory could block. */
    size_t words_bytes;
    wc_shared_sum shared_sum;
    _Atomic bool aborted;
} nccl_link;

static int64_t timeout_plus(const nccl_link *link, int64_t more_ns) {
    bool is_endless = link->timeout_ns < 0 || link->timeout_ns > INT64_MAX - more_ns;
    return is_endless ? WCAST_FOREVER : link->timeout_ns + more_ns;
}

/* Whether NCCL is done with the last call: until then its kernel may not be in the stream. */
static wcast_status poll_call(const nccl_link *link, const char *call, bool *done) {
    int state = WC_NCCL_SUCCESS;
    WC_TRY(wc_nccl_status(wc_nccl.get_async_error(link->comm, &state), call));
    *done = state == WC_NCCL_SUCCESS;
    return wc_nccl_status(state, call);
}

/* Waits until the last call's work is in the stream, and with `drain` until that is empty. */
static wcast_status await(const nccl_link *link, const char *call, bool drain, wc_wait *wait) {
    for (;;) {
        bool done;
        WC_TRY(poll_call(link, call, &done));
        if (done && !drain)
            return WCAST_OK;
        cudaError_t error = done ? cudaStreamQuery(link->stream) : cudaErrorNotReady;
        if (error == cudaSuccess) /* a kernel also ends early on an error */
            return poll_call(link, call, &done);
        if (error != cudaErrorNotReady)
            return wc_cuda_status(error, "cudaStreamQuery");
        wait->wake_ns = wc_now_ns() + POLL_NS;
        WC_TRY(wc_wait_poll(wait, "the other ranks"));
    }
}

static wcast_status broadcast_here(const nccl_link *link, void *data, size_t size_bytes) {
    wc_wait wait = wc_wait_for(link->timeout_ns);
    WC_TRY(wc_nccl_status(
        wc_nccl.broadcast(data, data, size_bytes, WC_NCCL_UINT8, 0, link->comm, link->stream),
        "ncclBroadcast"));
    return await(link, "ncclBroadcast", true, &wait);
}

static wcast_status broadcast(void *context, void *data, size_t size_bytes) {
    const nccl_link *link = context;
    wc_cuda_scope scope;
    WC_TRY(wc_cuda_enter(link->device, &scope));
    wcast_status status = broadcast_here(link, data, size_bytes);
    wc_cuda_leave(&scope);
    return status;
}

static wcast_status sum_here(const nccl_link *link, int64_t *words, size_t count) {
    wc_wait wait = wc_wait_for(link->timeout_ns);
    size_t size_bytes = count * sizeof *words;
    memcpy(link->pinned_words, words, size_bytes);
    WC_TRY(WC_CUDA(cudaMemcpyAsync, link->words, link->pinned_words, size_bytes,
                   cudaMemcpyHostToDevice, link->stream));
    WC_TRY(wc_nccl_status(wc_nccl.all_reduce(link->words, link->words, count, WC_NCCL_INT64,
                                             WC_NCCL_SUM, link->comm, link->stream),
                          "ncclAllReduce"));
    WC_TRY(await(link, "ncclAllReduce", false, &wait));
    WC_TRY(WC_CUDA(cudaMemcpyAsync, link->pinned_words, link->words, size_bytes,
                   cudaMemcpyDeviceToHost, link->stream));
    WC_TRY(await(link, "ncclAllReduce", true, &wait));
    memcpy(words, link->pinned_words, size_bytes);
    return WCAST_OK;
}

static wcast_status sum(void *context, int64_t *words, size_t count) {
    const nccl_link *link = context;
    if (count * sizeof *words > link->words_bytes)
        return wc_fail(WCAST_ERR_LIMIT, "a sum of %zu words is too long", count);
    if (wc_shared_sum_is_open(&link->shared_sum)) {
        /* A rank in good health may come one slice late, having slept for a version or a slot. */
        wc_wait wait = wc_wait_for(timeout_plus(link, WC_WAIT_SLICE_NS));
        return wc_shared_sum_run(&link->shared_sum, words, count, &wait);
    }
    wc_cuda_scope scope;
    WC_TRY(wc_cuda_enter(link->device, &scope));
    wcast_status status = sum_here(link, words, count);
    wc_cuda_leave(&scope);
    return status;
}

/* After an abort the stream runs on to its end, writing what it has. */
static void *abort_and_drain(void *context) {
    nccl_link *link = context;
    wc_cuda_scope scope;
    bool entered = wc_cuda_enter(link->device, &scope) == WCAST_OK;
    wc_nccl.abort(link->comm);
    wc_cuda_ignore(cudaStreamSynchronize(link->stream));
    if (entered)
        wc_cuda_leave(&scope);
    atomic_store(&link->aborted, true);
    return NULL;
}

/* Ends the communicator, if any, and says whether that worked. An orderly end would need the other
 * ranks, so it is always an abort; and that has been seen to hang, so it gets a thread. */
static bool end_communicator(nccl_link *link) {
    if (!link->comm)
        return true;
    pthread_t thread;
    atomic_store(&link->aborted, false);
    if (wc_thread_start(&thread, "wcast-abort", abort_and_drain, link) != 0) {
        abort_and_drain(link);
    } else {
        wc_wait wait = wc_wait_firmly();
        wait.timeout_ns = timeout_plus(link, ABORT_TIMEOUT_NS);
        while (!atomic_load(&link->aborted)) {
            if (wc_wait_poll(&wait, "ncclCommAbort") != WCAST_OK) {
                pthread_detach(thread);
                return false;
            }
        }
        pthread_join(thread, NULL);
    }
    link->comm = NULL;
    return true;
}

static bool close_link(void *context) {
    nccl_link *link = context;
    if (!end_communicator(link))
        return false;
    wc_shared_sum_close(&link->shared_sum);
    if (link->words)
        link->gpu->free(link->device, link->words);
    if (link->pinned_words)
        link->gpu->pinned_free(link->device, link->pinned_words);
    if (link->stream) {
        wc_cuda_scope scope;
        bool entered = wc_cuda_enter(link->device, &scope) == WCAST_OK;
        wc_cuda_ignore(cudaStreamDestroy(link->stream));
        if (entered)
            wc_cuda_leave(&scope);
    }
    free(link);
    return true;
}

/* Whether rank 0 has written another id since this rank read its own. */
static bool is_superseded(const char *id_file, const wcast_nccl_id *id) {
    wcast_nccl_id now;
    return id_file && wc_id_file_read(id_file, &now) == WCAST_OK &&
           memcmp(&now, id, sizeof now) != 0;
}

static wcast_status join(nccl_link *link, const wcast_nccl_options *options,
                         const wcast_nccl_id *id) {
    static const char call[] = "ncclCommInitRankConfig";
    wc_nccl_config config = WC_NCCL_NON_BLOCKING;
    WC_TRY(wc_nccl_status(
        wc_nccl.init_rank(&link->comm, options->rank_count, *id, options->rank, &config), call));
    for (wc_wait wait = wc_wait_for(link->timeout_ns);;) {
        bool done;
        WC_TRY(poll_call(link, call, &done));
        if (done)
            return WCAST_OK;
        if (is_superseded(options->id_file, id))
            return wc_fail(WCAST_ERR_PEER_LOST, "%s has a new id", options->id_file);
        WC_TRY(wc_wait_poll(&wait, "every rank to connect"));
    }
}

static wcast_status join_as_root(nccl_link *link, const wcast_nccl_options *options) {
    wcast_nccl_id id;
    WC_TRY(wcast_nccl_id_create(&id));
    WC_TRY(wc_id_file_write(options->id_file, &id));
    wcast_status status = join(link, options, &id);
    if (!is_superseded(options->id_file, &id))
        unlink(options->id_file);
    return status;
}

/* The file may be left from a rank 0 that has died, and an id serves only once. So this waits for
 * an id that it has not used yet. */
static wcast_status join_from_file(nccl_link *link, const wcast_nccl_options *options,
                                   wcast_nccl_id *spent) {
    for (wc_wait wait = wc_wait_for(link->timeout_ns);;) {
        wcast_nccl_id id;
        wcast_status status = wc_id_file_read(options->id_file, &id);
        if (status == WCAST_OK && memcmp(&id, spent, sizeof id) != 0) {
            *spent = id;
            return join(link, options, &id);
        }
        if (status != WCAST_OK && status != WCAST_ERR_NOT_FOUND)
            return status;
        WC_TRY(wc_wait_poll(&wait, "rank 0 to write the id file"));
    }
}

static wcast_status connect_here(nccl_link *link, const wcast_nccl_options *options,
                                 wcast_nccl_id *spent) {
    WC_TRY(WC_CUDA(cudaStreamCreateWithFlags, &link->stream, cudaStreamNonBlocking));
    WC_TRY(link->gpu->alloc(link->device, link->words_bytes, NULL, &link->words));
    WC_TRY(link->gpu->pinned_alloc(link->device, link->words_bytes, &link->pinned_words));
    if (options->id)
        return join(link, options, options->id);
    return options->rank == 0 ? join_as_root(link, options) : join_from_file(link, options, spent);
}

/* Moves the sums to shared memory if every rank is on rank 0's host. The ranks find that out by
 * sums, so all decide alike. */
static wcast_status try_shared_sum(nccl_link *link, const wcast_nccl_options *options,
                                   uint64_t host_id) {
    int64_t source[2] = {0};
    if (options->rank == 0) {
        source[0] = (int64_t)host_id;
        source[1] = (int64_t)wc_mix(wc_mix(host_id, (uint64_t)getpid()), (uint64_t)wc_now_ns());
    }
    WC_TRY(sum_here(link, source, 2));
    int64_t elsewhere = (uint64_t)source[0] != host_id;
    WC_TRY(sum_here(link, &elsewhere, 1));
    if (elsewhere)
        return WCAST_OK;
    link->shared_sum = (wc_shared_sum){.rank = options->rank,
                                       .rank_count = options->rank_count,
                                       .most_words = link->words_bytes / sizeof(int64_t)};
    wc_wait wait = wc_wait_for(link->timeout_ns);
    return wc_shared_sum_open(&link->shared_sum, (uint64_t)source[1], &wait);
}

wcast_status wc_nccl_connect(wcast_relay *relay, const wcast_nccl_options *options,
                             wcast_link *out) {
    const wc_gpu *gpu;
    WC_TRY(wc_gpu_for(relay->options.device, &gpu));
    WC_TRY(wc_nccl_load());
    nccl_link *link = calloc(1, sizeof *link);
    if (!link)
        return wc_fail_memory();
    link->gpu = gpu;
    link->device = relay->options.device;
    link->timeout_ns = relay->options.timeout_ns;
    link->words_bytes = wc_round_up((uint64_t)options->rank_count * sizeof(int64_t), 4096);
    *out = (wcast_link){.size = sizeof *out,
                        .rank = options->rank,
                        .rank_count = options->rank_count,
                        .context = link,
                        .broadcast = broadcast,
                        .sum = sum,
                        .close = close_link,
                        .pause_ns = options->pause_ns};
    wc_cuda_scope scope;
    WC_TRY(wc_cuda_enter(link->device, &scope));
    wcast_status status = connect_here(link, options, &relay->spent_id);
    if (status == WCAST_OK)
        status = try_shared_sum(link, options, relay->host_id);
    wc_cuda_leave(&scope);
    if (wc_shared_sum_is_open(&link->shared_sum))
        out->pause_ns = 0;
    return status == WCAST_ERR_TIMEOUT ? WCAST_ERR_PEER_LOST : status;
}
