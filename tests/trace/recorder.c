/* Stands in for a profiler: NVTX loads it, and it notes each range that ends as a line
 * "thread: domain/name version". */
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))

EXPORT char recorded[1 << 16];
EXPORT int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table);

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local nvtxEventAttributes_t open_ranges[8];
static _Thread_local int depth;

static nvtxDomainHandle_t create_domain(const char *name) {
    return (nvtxDomainHandle_t)name;
}

static int push(nvtxDomainHandle_t domain, const nvtxEventAttributes_t *event) {
    (void)domain;
    open_ranges[depth] = *event;
    return depth++;
}

static int pop(nvtxDomainHandle_t domain) {
    if (depth-- == 0)
        abort();
    char thread[16];
    pthread_getname_np(pthread_self(), thread, sizeof thread);
    pthread_mutex_lock(&mutex);
    size_t used = strlen(recorded);
    snprintf(recorded + used, sizeof recorded - used, "%s: %s/%s %d\n", thread,
             (const char *)domain, open_ranges[depth].message.ascii,
             (int)open_ranges[depth].payload.ullValue);
    pthread_mutex_unlock(&mutex);
    return depth;
}

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t get_table) {
    const NvtxExportTableCallbacks *callbacks = get_table(NVTX_ETID_CALLBACKS);
    NvtxFunctionTable table;
    unsigned size;
    if (!callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size))
        return 0;
    *table[NVTX_CBID_CORE2_DomainCreateA] = (NvtxFunctionPointer)create_domain;
    *table[NVTX_CBID_CORE2_DomainRangePushEx] = (NvtxFunctionPointer)push;
    *table[NVTX_CBID_CORE2_DomainRangePop] = (NvtxFunctionPointer)pop;
    return 1;
}
