/* Patches of many pieces: the stored ones, the threads, and all that a reader must refuse. */
#include "checkpoint/safetensors.h"
#include "kernels/steps.h"
#include "patch/patch.h"
#include "support/check.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#define BASE_RUN UINT64_C(0x0123456789abcdef)
#define RESULT_RUN UINT64_C(0xfedcba9876543210)

enum { MOST_PIECES = 64, TENSORS = 5 };

/* Must not move. */
typedef struct scene {
    wc_layout layout;
    char *base, *result, *copy;
    wc_piece pieces[MOST_PIECES];
    wc_patcher patcher;
    wc_patch patch;
} scene;

/* Given the layout, it sets up a patch of all pieces from version 7 to version 9. */
static void scene_start(scene *self) {
    size_t size_bytes = self->layout.size_bytes;
    self->base = aligned_alloc(64, 3 * size_bytes);
    CHECK(self->base && wc_list_pieces(&self->layout, NULL, NULL) <= MOST_PIECES);
    self->result = (char *)memset(self->base, 0, 3 * size_bytes) + size_bytes;
    self->copy = self->result + size_bytes;
    uint32_t count = wc_list_pieces(&self->layout, NULL, self->pieces);
    self->patch = (wc_patch){self->pieces,
                             count,
                             self->base,
                             self->result,
                             {.number = 7, .channel_id = BASE_RUN},
                             {.number = 9, .channel_id = RESULT_RUN},
                             .bytes = malloc(wc_patch_room(self->pieces, count))};
    CHECK(self->patch.bytes);
    CHECK_OK(wc_patcher_reserve(&self->patcher, count, size_bytes));
}

static void scene_end(scene *self) {
    wc_patcher_free(&self->patcher);
    wc_layout_free(&self->layout);
    free(self->patch.bytes);
    free(self->base);
}

/* Makes a patch of a few tensors, of which the first two have `length` elements. */
static void scene_train(scene *self, int64_t length) {
    static const wcast_dtype dtypes[TENSORS] = {WCAST_BFLOAT16, WCAST_FLOAT32, WCAST_INT64,
                                                WCAST_FLOAT16, WCAST_UINT8};
    static const char names[TENSORS][2] = {"a", "b", "c", "d", "e"};
    static const uint64_t one_in[TENSORS] = {50, 1, 0, 1, 1};
    const int64_t lengths[TENSORS] = {length, length, 9, 0, 5};
    wcast_tensor tensors[TENSORS];
    for (int i = 0; i < TENSORS; i++)
        tensors[i] =
            (wcast_tensor){.name = names[i], .dtype = dtypes[i], .rank = 1, .shape = &lengths[i]};
    *self = (scene){0};
    CHECK_OK(wc_layout_create_untied(&self->layout, tensors, TENSORS));
    scene_start(self);
    uint64_t random = 1;
    for (int i = 0; i < TENSORS; i++) {
        const wc_location *at = &self->layout.locations[i];
        fill_versions(self->base + at->offset, self->result + at->offset, at->size_bytes, dtypes[i],
                      TRAINING_STEPS, one_in[i], &random);
    }
    wc_patch_make(&self->patcher, &self->patch);
}

/* Applies a copy of the bytes that has their exact size, and checks the result if there is one. */
static wcast_status apply(scene *self, wc_patch patch) {
    uint8_t *exact = malloc(patch.size_bytes ? patch.size_bytes : 1);
    CHECK(exact);
    patch.bytes = memcpy(exact, patch.bytes, patch.size_bytes);
    patch.result = memcpy(self->copy, self->base, self->layout.size_bytes);
    patch.result_version = (wcast_version){0};
    wcast_status status = wc_patch_apply(&self->patcher, &patch);
    free(exact);
    if (status == WCAST_OK) {
        CHECK(memcmp(self->copy, self->result, self->layout.size_bytes) == 0);
        CHECK(patch.result_version.number == 9 && patch.result_version.channel_id == RESULT_RUN);
    }
    return status;
}

static void check_fixture(scene *self, const char *path, const uint8_t *selection) {
    FILE *file = fopen(path, "rb");
    CHECK(file);
    wc_patch *patch = &self->patch;
    patch->piece_count = wc_list_pieces(&self->layout, selection, self->pieces);
    patch->size_bytes =
        fread(patch->bytes, 1, wc_patch_room(self->pieces, patch->piece_count), file);
    fclose(file);
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        self->patcher.isa = *isa;
        if ((*isa)->is_supported())
            CHECK_OK(apply(self, *patch));
    }
}

TEST(the_stored_patches_of_format_1_apply) {
    scene run = {0};
    wc_safetensors base, result;
    CHECK_OK(wc_safetensors_open(&base, "base.safetensors"));
    CHECK_OK(wc_safetensors_open(&result, "result.safetensors"));
    CHECK_OK(wc_layout_create_untied(&run.layout, base.tensors, base.count));
    scene_start(&run);
    uint8_t changed[MOST_PIECES] = {WC_SKIP};
    for (size_t i = 0; i < base.count; i++) {
        const wc_location *at = &run.layout.locations[i];
        if (at->size_bytes == 0)
            continue;
        memcpy(run.base + at->offset, base.tensors[i].data, at->size_bytes);
        memcpy(run.result + at->offset, result.tensors[i].data, at->size_bytes);
        changed[i] = memcmp(run.base + at->offset, run.result + at->offset, at->size_bytes)
                         ? WC_COPY
                         : WC_SKIP;
    }
    check_fixture(&run, "all.patch", NULL);
    check_fixture(&run, "partial.patch", changed);
    wc_safetensors_close(&base);
    wc_safetensors_close(&result);
    scene_end(&run);
}

