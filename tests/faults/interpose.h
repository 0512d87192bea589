/* Included by the compiler before each source of the stepped copy of the library, where it puts a
 * step in front of every call listed here. The sources themselves know nothing of it. A macro is
 * not expanded within itself, so the inner name is the real one. */
#ifndef TESTS_FAULTS_INTERPOSE_H
#define TESTS_FAULTS_INTERPOSE_H

#include "step.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#define STEP_TEXT(line) #line
#define STEP_LINE(line) STEP_TEXT(line)
#define STEP_SITE(name) __FILE__ ":" STEP_LINE(__LINE__) " " name

#define STEP(function, ...) (step_taken(STEP_SITE(#function)), function(__VA_ARGS__))
#define STEP_OR(result, error, function, ...)                                                      \
    (step_fails(STEP_SITE(#function), error) ? (result) : function(__VA_ARGS__))

/* What <stdatomic.h> is made of. */
#ifdef __clang__
#define __c11_atomic_load(...) STEP(__c11_atomic_load, __VA_ARGS__)
#define __c11_atomic_store(...) STEP(__c11_atomic_store, __VA_ARGS__)
#define __c11_atomic_exchange(...) STEP(__c11_atomic_exchange, __VA_ARGS__)
#define __c11_atomic_compare_exchange_strong(...)                                                  \
    STEP(__c11_atomic_compare_exchange_strong, __VA_ARGS__)
#define __c11_atomic_compare_exchange_weak(...)                                                    \
    STEP(__c11_atomic_compare_exchange_weak, __VA_ARGS__)
#define __c11_atomic_fetch_add(...) STEP(__c11_atomic_fetch_add, __VA_ARGS__)
#define __c11_atomic_fetch_sub(...) STEP(__c11_atomic_fetch_sub, __VA_ARGS__)
#define __c11_atomic_fetch_or(...) STEP(__c11_atomic_fetch_or, __VA_ARGS__)
#define __c11_atomic_fetch_and(...) STEP(__c11_atomic_fetch_and, __VA_ARGS__)
#else
#define __atomic_load(...) STEP(__atomic_load, __VA_ARGS__)
#define __atomic_store(...) STEP(__atomic_store, __VA_ARGS__)
#define __atomic_exchange(...) STEP(__atomic_exchange, __VA_ARGS__)
#define __atomic_compare_exchange(...) STEP(__atomic_compare_exchange, __VA_ARGS__)
#define __atomic_fetch_add(...) STEP(__atomic_fetch_add, __VA_ARGS__)
#define __atomic_fetch_sub(...) STEP(__atomic_fetch_sub, __VA_ARGS__)
#define __atomic_fetch_or(...) STEP(__atomic_fetch_or, __VA_ARGS__)
#define __atomic_fetch_and(...) STEP(__atomic_fetch_and, __VA_ARGS__)
#endif

#define malloc(size) step_allocate(STEP_SITE("malloc"), 0, 1, size)
#define calloc(count, size) step_allocate(STEP_SITE("calloc"), 0, count, size)
#define aligned_alloc(alignment, size) step_allocate(STEP_SITE("aligned_alloc"), alignment, 1, size)
#define realloc(memory, size) step_reallocate(STEP_SITE("realloc"), memory, 1, size)
#define reallocarray(...) step_reallocate(STEP_SITE("reallocarray"), __VA_ARGS__)
#define free step_free /* renames members called `free` too, and all alike */

#define fcntl(...) STEP_OR(-1, ENOLCK, fcntl, __VA_ARGS__)
#define fdopendir(...) STEP_OR(NULL, ENOMEM, fdopendir, __VA_ARGS__)
#define fstat(...) STEP_OR(-1, EIO, fstat, __VA_ARGS__)
#define fsync(...) STEP_OR(-1, EIO, fsync, __VA_ARGS__)
#define ftruncate(...) STEP_OR(-1, EIO, ftruncate, __VA_ARGS__)
#define getrandom(...) STEP_OR(-1, ENOSYS, getrandom, __VA_ARGS__)
#define lstat(...) STEP_OR(-1, EIO, lstat, __VA_ARGS__)
#define madvise(...) STEP_OR(-1, EINVAL, madvise, __VA_ARGS__)
#define mkdir(...) STEP_OR(-1, ENOSPC, mkdir, __VA_ARGS__)
#define mmap(...) STEP_OR(MAP_FAILED, ENOMEM, mmap, __VA_ARGS__)
#define mprotect(...) STEP_OR(-1, ENOMEM, mprotect, __VA_ARGS__)
#define mremap(...) STEP_OR(MAP_FAILED, ENOMEM, mremap, __VA_ARGS__)
#define munmap(...) STEP(munmap, __VA_ARGS__)
#define openat(...) STEP_OR(-1, EMFILE, openat, __VA_ARGS__)
#define opendir(...) STEP_OR(NULL, EMFILE, opendir, __VA_ARGS__)
#define posix_fallocate(...) STEP_OR(ENOSPC, ENOSPC, posix_fallocate, __VA_ARGS__)
#define pread(...) STEP_OR(-1, EIO, pread, __VA_ARGS__)
#define pthread_create(...) STEP_OR(EAGAIN, EAGAIN, pthread_create, __VA_ARGS__)
#define pwrite(...) STEP_OR(-1, ENOSPC, pwrite, __VA_ARGS__)
#define realpath(...) STEP_OR(NULL, ENOMEM, realpath, __VA_ARGS__)
#define renameat(...) STEP_OR(-1, EIO, renameat, __VA_ARGS__)
#define statfs(...) STEP_OR(-1, EIO, statfs, __VA_ARGS__)
#define syscall(...) STEP(syscall, __VA_ARGS__)
#define unlink(...) STEP_OR(-1, EIO, unlink, __VA_ARGS__)
#define unlinkat(...) STEP_OR(-1, EIO, unlinkat, __VA_ARGS__)

/* With a single argument it is no system call, but a struct's member of that name. */
#define STEP_FOURTH(first, second, third, fourth, ...) fourth
#define STEP_OPEN(...) STEP_OR(-1, EMFILE, open, __VA_ARGS__)
#define open(...) STEP_FOURTH(__VA_ARGS__, STEP_OPEN, STEP_OPEN, open, )(__VA_ARGS__)

#define wc_host_copy(copy) step_host_copy(STEP_SITE("the middle of a copy"), copy)

#ifdef STEP_CUDA
#include "kernels/cuda/copy.h"
#include "kernels/cuda/reduce.h"

#include <cuda_runtime_api.h>

#define STEP_CALL(...) STEP_OR(cudaErrorUnknown, 0, __VA_ARGS__)
#define STEP_ALLOCATION(...) STEP_OR(cudaErrorMemoryAllocation, 0, __VA_ARGS__)
/* A wait that fails has still waited: on a GPU it fails because the work has ended badly. */
#define STEP_WAIT(function, what)                                                                  \
    (step_fails(STEP_SITE(#function), 0) ? (function(what), cudaErrorUnknown) : function(what))

#define cudaDeviceCanAccessPeer(...) STEP_CALL(cudaDeviceCanAccessPeer, __VA_ARGS__)
#define cudaDeviceEnablePeerAccess(...) STEP_CALL(cudaDeviceEnablePeerAccess, __VA_ARGS__)
#define cudaDeviceGetAttribute(...) STEP_CALL(cudaDeviceGetAttribute, __VA_ARGS__)
#define cudaEventCreateWithFlags(...) STEP_ALLOCATION(cudaEventCreateWithFlags, __VA_ARGS__)
#define cudaEventDestroy(...) STEP(cudaEventDestroy, __VA_ARGS__)
#define cudaEventRecord(...) STEP_CALL(cudaEventRecord, __VA_ARGS__)
#define cudaEventSynchronize(event) STEP_WAIT(cudaEventSynchronize, event)
#define cudaFree(...) STEP(cudaFree, __VA_ARGS__)
#define cudaFreeHost(...) STEP(cudaFreeHost, __VA_ARGS__)
#define cudaGetDeviceCount(...) STEP_CALL(cudaGetDeviceCount, __VA_ARGS__)
#ifndef cudaGetDeviceProperties /* a macro already before CUDA 13 */
#define cudaGetDeviceProperties(...) STEP_CALL(cudaGetDeviceProperties, __VA_ARGS__)
#endif
#define cudaHostAlloc(...) STEP_ALLOCATION(cudaHostAlloc, __VA_ARGS__)
#define cudaHostGetDevicePointer(...) STEP_CALL(cudaHostGetDevicePointer, __VA_ARGS__)
#define cudaHostRegister(...) STEP_ALLOCATION(cudaHostRegister, __VA_ARGS__)
#define cudaIpcGetMemHandle(...) STEP_CALL(cudaIpcGetMemHandle, __VA_ARGS__)
#define cudaIpcOpenMemHandle(...) STEP_CALL(cudaIpcOpenMemHandle, __VA_ARGS__)
#define cudaMalloc(...) STEP_ALLOCATION(cudaMalloc, __VA_ARGS__)
#define cudaMemGetInfo(...) STEP_CALL(cudaMemGetInfo, __VA_ARGS__)
#define cudaMemcpyAsync(...) STEP_CALL(cudaMemcpyAsync, __VA_ARGS__)
#define cudaMemsetAsync(...) STEP_CALL(cudaMemsetAsync, __VA_ARGS__)
#define cudaSetDevice(...) STEP_CALL(cudaSetDevice, __VA_ARGS__)
#define cudaStreamCreateWithFlags(...) STEP_ALLOCATION(cudaStreamCreateWithFlags, __VA_ARGS__)
#define cudaStreamDestroy(...) STEP(cudaStreamDestroy, __VA_ARGS__)
#define cudaStreamIsCapturing(...) STEP_CALL(cudaStreamIsCapturing, __VA_ARGS__)
#define cudaStreamSynchronize(stream) STEP_WAIT(cudaStreamSynchronize, stream)
#define cudaStreamWaitEvent(...) STEP_CALL(cudaStreamWaitEvent, __VA_ARGS__)
#define cudaThreadExchangeStreamCaptureMode(...)                                                   \
    STEP_CALL(cudaThreadExchangeStreamCaptureMode, __VA_ARGS__)
#define wc_cuda_copy(...) STEP_CALL(wc_cuda_copy, __VA_ARGS__)
#define wc_cuda_fold(...) STEP_CALL(wc_cuda_fold, __VA_ARGS__)
#define wc_cuda_average(...) STEP_CALL(wc_cuda_average, __VA_ARGS__)
#define wc_cuda_fold_load(...) STEP_CALL(wc_cuda_fold_load, __VA_ARGS__) /* for all the loads */
#endif

#endif
