/* The shapes of the models that benchmarks and tests move, as their state dicts list them. */
#ifndef BENCH_MODELS_H
#define BENCH_MODELS_H

#include <weightcast/tensor.h>

typedef struct model_entry {
    char name[24];
    int64_t shape[4], strides[4];
} model_entry;

/* Row-major host tensors without data. */
typedef struct model {
    wcast_tensor *tensors;
    model_entry *entries; /* what the tensors point to */
    size_t count, size_bytes;
} model;

/* These abort when out of memory. */
model model_policy(void);         /* 8 tensors, 0.8 MB */
model model_resnet50(int copies); /* 320 tensors and 102 MB for each copy */
model model_gpt2(void);           /* 148 tensors, 498 MB */
model model_tiny(size_t count);   /* that many tensors of 16 floats */

/* Gives the convolutions' weights the strides of PyTorch's channels_last. They stay dense. */
model model_channels_last(model m);
void model_free(model *m);

#endif