TEST(several_threads_write_the_same_patch_as_one) {
    scene alone, shared;
    wcast_set_threads(1);
    scene_train(&alone, 1200000);
    wcast_set_threads(5);
    scene_train(&shared, 1200000);
    CHECK(alone.patcher.space_count == 1 && shared.patcher.space_count == 5);
    CHECK_EQ(shared.patch.size_bytes, alone.patch.size_bytes);
    CHECK(memcmp(shared.patch.bytes, alone.patch.bytes, alone.patch.size_bytes) == 0);
    shared.patch.stream = true;
    CHECK_OK(apply(&shared, shared.patch));
    scene_end(&alone);
    scene_end(&shared);
}

TEST(a_patch_that_is_cut_short_or_goes_on_is_refused) {
    scene run;
    scene_train(&run, 700);
    wc_patch patch = run.patch;
    for (patch.size_bytes = 0; patch.size_bytes < run.patch.size_bytes; patch.size_bytes++)
        CHECK_FAILS(apply(&run, patch), WCAST_ERR_REFUSED, "the patch is truncated");
    CHECK_OK(apply(&run, patch));
    patch.bytes[patch.size_bytes++] = 0;
    CHECK_FAILS(apply(&run, patch), WCAST_ERR_REFUSED, "other bytes follow");
    scene_end(&run);
}

/* A few bits, such as those that fill a code's last byte, do not affect the result. */
TEST(no_flipped_bit_gives_wrong_weights) {
    scene run;
    scene_train(&run, 700);
    size_t harmless = 0,
           codes = WC_PATCH_HEADER_BYTES + run.patch.piece_count * WC_PATCH_ENTRY_BYTES;
    for (size_t bit = 0; bit < 8 * run.patch.size_bytes; bit++) {
        run.patch.bytes[bit / 8] ^= 1 << bit % 8;
        wcast_status status = apply(&run, run.patch);
        CHECK(status == WCAST_ERR_REFUSED || (status == WCAST_OK && bit / 8 >= codes));
        harmless += status == WCAST_OK;
        run.patch.bytes[bit / 8] ^= 1 << bit % 8;
    }
    CHECK(harmless < 100);
    run.patch.bytes[8] = 2;
    CHECK_FAILS(apply(&run, run.patch), WCAST_ERR_REFUSED, "has format 2, and this release reads");
    run.patch.bytes[0] = '{';
    CHECK_FAILS(apply(&run, run.patch), WCAST_ERR_REFUSED, "not a patch");
    scene_end(&run);
}

TEST(a_patch_applies_once_and_only_to_its_base_and_its_pieces) {
    scene run;
    scene_train(&run, 700);
    wc_patch again = run.patch, foreign = run.patch, fewer = run.patch;
    again.base = run.result;
    CHECK_FAILS(apply(&run, again), WCAST_ERR_REFUSED, "it or its base is damaged");
    again.base_version.number = 9;
    CHECK_FAILS(apply(&run, again), WCAST_ERR_MISMATCH,
                "applies to version 7 of run 81985529216486895, not to version 9");
    foreign.base_version.channel_id = 3;
    CHECK_FAILS(apply(&run, foreign), WCAST_ERR_MISMATCH, "not to version 7 of run 3");
    fewer.piece_count--;
    CHECK_FAILS(apply(&run, fewer), WCAST_ERR_MISMATCH, "for other tensors");
    run.pieces[1].number++;
    CHECK_FAILS(apply(&run, run.patch), WCAST_ERR_MISMATCH, "for other tensors");
    scene_end(&run);
}

/* The third tensor has not changed, so its piece has no code. */
TEST(one_wrong_bit_anywhere_in_the_base_is_found) {
    scene run;
    scene_train(&run, 700);
    for (const wc_piece *piece = run.pieces; piece < run.pieces + 3; piece++)
        for (size_t at = piece->offset; at < piece->offset + piece->size_bytes; at++) {
            run.base[at] = (char)(run.base[at] ^ 1 << at % 8);
            CHECK_FAILS(apply(&run, run.patch), WCAST_ERR_REFUSED, "it or its base is damaged");
            run.base[at] = (char)(run.base[at] ^ 1 << at % 8);
        }
    scene_end(&run);
}

static _Atomic bool has_enough;

static void *overwrite(void *context) {
    scene *self = context;
    for (uint64_t random = 2; !has_enough;) {
        const wc_piece *piece = &self->pieces[next_random(&random) % self->patch.piece_count];
        fill_versions(self->base + piece->offset, self->result + piece->offset, piece->size_bytes,
                      piece->dtype, (step_kind)(next_random(&random) % STEP_KINDS),
                      next_random(&random) % 4, &random);
    }
    return NULL;
}

/* A learner may take a slot back while a relay reads it. */
TEST(versions_that_are_overwritten_meanwhile_give_a_patch_within_its_room) {
#ifdef __SANITIZE_THREAD__
    skip("TSan would report the race, which is on purpose");
#endif
    scene run;
    scene_train(&run, 20000);
    pthread_t learner;
    CHECK_EQ(pthread_create(&learner, NULL, overwrite, &run), 0);
    for (int i = 0; i < 300; i++) {
        wc_patch_make(&run.patcher, &run.patch);
        CHECK(run.patch.size_bytes <= wc_patch_room(run.pieces, run.patch.piece_count));
    }
    has_enough = true;
    CHECK_EQ(pthread_join(learner, NULL), 0);
    wc_patch_make(&run.patcher, &run.patch);
    CHECK_OK(apply(&run, run.patch));
    scene_end(&run);
}
