/* Memory and streams for tests that run unchanged on the host, the simulator and a real GPU. */
#ifndef TESTS_MEMORY_H
#define TESTS_MEMORY_H

#include "check.h"

/* WCAST_HOST in a host test, and else the first GPU. Skips the test if that is missing. */
wcast_device test_device(void);

/* Skips the test unless it runs with at least that many GPUs. */
void require_gpus(int count);

void *test_alloc(wcast_device device, size_t size_bytes);
void test_free(wcast_device device, void *memory);

/* Blocking copies from and to ordinary memory, in order with the legacy default stream. */
void test_write(wcast_device device, void *memory, const void *bytes, size_t size_bytes);
void test_read(wcast_device device, void *bytes, const void *memory, size_t size_bytes);

/* A stream that does not wait for the legacy one; NULL on the host. */
void *test_stream_create(wcast_device device);
void test_stream_destroy(wcast_device device, void *stream);
void test_stream_sync(wcast_device device, void *stream);

/* Sets every byte, in order with the stream and without waiting. */
void test_fill(wcast_device device, void *memory, int byte, size_t size_bytes, void *stream);

#endif
