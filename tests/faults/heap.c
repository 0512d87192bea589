/* The stepped library's allocations: each can fail, and is listed with its site until freed. */
#include "step.h"

#include "support/check.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { MAX_LIVE = 4096 };

/* No lock, which a fork could leave shut. */
static struct {
    _Atomic(void *) memory;
    _Atomic(const char *) site;
} live[MAX_LIVE];

static void *list(const char *site, void *memory) {
    for (size_t i = 0; memory; i++) {
        void *none = NULL;
        CHECK(i < MAX_LIVE);
        if (atomic_compare_exchange_strong(&live[i].memory, &none, memory)) {
            atomic_store(&live[i].site, site);
            break;
        }
    }
    return memory;
}

/* Memory from the C library's own functions, such as strdup, was never listed. */
static void unlist(void *memory) {
    for (size_t i = 0; memory && i < MAX_LIVE; i++) {
        if (atomic_load(&live[i].memory) == memory) {
            atomic_store(&live[i].memory, NULL);
            break;
        }
    }
}

void *step_allocate(const char *site, size_t alignment, size_t count, size_t item_size) {
    if (step_fails(site, ENOMEM))
        return NULL;
    return list(site, alignment ? aligned_alloc(alignment, item_size) : calloc(count, item_size));
}

void *step_reallocate(const char *site, void *memory, size_t count, size_t item_size) {
    if (step_fails(site, ENOMEM))
        return NULL;
    unlist(memory);
    return list(site, reallocarray(memory, count, item_size));
}

void step_free(void *memory) {
    unlist(memory);
    free(memory);
}

const char *step_leak(void) {
    for (size_t i = 0; i < MAX_LIVE; i++)
        if (atomic_load(&live[i].memory))
            return atomic_load(&live[i].site);
    return NULL;
}
