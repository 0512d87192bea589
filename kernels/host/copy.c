/* Decides how to execute a copy on the host. */
#include "kernels/host/copy.h"

static void copy_part(const wc_copy *part, const void *isa, bool stream) {
    ((const wc_isa *)isa)->copy(part, stream);
}

void wc_host_copy_with(const wc_copy *copy, const wc_isa *isa, bool stream, unsigned threads) {
    wc_host_pass(&(wc_pass){copy, copy_part, isa, stream}, threads);
}

void wc_host_copy_portion(const wc_copy *copy, uint64_t whole_bytes) {
    if (copy->op_count == 0 || copy->begin >= copy->end)
        return;
    uint64_t bytes = wc_host_pass_bytes(copy);
    bool stream = wc_host_should_stream(2 * (bytes > whole_bytes ? bytes : whole_bytes));
    wc_pass pass = {copy, copy_part, wc_host_isa(), stream};
    unsigned threads = wc_host_threads_for(bytes);
    /* An optimizer leaves the last of the weights in the cache. Copying the first ones first would
     * push those out just before their turn. */
    if (threads < 2 && !pass.stream && copy->ops[0].dst_base == WC_BASE_SLOT)
        wc_host_pass_backwards(&pass);
    else
        wc_host_pass(&pass, threads);
}

void wc_host_copy(const wc_copy *copy) {
    wc_host_copy_portion(copy, 0);
}
