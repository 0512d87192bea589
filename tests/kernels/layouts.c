/* Every element arrives, and no other byte changes, whatever the lengths, alignments, strides and
 * cuts of the line of work. */
#include "scene.h"
#include "support/memory.h"
#include "tensor/dtype.h"

#include <stdlib.h>

static uint64_t below(uint64_t *state, uint64_t limit) {
    return next_random(state) % limit;
}

static placement random_placement(uint64_t *state, wcast_dtype dtype) {
    size_t alignment = test_device() == WCAST_HOST ? 1 : wc_dtype_alignment(dtype);
    return (placement){dtype, below(state, 3) ? below(state, 64 / alignment) * alignment : 0};
}

/* The strides of a permuted, sliced and flipped view. A source may also be broadcast. */
static void random_strides(uint64_t *state, const wc_walk *walk, int64_t *strides, bool is_source) {
    int64_t order[WCAST_MAX_RANK] = {0}, step = 1;
    uint64_t kind = below(state, 4);
    for (int64_t d = 0; d < walk->dimensions; d++) {
        int64_t other = kind >= 2 ? (int64_t)below(state, d + 1) : d;
        order[d] = order[other];
        order[other] = d;
    }
    for (int64_t i = walk->dimensions - 1; i >= 0; i--) {
        step += kind % 2 && below(state, 2) ? 1 : 0;
        strides[order[i]] = kind != 0 && below(state, 6) == 0 ? -step : step;
        step *= walk->shape[order[i]];
        if (is_source && below(state, 12) == 0)
            strides[order[i]] = 0;
    }
}

static uint64_t random_walk(uint64_t *state, wc_walk *walk) {
    static const uint64_t longest[WCAST_MAX_RANK] = {1500, 80, 20, 9, 5, 3, 2, 2};
    uint64_t count = 1;
    walk->dimensions = 1 + (int64_t)below(state, below(state, 2) ? 3 : WCAST_MAX_RANK);
    for (int64_t d = 0; d < walk->dimensions; d++) {
        walk->shape[d] = 2 + (int64_t)below(state, longest[walk->dimensions - 1]);
        count *= walk->shape[d];
    }
    random_strides(state, walk, walk->src_strides, true);
    random_strides(state, walk, walk->dst_strides, false);
    return count;
}

static scene *random_scene(uint64_t seed, int ops) {
    scene *s = scene_create(seed);
    for (int i = 0; i < ops; i++) {
        bool casts = below(&seed, 2), is_strided = below(&seed, 2);
        wcast_dtype from = 1 + below(&seed, casts ? WCAST_BFLOAT16 : WCAST_COMPLEX128);
        wcast_dtype to = casts ? 1 + below(&seed, WCAST_BFLOAT16) : from;
        placement src = random_placement(&seed, from), dst = random_placement(&seed, to);
        wc_walk walk = {0};
        uint64_t count =
            is_strided ? random_walk(&seed, &walk) : 1 + below(&seed, 2U << below(&seed, 14));
        scene_add(s, src, dst, count, is_strided ? &walk : NULL);
    }
    return s;
}

TEST(bytes_are_copied_at_every_short_length) {
    scene *s = scene_create(1);
    for (size_t length = 1; length < 2200; length += length < 300 ? 1 : 13)
        scene_add(s, (placement){WCAST_UINT8, length * 5 % 64},
                  (placement){WCAST_UINT8, length * 11 / 3 % 64}, length, NULL);
    scene_finish(s);
}

TEST(every_pair_of_alignments_works_for_every_cast_and_for_bytes) {
    static const wcast_dtype dtypes[] = {WCAST_FLOAT64, WCAST_FLOAT32, WCAST_FLOAT16,
                                         WCAST_BFLOAT16, WCAST_UINT8};
    for (int pair = 0; pair <= 16; pair++) {
        wcast_dtype from = dtypes[pair / 4], to = pair < 16 ? dtypes[pair % 4] : from;
        scene *s = scene_create(pair);
        for (size_t src = 0; src < 16; src += wcast_dtype_size(from))
            for (size_t dst = 0; dst < 16; dst += wcast_dtype_size(to))
                scene_add(s, (placement){from, src}, (placement){to, dst + src % 4 * 16},
                          1100 + s->op_count, NULL);
        for (size_t count = 1; count <= 40; count++)
            scene_add(s, (placement){from, count % 2 * 8}, (placement){to, count % 3 * 8}, count,
                      NULL);
        scene_finish(s);
    }
}

