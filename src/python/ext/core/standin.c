/* See standin.h. */
#include "core/standin.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void wcpy_standin_make(wcpy_standin *standin, const void *data, size_t size_bytes) {
    if (standin->copy || size_bytes == 0)
        return;
    uintptr_t begin = (uintptr_t)data, page = (uintptr_t)sysconf(_SC_PAGESIZE);
    standin->pages = (char *)(begin - begin % page);
    standin->size_bytes = (begin % page + size_bytes + page - 1) / page * page;
    char *copy =
        mmap(NULL, standin->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED)
        return;
    memcpy(copy, standin->pages, standin->size_bytes);
    mprotect(copy, standin->size_bytes, PROT_READ);
    standin->copy = copy;
}

void wcpy_standin_install(wcpy_standin *standin) {
    size_t size_bytes = standin->size_bytes;
    if (standin->copy == standin->pages)
        return;
    if (standin->copy && mremap(standin->copy, size_bytes, size_bytes,
                                MREMAP_MAYMOVE | MREMAP_FIXED, standin->pages) != MAP_FAILED)
        standin->copy = standin->pages;
    else
        mprotect(standin->pages, size_bytes, PROT_NONE);
}

void wcpy_standin_free(wcpy_standin *standin) {
    if (standin->copy && standin->copy == standin->pages) /* the addresses stay the library's */
        madvise(standin->pages, standin->size_bytes, MADV_DONTNEED);
    else if (standin->copy)
        munmap(standin->copy, standin->size_bytes);
    *standin = (wcpy_standin){0};
}
