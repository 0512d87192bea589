/* The settings, injected faults, counters and extension interface do what gpusim.h says. */
#include "rule.h"

#include <stdlib.h>
#include <sys/mman.h>

static gpusim_counters counted(void) {
    gpusim_counters now;
    gpusim_read_counters(&now);
    return now;
}

static int gpu_number(int device) {
    struct cudaDeviceProp properties;
    CUDA(cudaGetDeviceProperties(&properties, device));
    return (unsigned char)properties.uuid.bytes[0] - 0xa0;
}

TEST(visible_devices_are_chosen_by_index_or_uuid_up_to_a_bad_entry) {
    int count = 0;
    setenv("GPUSIM_GPUS", "4", 1);
    setenv("CUDA_VISIBLE_DEVICES", "3,GPU-a1b2c3d4-e5f6,7,0", 1);
    CUDA(cudaGetDeviceCount(&count));
    CHECK(count == 2 && gpu_number(0) == 3 && gpu_number(1) == 1);
    CHECK_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
    CHECK_EQ(cudaGetLastError(), cudaErrorInvalidDevice);
    CUDA(cudaGetLastError());
}

TEST(every_device_can_be_hidden) {
    int count = 0;
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    CHECK_EQ(cudaGetDeviceCount(&count), cudaErrorNoDevice);
}

TEST(without_a_driver_the_count_is_untouched_and_the_version_is_0) {
    int count = -5, version = -5;
    gpusim_set("NO_DRIVER", 1);
    CHECK_EQ(cudaGetDeviceCount(&count), cudaErrorInsufficientDriver);
    CUDA(cudaDriverGetVersion(&version));
    CHECK(count == -5 && version == 0);
}

RULE(a_setting_has_a_known_name, "no setting") {
    gpusim_set(wrong ? "PEER" : "PEER_ACCESS", 0);
}

TEST(copies_cross_gpus_without_peer_access) {
    int reachable = 1;
    gpusim_set("PEER_ACCESS", 0);
    char *from = device_memory(SMALL);
    CUDA(cudaSetDevice(1));
    CUDA(cudaDeviceCanAccessPeer(&reachable, 1, 0));
    CHECK(!reachable && cudaDeviceEnablePeerAccess(0, 0) == cudaErrorPeerAccessUnsupported);
    char *to = device_memory(SMALL);
    CUDA(cudaMemset(from, 1, SMALL));
    CUDA(cudaMemcpy(to, from, SMALL, cudaMemcpyDefault));
    expect_bytes(to, 1, NULL);
}

TEST(memory_runs_out_and_registration_fails) {
    void *memory = NULL, *page = mapped_pages(PAGE, PROT_READ | PROT_WRITE);
    gpusim_set("MEMORY_MIB", 3);
    char *first = device_memory(ARENA);
    CHECK_EQ(cudaMalloc(&memory, ARENA), cudaErrorMemoryAllocation);
    CUDA(cudaFree(first));
    device_memory(ARENA);
    gpusim_set("OUT_OF_MEMORY", 1);
    CHECK_EQ(cudaMalloc(&memory, 1), cudaErrorMemoryAllocation);
    CHECK_EQ(cudaHostAlloc(&memory, 1, 0), cudaErrorMemoryAllocation);
    gpusim_set("NO_READ_ONLY", 1);
    CHECK_EQ(cudaHostRegister(page, PAGE, cudaHostRegisterReadOnly), cudaErrorNotSupported);
    gpusim_set("REGISTER_FAILS", 1);
    CHECK_EQ(cudaHostRegister(page, PAGE, 0), cudaErrorInvalidValue);
    CHECK_EQ(counted().live, 1);
}

static void raise_flag(void *unused __attribute__((unused))) {
    flag_raise(0);
}

TEST(a_device_error_skips_later_work_and_lasts) {
    char *memory = pinned_memory(SMALL);
    gpusim_set("DEVICE_ERROR", 2);
    for (int byte = 1; byte <= 3; byte++)
        CUDA(cudaMemsetAsync(memory, byte, SMALL, NULL));
    CUDA(cudaLaunchHostFunc(NULL, raise_flag, NULL));
    CHECK_EQ(cudaDeviceSynchronize(), cudaErrorIllegalAddress);
    CHECK(*memory == 1 && flag_value(0) == 0);
    cudaGetLastError();
    CHECK_EQ(cudaMemsetAsync(memory, 0, SMALL, NULL), cudaErrorIllegalAddress);
    CHECK_EQ(cudaFreeHost(memory), cudaErrorIllegalAddress);
    CHECK_EQ(counted().live, 0);
}

