/* The part of NCCL that relays use, opened on first use. It is declared here so that a build needs
 * no nccl.h; the tests' stand-in is compiled against the real one. */
#ifndef WC_RELAY_CUDA_NCCL_API_H
#define WC_RELAY_CUDA_NCCL_API_H

#include "device/cuda/runtime.h"

#include <limits.h>
#include <weightcast/relay.h>

enum { WC_NCCL_SUCCESS = 0, WC_NCCL_SYSTEM_ERROR = 2, WC_NCCL_REMOTE_ERROR = 6 };
enum { WC_NCCL_IN_PROGRESS = 7 };
enum { WC_NCCL_UINT8 = 1, WC_NCCL_INT64 = 4 };
enum { WC_NCCL_SUM = 0 };

/* ncclConfig_t as of 2.17. Later releases go by its size and version. */
typedef struct wc_nccl_config {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_blocks, max_blocks;
    const char *network;
} wc_nccl_config;
#define WC_NCCL_NON_BLOCKING                                                                       \
    { sizeof(wc_nccl_config), 0xcafebeef, 21700, 0, INT_MIN, INT_MIN, INT_MIN, NULL }

typedef struct wc_nccl_comm wc_nccl_comm;

typedef struct wc_nccl_api {
    int (*get_version)(int *version);
    int (*get_unique_id)(wcast_nccl_id *id);
    int (*init_rank)(wc_nccl_comm **comm, int rank_count, wcast_nccl_id id, int rank,
                     wc_nccl_config *config);
    int (*get_async_error)(wc_nccl_comm *comm, int *result);
    int (*abort)(wc_nccl_comm *comm);
    int (*broadcast)(const void *from, void *to, size_t count, int dtype, int root,
                     wc_nccl_comm *comm, cudaStream_t stream);
    int (*all_reduce)(const void *from, void *to, size_t count, int dtype, int operation,
                      wc_nccl_comm *comm, cudaStream_t stream);
    const char *(*get_error_string)(int result);
    const char *(*get_last_error)(wc_nccl_comm *comm);
} wc_nccl_api;

/* Filled once wc_nccl_load has succeeded. */
extern wc_nccl_api wc_nccl;

wcast_status wc_nccl_load(void);

/* A result as a status. Work in progress is no failure, and the network's are a lost peer. */
wcast_status wc_nccl_status(int result, const char *call);

#endif
