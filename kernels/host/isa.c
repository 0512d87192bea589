/* Learns, once, which instruction set to use and how large the cache is. */
#include "kernels/host/isa.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A larger cache is shared among so many cores that one copy cannot count on more of it. */
#define MAX_CACHE_BYTES (UINT64_C(32) << 20)

const wc_isa *const wc_isas[] = {
#if defined(__x86_64__)
    &wc_isa_skylake,  &wc_isa_avx512, &wc_isa_avx2,
#elif defined(__aarch64__)
    &wc_isa_neon,
#endif
    &wc_isa_portable, NULL,
};

static pthread_once_t once = PTHREAD_ONCE_INIT;
static const wc_isa *chosen;
static uint64_t cache_bytes;

static const wc_isa *choose_isa(const char *wanted) {
    const wc_isa *best = NULL;
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        if (!(*isa)->is_supported())
            continue;
        if (wanted && strcmp(wanted, (*isa)->name) == 0)
            return *isa;
        if (!best && (!(*isa)->is_suited || (*isa)->is_suited()))
            best = *isa;
    }
    return best;
}

/* From sysfs, since sysconf() gives 0 on aarch64 and the sum over all dies on some AMD CPUs. */
static uint64_t largest_cache_bytes(void) {
    uint64_t largest = 0;
    for (int index = 0;; index++) {
        char path[80], kibibytes[32] = "";
        snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu0/cache/index%d/size", index);
        int fd = open(path, O_RDONLY | O_CLOEXEC);
        if (fd < 0)
            return largest;
        ssize_t length = read(fd, kibibytes, sizeof kibibytes - 1);
        close(fd);
        uint64_t bytes = length > 0 ? strtoull(kibibytes, NULL, 10) * 1024 : 0;
        if (bytes > largest)
            largest = bytes;
    }
}

static void inspect_cpu(void) {
    chosen = choose_isa(getenv("WEIGHTCAST_ISA"));
    cache_bytes = chosen->cache_bytes ? chosen->cache_bytes : largest_cache_bytes();
    if (cache_bytes == 0 || cache_bytes > MAX_CACHE_BYTES)
        cache_bytes = MAX_CACHE_BYTES;
}

const wc_isa *wc_host_isa(void) {
    pthread_once(&once, inspect_cpu);
    return chosen;
}

const char *wcast_host_isa(void) {
    return wc_host_isa()->name;
}

bool wc_host_should_stream(uint64_t touched_bytes) {
    pthread_once(&once, inspect_cpu);
    /* Cached stores pay only if the cache holds this pass's source and destination, and the next
     * pass's destination as well. */
    return touched_bytes + touched_bytes / 2 >= cache_bytes;
}
