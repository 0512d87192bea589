/* The rules of device memory and pinned memory. */
#include "rule.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

static void report_fault(int signal_number) {
    static const char text[] = "the host faulted";
    _exit(write(STDERR_FILENO, text, sizeof text) > 0 ? signal_number : 1);
}

RULE(the_host_cannot_touch_device_memory, "the host faulted") {
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = report_fault}, NULL);
    *(volatile char *)(wrong ? device_memory(SMALL) : pinned_memory(SMALL)) = 1;
}

RULE(new_memory_is_not_zero, WRONG_DATA) {
    char *memory = device_memory(SMALL);
    if (!wrong)
        CUDA(cudaMemset(memory, 0, SMALL));
    expect_bytes(memory, 0, NULL);
}

RULE(the_last_lane_stays_in_bounds, "out of bounds") {
    run_ptx("mov.u32 %r1, %tid.x; mad.wide.u32 %rd0, %r1, 4, %rd0;" STORE_WORD, 40,
            device_memory(40 * 4 - wrong), NULL);
}

RULE(a_load_does_not_start_before_its_block, "out of bounds") {
    run_ptx("ld.global.u8 %h0, [%rd0+-1];", 1, device_memory(SMALL) + !wrong, NULL);
}

RULE(a_vector_is_aligned_as_a_whole, "misaligned") {
    run_ptx("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%rd0];", 1,
            device_memory(SMALL) + (wrong ? 8 : 16), NULL);
}

RULE(parameters_have_bounds, "its parameters") {
    run_ptx("mov.u64 %rd2, first; add.u64 %rd2, %rd2, %rd0; ld.param.u64 %rd3, [%rd2];", 1,
            (void *)(uintptr_t)(wrong ? 16 : 8), NULL);
}

RULE(local_memory_has_bounds, "local memory") {
    run_ptx(".local .align 4 .b8 depot[8]; add.u64 %rd2, depot, %rd0; st.local.u32 [%rd2], 1;", 1,
            (void *)(uintptr_t)(wrong ? 8 : 4), NULL);
}

RULE(a_copy_stays_in_bounds, "out of bounds") {
    CUDA(cudaMemcpy(device_memory(SMALL - wrong), device_memory(SMALL), SMALL, cudaMemcpyDefault));
}

RULE(a_copy_names_its_true_direction, "direction") {
    CUDA(cudaMemcpy(device_memory(SMALL), pinned_memory(SMALL), SMALL,
                    wrong ? cudaMemcpyDeviceToHost : cudaMemcpyHostToDevice));
}

RULE(the_sides_of_a_copy_do_not_overlap, "overlap") {
    char *memory = device_memory(2 * SMALL);
    CUDA(cudaMemcpy(memory, memory + SMALL - wrong, SMALL, cudaMemcpyDeviceToDevice));
    CUDA(cudaDeviceSynchronize());
}

RULE(memory_outlives_the_work_that_uses_it, "released") {
    char *memory = device_memory(SMALL);
    CUDA(launch_ptx(STORE_WORD, 1, memory, NULL, NULL));
    if (!wrong)
        CUDA(cudaDeviceSynchronize());
    CUDA(cudaFree(memory));
    CUDA(cudaDeviceSynchronize());
}

RULE(memory_is_freed_once, "not the start of a live block") {
    char *memory = device_memory(SMALL);
    CUDA(cudaFree(memory));
    CUDA(cudaFree(wrong ? memory : NULL));
}

RULE(a_kernel_cannot_reach_pageable_memory, "not pinned") {
    run_ptx(LOAD_WORD, 1, wrong ? mapped_pages(PAGE, PROT_READ) : pinned_memory(SMALL), NULL);
}

RULE(another_gpus_memory_needs_peer_access, "without peer access") {
    char *memory = device_memory(SMALL);
    CUDA(cudaSetDevice(1));
    if (!wrong)
        CUDA(cudaDeviceEnablePeerAccess(0, 0));
    run_ptx(LOAD_WORD, 1, memory, NULL);
}

