/* The interpreter refuses what it does not know, and gets the corners of what it knows right. */
#include "rule.h"

#include <inttypes.h>
#include <stdio.h>

RULE(an_unknown_opcode_stops_the_run_even_where_no_lane_goes, "unknown opcode: bar.sync") {
    run_ptx(wrong ? "ret; bar.sync 0;" : "ret;", 1, NULL, NULL);
}

RULE(an_unknown_modifier_stops_the_run, "unknown opcode: div.approx.f32") {
    run_ptx(wrong ? "div.approx.f32 %r0, %r1, %r2;" : "div.rn.f32 %r0, %r1, %r2;", 1, NULL, NULL);
}

RULE(a_multiply_and_add_spell_out_their_rounding, "may be fused") {
    run_ptx(wrong ? "mul.f32 %r0, %r1, %r2; add.f32 %r3, %r1, %r0;"
                  : "mul.rn.f32 %r0, %r1, %r2; add.rn.f32 %r3, %r1, %r0;",
            1, NULL, NULL);
}

RULE(a_launch_keeps_to_the_kernels_bounds, "cudaErrorInvalidConfiguration") {
    run_ptx("", 64 + wrong, NULL, NULL);
}

/* Each thread writes its own word of shared memory; %r1 is where its neighbour's is. */
#define WRITE_OWN_WORD(distance)                                                                   \
    ".shared .align 4 .b8 words[256]; mov.u32 %r0, %tid.x; xor.b32 %r1, %r0, " #distance ";"       \
    "mad.lo.u32 %r0, %r0, 4, words; mad.lo.u32 %r1, %r1, 4, words; st.shared.u32 [%r0], 1;"
#define BARRIER "bar.warp.sync -1;"
#define READ_NEIGHBOUR "ld.shared.u32 %r2, [%r1];"

RULE(a_lane_reads_what_another_wrote_after_a_barrier, "barrier of the warp is missing") {
    run_ptx(wrong ? WRITE_OWN_WORD(1) READ_NEIGHBOUR : WRITE_OWN_WORD(1) BARRIER READ_NEIGHBOUR, 32,
            NULL, NULL);
}

RULE(a_lane_overwrites_what_another_read_after_a_barrier, "barrier of the warp is missing") {
    run_ptx(wrong ? WRITE_OWN_WORD(1) BARRIER READ_NEIGHBOUR "st.shared.u32 [%r0], 2;"
                  : WRITE_OWN_WORD(1) BARRIER READ_NEIGHBOUR BARRIER "st.shared.u32 [%r0], 2;",
            32, NULL, NULL);
}

RULE(shared_memory_is_written_before_it_is_read, "never written") {
    run_ptx(wrong ? WRITE_OWN_WORD(32) BARRIER READ_NEIGHBOUR
                  : WRITE_OWN_WORD(16) BARRIER READ_NEIGHBOUR,
            32, NULL, NULL);
}

RULE(warps_keep_to_their_own_shared_memory, "another warp's") {
    run_ptx(WRITE_OWN_WORD(32) "st.shared.u32 [%r1], 2;", wrong ? 64 : 32, NULL, NULL);
}

RULE(shared_memory_has_bounds, "out of bounds in shared memory") {
    run_ptx(wrong ? WRITE_OWN_WORD(64) "st.shared.u32 [%r1], 2;" : WRITE_OWN_WORD(64), 1, NULL,
            NULL);
}

RULE(every_lane_comes_to_a_barrier, "not all 32 lanes") {
    run_ptx(BARRIER, 32 - wrong, NULL, NULL);
}

TEST(divisions_count_by_lane_unless_all_divide_one_number) {
    run_ptx("mov.u32 %r0, %tid.x; div.u32 %r0, %r0, 64; rem.u32 %r1, %r0, 3;", 20, NULL, NULL);
    CHECK_EQ(gpusim_counter("divisions", 0), 20 + 1);
}

