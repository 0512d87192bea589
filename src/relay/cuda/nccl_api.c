/* Loading NCCL, and its errors as ours. */
#include "relay/cuda/nccl_api.h"

#include "base/library.h"

#define OLDEST_VERSION 21800

wc_nccl_api wc_nccl;

static wcast_status check_version(void) {
    int version = 0;
    WC_TRY(wc_nccl_status(wc_nccl.get_version(&version), "ncclGetVersion"));
    if (version < OLDEST_VERSION)
        return wc_fail(WCAST_ERR_UNAVAILABLE, "NCCL has version code %d; relays need %d or later",
                       version, OLDEST_VERSION);
    return WCAST_OK;
}

#define SYMBOL(name, field)                                                                        \
    { #name, offsetof(wc_nccl_api, field) }

static const wc_symbol symbols[] = {
    SYMBOL(ncclGetVersion, get_version),
    SYMBOL(ncclGetUniqueId, get_unique_id),
    SYMBOL(ncclCommInitRankConfig, init_rank),
    SYMBOL(ncclCommGetAsyncError, get_async_error),
    SYMBOL(ncclCommAbort, abort),
    SYMBOL(ncclBroadcast, broadcast),
    SYMBOL(ncclAllReduce, all_reduce),
    SYMBOL(ncclGetErrorString, get_error_string),
    SYMBOL(ncclGetLastError, get_last_error),
    {0},
};

static const char *const files[] = {"libnccl.so.2", NULL};

static wc_library library = {
    .title = "NCCL", .files = files, .symbols = symbols, .table = &wc_nccl, .check = check_version};

wcast_status wc_nccl_load(void) {
    return wc_library_load(&library);
}

wcast_status wc_nccl_status(int result, const char *call) {
    if (result == WC_NCCL_SUCCESS || result == WC_NCCL_IN_PROGRESS)
        return WCAST_OK;
    bool is_network = result == WC_NCCL_SYSTEM_ERROR || result == WC_NCCL_REMOTE_ERROR;
    return wc_fail(is_network ? WCAST_ERR_PEER_LOST : WCAST_ERR_DEVICE, "%s failed: %s (%.400s)",
                   call, wc_nccl.get_error_string(result), wc_nccl.get_last_error(NULL));
}

wcast_status wcast_nccl_version(int *version) {
    WC_REQUIRE(version);
    WC_TRY(wc_nccl_load());
    return wc_nccl_status(wc_nccl.get_version(version), "ncclGetVersion");
}

wcast_status wcast_nccl_id_create(wcast_nccl_id *id) {
    WC_REQUIRE(id);
    WC_TRY(wc_nccl_load());
    /* No other rank is involved yet, so trying again would not help. */
    wcast_status status = wc_nccl_status(wc_nccl.get_unique_id(id), "ncclGetUniqueId");
    return status == WCAST_OK ? WCAST_OK : WCAST_ERR_DEVICE;
}