static char *registered_page(unsigned flags) {
    char *page = mapped_pages(2 * PAGE, PROT_READ | PROT_WRITE);
    CUDA(cudaHostRegister(page, PAGE, cudaHostRegisterMapped | flags));
    return page;
}

static void *device_pointer(void *page) {
    void *pointer = NULL;
    CUDA(cudaHostGetDevicePointer(&pointer, page, 0));
    return pointer;
}

RULE(registration_takes_whole_pages, "not whole pages") {
    CUDA(cudaHostRegister(mapped_pages(PAGE, PROT_READ | PROT_WRITE), PAGE - wrong, 0));
}

RULE(a_page_is_registered_once, "cudaErrorHostMemoryAlreadyRegistered") {
    CUDA(cudaHostRegister(registered_page(0) + (wrong ? 0 : PAGE), PAGE, 0));
}

RULE(a_kernel_needs_the_device_pointer, "not the device pointer") {
    char *page = registered_page(0);
    page[7] = 1;
    run_ptx(STORE_WORD, 1, wrong ? page + 4 : device_pointer(page + 4), NULL);
    CHECK_EQ(page[7], 0);
}

RULE(a_copy_does_not_span_registered_and_other_memory, "spans") {
    CUDA(cudaMemcpy(device_memory(SMALL), registered_page(0) + PAGE - SMALL + wrong, SMALL,
                    cudaMemcpyHostToDevice));
}

RULE(a_read_only_mapping_needs_its_flag, "cudaErrorInvalidValue") {
    CUDA(cudaHostRegister(mapped_pages(PAGE, PROT_READ), PAGE,
                          wrong ? 0 : cudaHostRegisterReadOnly));
}

RULE(only_a_portable_registration_serves_other_gpus, "not portable") {
    char *pages = mapped_pages(PAGE, PROT_READ | PROT_WRITE);
    void *address = NULL;
    CUDA(cudaHostRegister(pages, PAGE,
                          cudaHostRegisterMapped | (wrong ? 0 : cudaHostRegisterPortable)));
    CUDA(cudaSetDevice(1));
    CUDA(cudaHostGetDevicePointer(&address, pages, 0));
    run_ptx(LOAD_WORD, 1, address, NULL);
}

RULE(a_read_only_registration_is_not_written, "registered read-only") {
    void *pointer = device_pointer(registered_page(cudaHostRegisterReadOnly));
    run_ptx(wrong ? LOAD_WORD STORE_WORD : LOAD_WORD, 1, pointer, NULL);
}

RULE(streams_drain_before_unregistering, "not pinned, or no longer") {
    char *page = registered_page(0);
    CUDA(cudaMemcpyAsync(page, device_memory(SMALL), SMALL, cudaMemcpyDeviceToHost, NULL));
    if (!wrong)
        CUDA(cudaDeviceSynchronize());
    CUDA(cudaHostUnregister(page));
    CUDA(cudaDeviceSynchronize());
}

RULE(unregistering_comes_before_unmapping, "unmapped while it was registered") {
    char *page = registered_page(0);
    if (wrong)
        munmap(page, PAGE);
    CUDA(cudaHostUnregister(page));
}

TEST(pointer_attributes_tell_the_kinds_of_memory_apart) {
    struct cudaPointerAttributes found;
    char *page = registered_page(0);
    CUDA(cudaSetDevice(1));
    CUDA(cudaPointerGetAttributes(&found, device_memory(SMALL) + SMALL - 1));
    CHECK(found.type == cudaMemoryTypeDevice && found.device == 1 && !found.hostPointer);
    CUDA(cudaPointerGetAttributes(&found, page + 8));
    CHECK(found.type == cudaMemoryTypeHost && found.hostPointer == page + 8);
    CHECK(found.devicePointer == device_pointer(page + 8));
    CUDA(cudaPointerGetAttributes(&found, page + PAGE));
    CHECK_EQ(found.type, cudaMemoryTypeUnregistered);
}
