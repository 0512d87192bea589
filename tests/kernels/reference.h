/* What a cast must give, worked out from the formats' definitions and sharing no code or
 * conversion instruction with the kernels. */
#ifndef TESTS_KERNELS_REFERENCE_H
#define TESTS_KERNELS_REFERENCE_H

#include <weightcast/tensor.h>

/* The bits of a float as another dtype. */
uint64_t reference_cast(uint64_t bits, wcast_dtype from, wcast_dtype to);

/* The value of a float that is no NaN. */
double reference_value(uint64_t bits, wcast_dtype dtype);

#endif