TEST(the_nth_call_fails_once_and_a_failed_wait_still_waits) {
    char *memory = pinned_memory(SMALL);
    gpusim_set("FAIL_CALL", 2);
    CUDA(cudaMemsetAsync(memory, 1, SMALL, NULL));
    CUDA(cudaFree(NULL));
    CHECK_EQ(cudaMemsetAsync(memory, 2, SMALL, NULL), cudaErrorUnknown);
    CHECK_EQ(gpusim_get("FAIL_CALL"), 0);
    gpusim_set("FAIL_CALL", 1);
    CHECK_EQ(cudaDeviceSynchronize(), cudaErrorUnknown);
    CHECK_EQ(*memory, 1);
    CUDA(cudaDeviceSynchronize());
}

static void *wait_without_choosing_a_device(void *event) {
    CUDA(cudaEventSynchronize(event));
    return NULL;
}

TEST(a_new_thread_starts_on_device_0_and_costs_a_context_there) {
    cudaEvent_t spinning = NULL;
    CHECK_EQ(counted().initialised, 0);
    CUDA(cudaSetDevice(1));
    CUDA(cudaEventCreate(&spinning));
    CHECK(counted().initialised && counted().contexts == 1 && gpusim_counter("context_on", 1));
    on_another_thread(wait_without_choosing_a_device, spinning);
    CHECK(counted().contexts == 2 && counted().spin_waits == 1);
}

TEST(resources_and_work_are_counted) {
    char *memory = device_memory(SMALL), *pinned = pinned_memory(SMALL), pageable[SMALL];
    cudaStream_t stream = new_stream();
    CUDA(cudaEventDestroy(new_event()));
    CUDA(cudaMemcpyAsync(pinned, memory, SMALL, cudaMemcpyDefault, stream));
    CUDA(launch_ptx("", 1, NULL, NULL, stream));
    gpusim_counters now = counted();
    CHECK(now.allocations == 4 && now.live == 3 && now.launches == 1 && now.cold_loads == 1);
    CHECK(now.copies == 1 && now.copied_bytes == SMALL && now.syncs == 0);
    CUDA(cudaMemcpyAsync(pageable, memory, SMALL, cudaMemcpyDefault, stream));
    CUDA(cudaStreamSynchronize(stream));
    CHECK_EQ(counted().thread_syncs, 2);
}

TEST(traffic_is_counted_by_width_and_a_broadcast_once) {
    run_ptx("mov.u32 %r0, %tid.x; mad.wide.u32 %rd2, %r0, 16, %rd0;"
            "ld.global.v2.u64 {%rd3, %rd4}, [%rd2];" /* 40 lanes */
            "ld.u64 %rd3, [%rd0];"                   /* once in each of two warps */
            "rem.u32 %r1, %r0, 3; mad.wide.u32 %rd3, %r1, 4, %rd0;"
            "ld.global.u32 %r2, [%rd3];" /* three addresses in each warp */
            "setp.lt.u32 %p0, %r0, 5; @%p0 st.global.u16 [%rd2], 0;",
            40, device_memory(40 * 16), NULL);
    gpusim_counters now = counted();
    CHECK_EQ(now.loaded_by_width[4], 40 * 16);
    CHECK_EQ(now.loaded_by_width[3], 2 * 8);
    CHECK_EQ(now.loaded_by_width[2], 2 * 3 * 4);
    CHECK_EQ(now.loaded_bytes, 40 * 16 + 2 * 8 + 2 * 3 * 4);
    CHECK(now.stored_by_width[1] == 5 * 2 && now.stored_bytes == 5 * 2);
}

TEST(lanes_meet_again_after_a_branch_laid_out_of_line) {
    run_ptx("setp.lt.u32 %p0, %tid.x, 5; @%p0 bra aside; back:" LOAD_WORD "ret; aside: bra back;",
            32, device_memory(SMALL), NULL);
    CHECK_EQ(counted().loaded_bytes, 4);
}

typedef struct slow_fill {
    void *memory;
    size_t size_bytes;
    int polls;
} slow_fill;

static bool fill_at_third_poll(void *argument, bool cancelled) {
    slow_fill *fill = argument;
    CHECK(!cancelled);
    if (++fill->polls < 3)
        return false;
    memset(gpusim_translate(1, fill->memory, fill->size_bytes, true), 1, fill->size_bytes);
    return true;
}

RULE(another_librarys_work_is_polled_in_order_and_checked, "out of bounds") {
    CUDA(cudaSetDevice(1));
    cudaStream_t stream = new_stream();
    slow_fill fill = {device_memory(SMALL), SMALL + wrong, 0};
    CHECK(gpusim_current_device() == 1 && gpusim_stream_device(stream) == 1);
    CHECK_EQ(gpusim_enqueue(stream, fill_at_third_poll, &fill), cudaSuccess);
    expect_bytes(fill.memory, 1, stream);
    CHECK_EQ(fill.polls, 3);
}