/* That distance decides which way a long copy goes. Each op moves its destination a line on. */
TEST(every_distance_within_a_page_from_source_to_destination_works) {
    scene *s = scene_create(2);
    for (size_t line = 0; line < 4096 / 64; line++)
        scene_add(s, (placement){WCAST_UINT8, 0}, (placement){WCAST_UINT8, 63}, 1500, NULL);
    scene_finish(s);
}

TEST(random_tables_are_copied_exactly) {
    for (uint64_t seed = 0; seed < 24; seed++)
        scene_finish(random_scene(seed, 1 + (int)seed));
}

TEST(a_range_touches_only_its_own_elements) {
    for (uint64_t seed = 100; seed < 140; seed++) {
        scene *s = random_scene(seed, 6);
        uint64_t state = ~seed, grains = s->work / WC_WORK_GRAIN, first = below(&state, grains);
        uint64_t length = 1 + (seed % 4 ? below(&state, grains - first) : 0);
        scene_check_range(s, first * WC_WORK_GRAIN, (first + length) * WC_WORK_GRAIN);
        free(s);
    }
}

TEST(transposed_and_channels_last_tensors_are_copied_both_ways) {
    static const wc_walk views[] = {
        {.dimensions = 2, .shape = {131, 70}, .src_strides = {1, 131}, .dst_strides = {70, 1}},
        {.dimensions = 2, .shape = {128, 64}, .src_strides = {64, 1}, .dst_strides = {1, 128}},
        {.dimensions = 3,
         .shape = {5, 130, 9},
         .src_strides = {1170, 1, 130},
         .dst_strides = {1170, 9, 1}},
        {.dimensions = 3,
         .shape = {5, 130, 9},
         .src_strides = {1170, 9, 1},
         .dst_strides = {1170, 1, 130}},
        {.dimensions = 3,
         .shape = {8, 3, 49},
         .src_strides = {147, 1, 3},
         .dst_strides = {147, 49, 1}},
        {.dimensions = 2, .shape = {7, 1111}, .src_strides = {1200, 1}, .dst_strides = {1111, 1}},
    };
    static const wcast_dtype pairs[][2] = {
        {WCAST_FLOAT32, WCAST_FLOAT32},  {WCAST_BFLOAT16, WCAST_BFLOAT16},
        {WCAST_FLOAT32, WCAST_BFLOAT16}, {WCAST_FLOAT16, WCAST_FLOAT32},
        {WCAST_INT8, WCAST_INT8},        {WCAST_FLOAT64, WCAST_FLOAT64}};
    scene *s = scene_create(2);
    for (const wc_walk *view = views; view < views + sizeof views / sizeof *views; view++) {
        uint64_t count =
            view->shape[0] * view->shape[1] * (view->dimensions == 3 ? view->shape[2] : 1);
        for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++)
            scene_add(s, (placement){pairs[i][0], 0}, (placement){pairs[i][1], 8}, count, view);
    }
    scene_finish(s);
}

/* Sides are often whole vectors and mostly aligned, which random_walk's hardly ever are. */
static uint64_t random_matrices(uint64_t *state, wc_walk *walk) {
    static const int64_t sides[] = {2, 4, 9, 16, 24, 49, 64, 80, 131, 144, 272};
    *walk = (wc_walk){.dimensions = 3, .shape = {2 + (int64_t)below(state, 2)}};
    for (int d = 1; d < 3; d++)
        walk->shape[d] = sides[below(state, sizeof sides / sizeof *sides)];
    for (int side = 0; side < 2; side++) {
        int64_t *strides = side ? walk->dst_strides : walk->src_strides;
        int inner = 1 + (int)below(state, 2), outer = 3 - inner;
        strides[inner] = 1;
        strides[outer] = walk->shape[inner] + (below(state, 3) ? 0 : 1 << below(state, 5));
        strides[0] = strides[outer] * walk->shape[outer];
    }
    return walk->shape[0] * walk->shape[1] * walk->shape[2];
}

