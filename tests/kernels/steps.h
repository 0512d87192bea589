/* Two versions of some values, which differ as patches must expect. */
#ifndef TESTS_KERNELS_STEPS_H
#define TESTS_KERNELS_STEPS_H

#include <weightcast/tensor.h>

typedef enum step_kind {
    TRAINING_STEPS, /* the smaller a weight, the more often and the further it moves */
    SPECIAL_STEPS,  /* between zeros, infinities and NaNs of either sign */
    RANDOM_STEPS,   /* between any bits */
    CLUSTERED_STEPS /* long stretches of training steps, with longer ones of none */
} step_kind;

enum { STEP_KINDS = CLUSTERED_STEPS + 1 };

/* Fills both, at any alignment. Of the largest weights about one in `one_in` changes, or none if
 * that is 0. */
void fill_versions(char *base, char *result, size_t size_bytes, wcast_dtype dtype, step_kind kind,
                   uint64_t one_in, uint64_t *random);

#endif
