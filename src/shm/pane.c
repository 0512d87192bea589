/* Panes, which are all a matter of mremap. */
#include "shm/pane.h"

#include "base/util.h"

#include <sys/mman.h>

#ifndef MREMAP_DONTUNMAP /* before glibc 2.32 */
#define MREMAP_DONTUNMAP 4
#endif

/* What one page table maps. Between places aligned to it, the kernel moves the tables whole. */
#define TABLE_BYTES ((size_t)2 << 20)

/* Private memory at such a place, or NULL. */
static char *map_aligned(size_t size_bytes, int protection) {
    char *wide =
        mmap(NULL, size_bytes + TABLE_BYTES, protection, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (wide == MAP_FAILED)
        return NULL;
    size_t lead_bytes = wc_round_up((uintptr_t)wide, TABLE_BYTES) - (uintptr_t)wide;
    if (lead_bytes)
        munmap(wide, lead_bytes);
    munmap(wide + lead_bytes + size_bytes, TABLE_BYTES - lead_bytes);
    return wide + lead_bytes;
}

/* Both places map the file afterwards, but only `to` has page tables. */
static bool move_tables(const wc_pane *pane, char *from, char *to) {
    return mremap(from, pane->size_bytes, pane->size_bytes,
                  MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to) != MAP_FAILED;
}

/* An old size of 0 asks for a second mapping of the same file, which may have lost its name. */
static bool map_again(const wc_pane *pane, void *file, char *to) {
    return mremap(file, 0, pane->size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

/* Asked apart from any pane, since Linux 5.7 to 5.12 unmap the destination before they refuse. */
static bool can_move_tables(void) {
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return false;
    void *moved = mremap(page, 1, 1, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    munmap(page, 1);
    return moved != MAP_FAILED && munmap(moved, 1) == 0;
}

wcast_status wc_pane_open(wc_pane *pane, size_t size_bytes) {
    *pane = (wc_pane){.size_bytes = wc_round_up(size_bytes, TABLE_BYTES),
                      .has_bays = can_move_tables()};
    pane->base = map_aligned(pane->size_bytes, PROT_READ);
    return pane->base ? WCAST_OK : wc_fail_errno("cannot map a window of %zu bytes", size_bytes);
}

static void close_bay(wc_pane *pane, wc_bay *bay) {
    if (bay->base)
        munmap(bay->base, pane->size_bytes);
    if (pane->shown == bay)
        pane->shown = NULL;
    *bay = (wc_bay){0};
}

static void close_bays(wc_pane *pane) {
    for (wc_bay *bay = pane->bays; bay < pane->bays + WC_PANE_BAYS; bay++)
        close_bay(pane, bay);
}

static bool open_bay(wc_pane *pane, wc_bay *bay, void *file, uint64_t id) {
    close_bay(pane, bay);
    bay->base = map_aligned(pane->size_bytes, PROT_NONE);
    if (bay->base && map_again(pane, file, bay->base))
        bay->id = id;
    return bay->id != 0;
}

static bool show_from_bay(wc_pane *pane, wc_bay *bay, void *file, uint64_t id) {
    if (bay->id != id && !open_bay(pane, bay, file, id))
        return false;
    if (pane->shown && !move_tables(pane, pane->base, pane->shown->base))
        close_bay(pane, pane->shown);
    pane->shown = move_tables(pane, bay->base, pane->base) ? bay : NULL;
    return pane->shown != NULL;
}

wcast_status wc_pane_show(wc_pane *pane, void *file, uint64_t id, uint32_t bay) {
    if (pane->has_bays && show_from_bay(pane, &pane->bays[bay], file, id))
        return WCAST_OK;
    close_bays(pane);
    return map_again(pane, file, pane->base) ? WCAST_OK
                                             : wc_fail_errno("cannot map a slot into a window");
}

wcast_status wc_pane_show_private(wc_pane *pane, void (*fill)(char *memory, void *context),
                                  void *context) {
    size_t size_bytes = pane->size_bytes;
    char *memory = map_aligned(size_bytes, PROT_READ | PROT_WRITE);
    if (!memory)
        return wc_fail_errno("cannot map %zu bytes for a window's private copy", size_bytes);
    fill(memory, context);
    if (mprotect(memory, size_bytes, PROT_READ) != 0 ||
        mremap(memory, size_bytes, size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, pane->base) ==
            MAP_FAILED) {
        wcast_status status = wc_fail_errno("cannot put a private copy behind a window");
        munmap(memory, size_bytes);
        return status;
    }
    close_bays(pane);
    return WCAST_OK;
}

wcast_status wc_pane_protect(const wc_pane *pane, int protection) {
    return mprotect(pane->base, pane->size_bytes, protection) == 0
               ? WCAST_OK
               : wc_fail_errno("cannot change the protection of a window");
}

void wc_pane_close_bay(wc_pane *pane, uint32_t bay) {
    close_bay(pane, &pane->bays[bay]);
}

void wc_pane_close(wc_pane *pane) {
    close_bays(pane);
    if (pane->base)
        munmap(pane->base, pane->size_bytes);
    *pane = (wc_pane){0};
}
