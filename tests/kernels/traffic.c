/* The CUDA kernel moves little but the necessary bytes, in wide accesses, as the simulator counts
 * them. Small models are the hard case, since the table weighs most there. */
#include "bench/models.h"
#include "gpusim/gpusim.h"
#include "scene.h"

#include <stdio.h>

/* Copies ResNet-50's tensors, each cut to a fraction of its elements, with both sides `skew`
 * elements past a boundary. */
static void check_traffic(uint64_t divisor, wcast_dtype from, wcast_dtype to, size_t skew) {
    model resnet = model_resnet50(1);
    scene *s = scene_create(1);
    uint64_t necessary = 0;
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
        necessary += count * (wcast_dtype_size(src.dtype) + wcast_dtype_size(dst.dtype));
    }
    CHECK_EQ(s->run_count, 320);
    model_free(&resnet);

    gpusim_counters before, after;
    gpusim_read_counters(&before);
    scene_finish(s);
    gpusim_read_counters(&after);
    uint64_t moved =
        after.loaded_bytes + after.stored_bytes - before.loaded_bytes - before.stored_bytes;
    uint64_t wide = after.loaded_by_width[4] + after.stored_by_width[4] -
                    before.loaded_by_width[4] - before.stored_by_width[4];
    printf("1/%d, %s to %s: %.4f times the necessary %.1f MB, %.2f%% in 16-byte accesses\n",
           (int)divisor, wcast_dtype_name(from), wcast_dtype_name(to), (double)moved / necessary,
           necessary / 1e6, 100.0 * wide / moved);
    CHECK_EQ(after.launches - before.launches, 1);
    CHECK(moved >= necessary && moved * 100 <= necessary * 102);
    CHECK(wide * 100 >= moved * 95);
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
