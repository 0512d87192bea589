/* Builds tables, works out element by element what they should do, and compares. */
#include "scene.h"

#include "kernels/host/copy.h"
#include "reference.h"

#include <stdlib.h>

#ifdef TEST_CUDA
#include "kernels/cuda/copy.h"
#endif

enum { LINE = 64, GUARD_BYTE = 0xa5 };

scene *scene_create(uint64_t seed) {
    scene *s = calloc(1, sizeof *s);
    CHECK(s);
    s->seed = seed;
    return s;
}

/* Takes room after a gap, and returns the offset of element [0, ..., 0]. The buffer ends with the
 * last element, so that sanitizers and the simulator see a read beyond it. */
static uint64_t place(size_t *used, placement side, uint64_t count, const wc_walk *walk,
                      const int64_t *strides) {
    int64_t below = 0, above = walk ? 0 : (int64_t)count - 1;
    for (int64_t d = 0; walk && d < walk->dimensions; d++)
        *(strides[d] < 0 ? &below : &above) += llabs(strides[d]) * (walk->shape[d] - 1);
    size_t size = wcast_dtype_size(side.dtype);
    size_t origin = (*used ? *used / LINE + 2 : 0) * LINE + side.skew_bytes + below * size;
    *used = origin + (above + 1) * size;
    return origin;
}

void scene_add(scene *s, placement src, placement dst, uint64_t count, const wc_walk *walk) {
    CHECK(s->op_count < SCENE_MAX_OPS);
    wc_op *op = &s->ops[s->op_count++];
    *op = (wc_op){
        .start = s->work,
        .count = count,
        .src = place(&s->src_bytes, src, count, walk, walk ? walk->src_strides : NULL),
        .dst = place(&s->dst_bytes, dst, count, walk, walk ? walk->dst_strides : NULL),
        .src_dtype = src.dtype,
        .dst_dtype = dst.dtype,
        .src_size = wcast_dtype_size(src.dtype),
        .dst_size = wcast_dtype_size(dst.dtype),
    };
    if (walk) {
        s->walks[s->walk_count] = *walk;
        wc_walk_finish(&s->walks[s->walk_count++]);
        op->walk = s->walk_count;
    }
    s->work += wc_op_work(op);
}

static int64_t element_offset(const wc_walk *walk, const int64_t *strides, int64_t element) {
    int64_t offset = 0;
    for (int64_t d = walk->dimensions - 1; d >= 0; element /= walk->shape[d--])
        offset += element % walk->shape[d] * strides[d];
    return offset;
}

static void expect_element(const scene *s, const wc_op *op, int64_t element, char *dst,
                           const char *src) {
    const wc_walk *walk = op->walk ? &s->walks[op->walk - 1] : NULL;
    src += op->src;
    dst += op->dst;
    src += (walk ? element_offset(walk, walk->src_strides, element) : element) * op->src_size;
    dst += (walk ? element_offset(walk, walk->dst_strides, element) : element) * op->dst_size;
    if (op->src_dtype == op->dst_dtype) {
        memcpy(dst, src, op->src_size);
        return;
    }
    uint64_t bits = 0;
    memcpy(&bits, src, op->src_size);
    bits = reference_cast(bits, op->src_dtype, op->dst_dtype);
    memcpy(dst, &bits, op->dst_size);
}

static void expect(const scene *s, uint64_t begin, uint64_t end, char *dst, const char *src) {
    for (const wc_op *op = s->ops; op < s->ops + s->op_count; op++) {
        uint64_t wider = op->src_size > op->dst_size ? op->src_size : op->dst_size;
        for (uint64_t i = 0; i < op->count; i++)
            if (op->start + i * wider >= begin && op->start + i * wider < end)
                expect_element(s, op, (int64_t)i, dst, src);
    }
}

static char *make_source(const scene *s) {
    char *src = test_alloc(WCAST_HOST, s->src_bytes + sizeof(uint64_t));
    uint64_t state = s->seed;
    for (size_t at = 0; at < s->src_bytes; at += sizeof state) {
        uint64_t bits = next_random(&state);
        memcpy(src + at, &bits, sizeof bits);
    }
    for (const wc_op *op = s->ops; s->values && op < s->ops + s->op_count; op++)
        memcpy(src + op->src, s->values, op->count * op->src_size);
    return src;
}

/* A scene, loaded on the test's device. */
typedef struct stage {
    const scene *scene;
    wcast_device device;
    wc_copy copy;
    char *src, *dst, *wanted, *got;
    size_t dst_bytes;
} stage;

static void *upload(wcast_device device, const void *bytes, size_t size_bytes) {
    void *memory = test_alloc(device, size_bytes);
    test_write(device, memory, bytes, size_bytes);
    return memory;
}

/* Spreads the ops over all three bases. */
static wc_op *upload_ops(const stage *on) {
    size_t count = on->scene->op_count;
    wc_op *ops = upload(WCAST_HOST, on->scene->ops, count * sizeof *ops);
    for (size_t i = 0; i < count; i++) {
        ops[i].src_base = i % WC_BASES;
        ops[i].dst_base = (i / WC_BASES + 1) % WC_BASES;
        ops[i].src += (uintptr_t)on->src - on->copy.bases[ops[i].src_base];
        ops[i].dst += (uintptr_t)on->dst - on->copy.bases[ops[i].dst_base];
    }
    wc_op *uploaded = upload(on->device, ops, count * sizeof *ops);
    test_free(WCAST_HOST, ops);
    return uploaded;
}

