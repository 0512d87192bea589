/* NCCL in a build without nvcc: every call fails as the GPU back end does. */
#include "relay/relay.h"

static wcast_status absent(void) {
    const wc_gpu *gpu;
    return wc_gpu_load(&gpu);
}

wcast_status wcast_nccl_version(int *version __attribute__((unused))) {
    return absent();
}

wcast_status wcast_nccl_id_create(wcast_nccl_id *id __attribute__((unused))) {
    return absent();
}

wcast_status wc_nccl_connect(wcast_relay *relay __attribute__((unused)),
                             const wcast_nccl_options *options __attribute__((unused)),
                             wcast_link *link __attribute__((unused))) {
    return absent();
}
