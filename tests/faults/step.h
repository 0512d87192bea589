/* What the stepped copy of the library calls. A site is a literal such as "file.c:12 open". */
#ifndef TESTS_FAULTS_STEP_H
#define TESTS_FAULTS_STEP_H

#include "kernels/host/copy.h"

void step_taken(const char *site);

/* A step that can fail. Returns whether it must, and then sets errno. */
bool step_fails(const char *site, int error);

/* Copies in two halves, with a step between them. */
void step_host_copy(const char *site, const wc_copy *copy);

/* Allocations are steps that can fail, and are listed until they are freed. */
void *step_allocate(const char *site, size_t alignment, size_t count, size_t item_size);
void *step_reallocate(const char *site, void *memory, size_t count, size_t item_size);
void step_free(void *memory);

/* The site of an allocation that has not been freed, or NULL. */
const char *step_leak(void);

#endif
