/* The CUDA kernel moves little but the necessary bytes, in wide accesses, as the simulator counts
 * them. Small models are the hard case, since the table weighs most there. */
#include "bench/models.h"
#include "gpusim/gpusim.h"
#include "kernels/cuda/copy.h"
#include "scene.h"

#include <stdio.h>

/* Executes the scene, which must take one launch, little more traffic than its elements, 95% of
 * that in 16-byte accesses, and fewer divisions than one for every 32 elements. */
static void check_scene(scene *s, const char *what, uint64_t most_waste_percent) {
    uint64_t necessary = 0, elements = 0;
    for (const wc_op *op = s->ops; op < s->ops + s->op_count; op++) {
        necessary += op->count * (op->src_size + op->dst_size);
        elements += op->count;
    }
    printf("%s, %s to %s: ", what, wcast_dtype_name(s->ops->src_dtype),
           wcast_dtype_name(s->ops->dst_dtype));
    gpusim_counters before, after;
    gpusim_read_counters(&before);
    s->executes_once = true;
    scene_finish(s);
    gpusim_read_counters(&after);
    uint64_t moved =
        after.loaded_bytes + after.stored_bytes - before.loaded_bytes - before.stored_bytes;
    uint64_t wide = after.loaded_by_width[4] + after.stored_by_width[4] -
                    before.loaded_by_width[4] - before.stored_by_width[4];
    printf("%.4f times the necessary %.1f MB, %.2f%% in 16-byte accesses\n",
           (double)moved / necessary, necessary / 1e6, 100.0 * wide / moved);
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK(moved >= necessary && moved * 100 <= necessary * (100 + most_waste_percent));
    CHECK(wide * 100 >= moved * 95);
    CHECK((after.divisions - before.divisions) * 32 < elements);
}

/* Copies ResNet-50's tensors, each cut to a fraction of its elements, with both sides `skew`
 * elements past a boundary. */
static void check_traffic(uint64_t divisor, wcast_dtype from, wcast_dtype to, size_t skew) {
    model resnet = model_resnet50(1);
    scene *s = scene_create(1);
    for (const wcast_tensor *t = resnet.tensors; t < resnet.tensors + resnet.count; t++) {
        uint64_t count = 1;
        for (int d = 0; d < t->rank; d++)
            count *= t->shape[d];
        count = (count + divisor - 1) / divisor;
        placement src = {t->rank ? from : t->dtype, 0};
        placement dst = {t->rank ? to : t->dtype, 0};
        src.skew_bytes = skew * wcast_dtype_size(src.dtype);
        dst.skew_bytes = skew * wcast_dtype_size(dst.dtype);
        scene_add(s, src, dst, count, NULL);
    }
    CHECK_EQ(s->op_count, 320);
    model_free(&resnet);
    check_scene(s, "ResNet-50's tensors", 4); /* each chunk searches the table */
}

TEST(resnet50_is_copied_with_little_waste) {
    check_traffic(1, WCAST_FLOAT32, WCAST_FLOAT32, 0);
}

TEST(a_few_megabytes_are_copied_and_cast_with_little_waste) {
    check_traffic(48, WCAST_FLOAT32, WCAST_FLOAT32, 0);
    check_traffic(48, WCAST_FLOAT32, WCAST_BFLOAT16, 0);
    check_traffic(48, WCAST_FLOAT16, WCAST_FLOAT32, 0);
}

TEST(unaligned_edges_leave_the_rest_in_wide_accesses) {
    check_traffic(48, WCAST_FLOAT32, WCAST_FLOAT32, 3);
    check_traffic(48, WCAST_BFLOAT16, WCAST_FLOAT64, 3);
    check_traffic(48, WCAST_FLOAT32, WCAST_FLOAT16, 3);
}

/* The waste is the walk, which each tile or row reads again. */
static void check_view(const char *what, wc_walk walk) {
    static const wcast_dtype pairs[][2] = {{WCAST_FLOAT32, WCAST_FLOAT32},
                                           {WCAST_FLOAT32, WCAST_BFLOAT16},
                                           {WCAST_FLOAT16, WCAST_FLOAT32},
                                           {WCAST_BFLOAT16, WCAST_BFLOAT16},
                                           {WCAST_INT8, WCAST_INT8}};
    wc_walk back = walk;
    memcpy(back.src_strides, walk.dst_strides, sizeof walk.dst_strides);
    memcpy(back.dst_strides, walk.src_strides, sizeof walk.src_strides);
    uint64_t count = 1;
    for (int64_t d = 0; d < walk.dimensions; d++)
        count *= walk.shape[d];
    for (size_t i = 0; i < sizeof pairs / sizeof *pairs; i++) {
        scene *s = scene_create(1);
        scene_add(s, (placement){pairs[i][0], 0}, (placement){pairs[i][1], 0}, count, &walk);
        scene_add(s, (placement){pairs[i][0], 0}, (placement){pairs[i][1], 0}, count, &back);
        check_scene(s, what, 5);
    }
}

TEST(transposed_tensors_go_both_ways_in_wide_accesses) {
    check_view("transposed", (wc_walk){{208, 400}, {1, 208}, {400, 1}, 2, {0}});
    check_view("channels_last", (wc_walk){{16, 512, 9}, {4608, 1, 512}, {4608, 9, 1}, 3, {0}});
}

TEST(slices_of_a_tensor_go_both_ways_in_wide_accesses) {
    check_view("a few columns", (wc_walk){{1000, 48}, {192, 1}, {48, 1}, 2, {0}});
    check_view("many columns", (wc_walk){{50, 1376}, {5504, 1}, {1376, 1}, 2, {0}});
    check_view("columns, transposed", (wc_walk){{208, 96}, {384, 1}, {1, 208}, 2, {0}});
    check_view("half the channels, channels_last",
               (wc_walk){{16, 512, 9}, {9216, 9, 1}, {4608, 1, 512}, 3, {0}});
}
