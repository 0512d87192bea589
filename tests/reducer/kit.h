/* Tensors of any dtype on any device, and shorthands for the calls that most tests make. */
#ifndef TESTS_REDUCER_KIT_H
#define TESTS_REDUCER_KIT_H

#include "support/memory.h"

#define NAME "reduced"
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* Whether every element is checked or interpreted, so that millions would take minutes. */
bool elements_are_slow(void);

/* A tensor of rank 1. Must not move. */
typedef struct vector {
    wcast_tensor tensor;
    int64_t count;
} vector;

void vector_create(vector *v, const char *name, wcast_dtype dtype, int64_t count,
                   wcast_device device);
void vector_free(vector *v);

/* Each element as the low bits of a word; the caller frees what vector_bits returns. */
void vector_set_bits(const vector *v, const uint64_t *bits);
uint64_t *vector_bits(const vector *v);

/* For floats. vector_value fails unless all the elements are the same. */
void vector_fill(const vector *v, double value);
double vector_value(const vector *v);

uint64_t bits_of(double value, wcast_dtype dtype);

/* The defaults, with room for few workers. */
wcast_reducer_options options_for(wcast_reduction reduction);

wcast_reducer *create(const wcast_tensor *tensors, size_t count, wcast_reducer_options options);
wcast_reducer *attach(int64_t rank);

/* Fills the vector, contributes it and flushes. */
void give(wcast_reducer *reducer, const vector *v, double value);

/* These fold into the vector. */
const wcast_fold *take(wcast_reducer *reducer, const vector *v);
const wcast_fold *peek(wcast_reducer *reducer, const vector *v);

/* Reads the newest version into the vector, and gives its value. */
double read_value(wcast_reducer *reducer, const vector *v);

#define CHECK_VALUE(got, want) check_value(__FILE__, __LINE__, got, want)
void check_value(const char *file, int line, double got, double want);

#endif
