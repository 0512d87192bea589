/* A short, seeded run of a fuzz target that needs no libFuzzer: its seeds, with random edits. */
#include "target.h"

#include "support/check.h"

#include <glob.h>

enum { MAX_INPUT = 4096 };

static size_t read_seed(const char *path, uint8_t *input) {
    FILE *file = fopen(path, "rb");
    CHECK(file);
    size_t size = fread(input, 1, MAX_INPUT / 2, file);
    fclose(file);
    return size;
}

static size_t edit(uint8_t *input, size_t size, uint64_t *random) {
    size_t at = next_random(random) % size, from = next_random(random) % size;
    size_t length = 1 + next_random(random) % 16;
    length = length < size - at ? length : size - at;
    switch (next_random(random) % 6) {
    case 0: /* cuts a stretch */
        memmove(input + at, input + at + length, size - at - length);
        return size - length;
    case 1: /* doubles one */
        memmove(input + at + length, input + at, size - at);
        return size + length;
    case 2:
        input[at] = input[from];
        return size;
    case 3:
        input[at] ^= 1 << from % 8;
        return size;
    default:
        input[at] = (uint8_t)next_random(random);
        return size;
    }
}

TEST(edited_seeds_are_accepted_or_refused_with_a_message) {
    glob_t seeds;
    CHECK_EQ(glob("*", 0, NULL, &seeds), 0);
    uint64_t random = (uint64_t)setting("FUZZ_SEED", 1);
    long runs = setting("FUZZ_RUNS", 1000);
    for (long run = 0; run < runs; run++) {
        uint8_t input[MAX_INPUT];
        size_t size = read_seed(seeds.gl_pathv[run % seeds.gl_pathc], input);
        for (uint64_t edits = 1 + next_random(&random) % 8; edits > 0 && size > 0; edits--)
            size = edit(input, size, &random);
        LLVMFuzzerTestOneInput(input, size);
    }
    printf("     %ld inputs, %ld accepted\n", runs, fuzz_accepted);
    CHECK(fuzz_accepted > 0 && fuzz_accepted < runs);
    globfree(&seeds);
}