TEST(matrices_are_transposed_and_sliced_for_every_cast_and_size) {
    static const wcast_dtype dtypes[] = {WCAST_FLOAT64, WCAST_FLOAT32, WCAST_FLOAT16,
                                         WCAST_BFLOAT16, WCAST_UINT8};
    for (uint64_t pair = 0; pair <= 16; pair++) {
        wcast_dtype from = dtypes[pair / 4], to = pair < 16 ? dtypes[pair % 4] : from;
        scene *s = scene_create(pair);
        for (uint64_t state = pair; s->op_count < 16;) {
            wc_walk walk;
            uint64_t count = random_matrices(&state, &walk);
            scene_add(s, (placement){from, below(&state, 6) ? 0 : 8},
                      (placement){to, below(&state, 6) ? 0 : 8}, count, &walk);
        }
        scene_finish(s);
    }
}

TEST(one_large_op_and_thousands_of_tiny_ones_share_a_table) {
    placement floats = {WCAST_FLOAT32, 0};
    scene *s = scene_create(4);
    for (int i = 0; i < 3001; i++)
        scene_add(s, floats, floats, i == 1500 ? 1000003 : 16, NULL);
    scene_finish(s);
}

/* Only the range's own elements exist: the op's addresses lie far before the buffers. */
static void check_far_into_an_op(const wc_walk *walk, uint64_t row_length) {
    enum { COUNT = WC_WORK_GRAIN / sizeof(float) };
    wcast_device device = test_device();
    struct {
        wc_op op;
        wc_walk walk;
        float src[COUNT];
        uint16_t dst[COUNT];
    } here = {0}, *there = test_alloc(device, sizeof here);
    if (walk)
        here.walk = *walk;
    wc_walk_finish(&here.walk);
    uint64_t first = 4 * row_length;
    here.op = (wc_op){.count = 5 * row_length,
                      .src = (uintptr_t)there->src - first * sizeof(float),
                      .dst = (uintptr_t)there->dst - first * sizeof(uint16_t),
                      .walk = walk != NULL,
                      .src_dtype = WCAST_FLOAT32,
                      .dst_dtype = WCAST_BFLOAT16,
                      .src_size = sizeof(float),
                      .dst_size = sizeof(uint16_t)};
    for (int i = 0; i < COUNT; i++)
        here.src[i] = 128.0F + (float)i;
    test_write(device, there, &here, sizeof here);
    uint64_t begin = first * sizeof(float);
    copy_on(
        device,
        &(wc_copy){&there->op, &there->walk, 1, begin, begin + WC_WORK_GRAIN, {0}, WC_OP_STRIDED},
        1);
    test_read(device, &here, there, sizeof here);
    for (int i = 0; i < COUNT; i++)
        CHECK_EQ(here.dst[i], 0x4300 + i);
    test_free(device, there);
}

TEST(elements_are_numbered_past_32_bits) {
    int64_t row = (INT64_C(1) << 32) + 1024;
    check_far_into_an_op(NULL, row);
    check_far_into_an_op(&(wc_walk){{5, row}, {row, 1}, {row, 1}, 2, {0}}, row);
    check_far_into_an_op(&(wc_walk){{5, row / 2, 2}, {row, 2, 1}, {row, 2, 1}, 3, {0}}, row);
}

TEST(an_empty_copy_reads_no_table) {
    wcast_device device = test_device();
    copy_on(device, &(wc_copy){.op_count = 0, .end = WC_WORK_GRAIN}, 1);
    copy_on(device, &(wc_copy){.op_count = 1, .begin = WC_WORK_GRAIN, .end = WC_WORK_GRAIN}, 1);
    test_stream_sync(device, NULL);
}