static void before_copy(const stage *on) {
    test_fill(on->device, on->dst, GUARD_BYTE, on->dst_bytes, NULL);
    if (on->scene->around_copy)
        on->scene->around_copy(true);
}

static void after_copy(const stage *on, const char *how, bool stream, unsigned threads) {
    const scene *s = on->scene;
    if (s->around_copy)
        s->around_copy(false);
    test_read(on->device, on->got, on->dst, on->dst_bytes);
    if (memcmp(on->got, on->wanted, on->dst_bytes) == 0)
        return;
    size_t at = 0;
    while (on->got[at] == on->wanted[at])
        at++;
    const wc_op *op = s->ops;
    while (op + 1 < s->ops + s->op_count && op[1].dst <= at)
        op++;
    FAIL(
        "%s (stream %d, %u threads), seed %llu: byte %td of run %td (%s to %s, %llu elements, walk "
        "%u) is %02x, not %02x",
        how, stream, threads, (unsigned long long)s->seed, (ptrdiff_t)(at - op->dst), op - s->ops,
        wcast_dtype_name(op->src_dtype), wcast_dtype_name(op->dst_dtype),
        (unsigned long long)op->count, op->walk, on->got[at] & 0xff, on->wanted[at] & 0xff);
}

static void check_every_isa(const stage *on) {
    for (const wc_isa *const *isa = wc_isas; *isa; isa++) {
        for (unsigned way = 0; way < 4 && (*isa)->is_supported(); way++) {
            bool stream = way % 2;
            unsigned threads = way < 2 ? 1 : way;
            before_copy(on);
            wc_host_copy_with(&on->copy, *isa, stream, threads);
            after_copy(on, (*isa)->name, stream, threads);
        }
    }
}

void copy_on(wcast_device device, const wc_copy *copy,
             int multiprocessors __attribute__((unused))) {
    if (device == WCAST_HOST) {
        wc_host_copy(copy);
        return;
    }
#ifdef TEST_CUDA
    wc_launch_shape shape;
    CHECK_EQ(wc_cuda_copy_load(copy->kind, &shape), 0);
    shape.multiprocessors = multiprocessors;
    CHECK_EQ(wc_cuda_copy(copy, &shape, NULL), 0);
#endif
}

static void check_as_the_library_would(const stage *on, const char *how) {
    before_copy(on);
    copy_on(on->device, &on->copy, on->scene->seed % 2 ? 132 : 1);
    after_copy(on, how, false, 0);
}

/* Those that can do more than the scene needs. A test that counts wants one execution. */
static void check_general_kernels(const stage *on) {
    stage general = *on;
    for (general.copy.kind = 0; general.copy.kind < on->copy.kind && !on->scene->executes_once;
         general.copy.kind++)
        check_as_the_library_would(&general, "a more general kernel");
}

void scene_check_range(const scene *s, uint64_t begin, uint64_t end) {
    stage on = {.scene = s, .device = test_device(), .dst_bytes = s->dst_bytes + LINE};
    char *source = make_source(s);
    on.got = test_alloc(WCAST_HOST, on.dst_bytes);
    on.wanted = memset(test_alloc(WCAST_HOST, on.dst_bytes), GUARD_BYTE, on.dst_bytes);
    expect(s, begin, end, on.wanted, source);
    on.src = upload(on.device, source, s->src_bytes);
    on.dst = test_alloc(on.device, on.dst_bytes);
    on.copy = (wc_copy){.op_count = s->op_count, .begin = begin, .end = end};
    on.copy.kind = WC_OP_PLAIN;
    for (uint32_t i = 0; i < s->op_count; i++)
        on.copy.kind = wc_op_kind_with(on.copy.kind, &s->ops[i]);
    on.copy.bases[WC_BASE_SLOT] = (uintptr_t)on.dst;
    on.copy.bases[WC_BASE_PREVIOUS] = (uintptr_t)on.src;
    wc_op *ops = upload_ops(&on);
    wc_walk *walks =
        s->walk_count ? upload(on.device, s->walks, s->walk_count * sizeof *walks) : NULL;
    on.copy.ops = ops;
    on.copy.walks = walks;

    if (on.device == WCAST_HOST)
        check_every_isa(&on);
    else
        check_general_kernels(&on);
    check_as_the_library_would(&on, on.device == WCAST_HOST ? "the host's choice" : "cuda");

    test_free(on.device, walks);
    test_free(on.device, ops);
    test_free(on.device, on.dst);
    test_free(on.device, on.src);
    test_free(WCAST_HOST, on.wanted);
    test_free(WCAST_HOST, on.got);
    test_free(WCAST_HOST, source);
}

void scene_finish(scene *s) {
    scene_check_range(s, 0, s->work);
    free(s);
}