/* Each leaves its result in %rd2, %r2, %h2 or %p2. The values follow from the PTX manual. */
static const struct {
    const char *code;
    uint64_t result;
} cases[] = {
    {"add.s32 %r2, -1, 3", 2},
    {"mul.wide.s32 %rd2, -2, 3", -6},
    {"mul.wide.u32 %rd2, -1, 2", 0x1fffffffe},
    {"mul.hi.s32 %r2, -2, 3", 0xffffffff},
    {"mul.hi.u64 %rd2, -1, -1", -2},
    {"mul.hi.s64 %rd2, -1, 5", -1},
    {"div.s32 %r2, -7, 2", 0xfffffffd},
    {"rem.s64 %rd2, -7, 2", -1},
    {"rem.u32 %r2, -1, 10", 5},
    {"min.s16 %h2, -1, 1", 0xffff},
    {"min.u32 %r2, -1, 1", 1},
    {"abs.s32 %r2, -5", 5},
    {"shr.s32 %r2, 0x80000000, 40", 0xffffffff},
    {"shr.u32 %r2, -1, 31", 1},
    {"shl.b64 %rd2, 1, 64", 0},
    {"shf.l.wrap.b32 %r2, 0x80000000, 1, 33", 3},
    {"shf.r.clamp.b32 %r2, 5, 9, 33", 9},
    {"bfe.s32 %r2, 0xf0, 4, 4", 0xffffffff},
    {"bfe.u64 %rd2, -1, 60, 8", 15},
    {"bfi.b32 %r2, 0xab, -1, 8, 4", 0xfffffbff},
    {"prmt.b32 %r2, 0x33221180, 0x77665544, 0x8714", 0xff771144},
    {"clz.b32 %r2, 0", 32},
    {"bfind.u32 %r2, 0", 0xffffffff},
    {"brev.b32 %r2, 6", 0x60000000},
    {"setp.lt.s32 %p2, -1, 0", 1},
    {"setp.lt.u32 %p2, -1, 0", 0},
    {"cvt.s32.s8 %r2, 0x180", 0xffffff80},
    {"cvt.u64.u16 %rd2, -1", 0xffff},
    {"mov.b64 %rd2, {1, 2, 3, 4}", 0x0004000300020001},
    {"{ .reg .b16 low; mov.b32 {low, %h3}, 0x12345678; mov.b16 %h4, low; } add.u16 %h2, %h3, %h4",
     0x68ac},
    {"st.u8 [%rd0], 0x80; ld.s8 %r2, [%rd0]", 0xffffff80},
    {"cvt.rn.f16.f32 %h2, 0f477FEFFF", 0x7bff},
    {"cvt.rn.f16.f32 %h2, 0f477FF000", 0x7c00},
    {"cvt.rn.f16.f32 %h2, 0f33000000", 0},
    {"cvt.rn.f16.f32 %h2, 0fB3000001", 0x8001},
    {"cvt.rn.f16.f64 %h2, 0d3FF0020000000001", 0x3c01},
    {"cvt.rn.bf16.f32 %h2, 0f3F818000", 0x3f82},
    {"cvt.rn.bf16.f32 %h2, 0f00018000", 2},
    {"cvt.rn.bf16.f32 %h2, 0fFF800001", 0x7fff},
    {"cvt.rn.f16x2.f32 %r2, 0f3F800000, 0fC0000000", 0x3c00c000},
    {"cvt.rn.bf16x2.f32 %r2, 0f3F800000, 0fC0000000", 0x3f80c000},
    {"cvt.f32.f16 %r2, 1", 0x33800000},
    {"cvt.f32.bf16 %r2, 0xbf80", 0xbf800000},
    {"cvt.rn.f32.u64 %r2, 0x8000008000000001", 0x5f000001},
    {"cvt.rzi.s32.f32 %r2, 0fFF800000", 0x80000000},
    {"cvt.rni.u32.f32 %r2, 0f40200000", 2},
    {"cvt.rzi.u64.f64 %rd2, 0d43F0000000000000", -1},
    {"fma.rn.f32 %r2, 0f3F800001, 0f3F800001, 0fBF800002", 0x28800000},
    {"min.f32 %r2, 0f7FC00000, 0f3F800000", 0x3f800000},
    {"max.f32 %r2, 0f80000000, 0f00000000", 0},
    {"setp.ne.f32 %p2, 0f7FC00000, 0f00000000", 0},
    {"setp.neu.f32 %p2, 0f7FC00000, 0f00000000", 1},
};

TEST(instructions_give_the_values_that_ptx_defines) {
    uint64_t *result = (uint64_t *)pinned_memory(SMALL);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char body[512];
        snprintf(body, sizeof body, "%s %s; %s",
                 "mov.b64 %rd2, 0; mov.b32 %r2, 0; mov.b16 %h2, 0; mov.pred %p2, 0;", cases[i].code,
                 "@%p2 mov.b64 %rd2, 1; cvt.u32.u16 %r3, %h2; or.b32 %r3, %r3, %r2;"
                 "cvt.u64.u32 %rd3, %r3; or.b64 %rd3, %rd3, %rd2; st.u64 [%rd0], %rd3;");
        run_ptx(body, 1, result, NULL);
        if (*result != cases[i].result)
            FAIL("%s gives %#" PRIx64 ", not %#" PRIx64, cases[i].code, *result, cases[i].result);
    }
}

/* In scramble.cu. */
uint64_t scramble_on_host(uint64_t seed);
void scramble_on_gpu(uint64_t *results, unsigned count);

TEST(compiled_code_gives_what_the_host_gives) {
    enum { COUNT = 5000 };
    uint64_t *results = (uint64_t *)pinned_memory(COUNT * sizeof *results);
    scramble_on_gpu(results, COUNT);
    CUDA(cudaGetLastError());
    CUDA(cudaDeviceSynchronize());
    for (int i = 0; i < COUNT; i++)
        CHECK_EQ(results[i], scramble_on_host(i));
}
