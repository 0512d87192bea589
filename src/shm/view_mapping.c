/* Switches the file behind a view mapping with mremap, which replaces a mapping in one step. */
#include "shm/view_mapping.h"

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
static bool move_tables(const wc_view_mapping *view, char *from, char *to) {
    return mremap(from, view->size_bytes, view->size_bytes,
                  MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP, to) != MAP_FAILED;
}

/* An old size of 0 asks for a second mapping of the same file, which may have lost its name. */
static bool map_again(const wc_view_mapping *view, void *file, char *to) {
    return mremap(file, 0, view->size_bytes, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED;
}

/* This is tried on a page of its own, since Linux 5.7 to 5.12 unmap the destination before they
 * refuse. */
static bool can_move_tables(void) {
    void *page = mmap(NULL, 1, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED)
        return false;
    void *moved = mremap(page, 1, 1, MREMAP_MAYMOVE | MREMAP_DONTUNMAP, NULL);
    munmap(page, 1);
    return moved != MAP_FAILED && munmap(moved, 1) == 0;
}

wcast_status wc_view_mapping_open(wc_view_mapping *view, size_t size_bytes) {
    *view = (wc_view_mapping){.size_bytes = wc_round_up(size_bytes, TABLE_BYTES),
                              .can_park = can_move_tables()};
    view->base = map_aligned(view->size_bytes, PROT_READ);
    return view->base ? WCAST_OK : wc_fail_errno("cannot map a window of %zu bytes", size_bytes);
}

static void drop_parked(wc_view_mapping *view, wc_parked_mapping *parked) {
    if (parked->base)
        munmap(parked->base, view->size_bytes);
    if (view->shown == parked)
        view->shown = NULL;
    *parked = (wc_parked_mapping){0};
}

void wc_view_mapping_drop_all_parked(wc_view_mapping *view) {
    for (wc_parked_mapping *parked = view->parked; parked < view->parked + WC_MAX_PARKED; parked++)
        drop_parked(view, parked);
}

static bool create_parked(wc_view_mapping *view, wc_parked_mapping *parked, void *file,
                          uint64_t id) {
    drop_parked(view, parked);
    parked->base = map_aligned(view->size_bytes, PROT_NONE);
    if (parked->base && map_again(view, file, parked->base))
        parked->id = id;
    return parked->id != 0;
}

static bool show_from_parked(wc_view_mapping *view, wc_parked_mapping *parked, void *file,
                             uint64_t id) {
    if (parked->id != id && !create_parked(view, parked, file, id))
        return false;
    if (view->shown && !move_tables(view, view->base, view->shown->base))
        drop_parked(view, view->shown);
    view->shown = move_tables(view, parked->base, view->base) ? parked : NULL;
    return view->shown != NULL;
}

wcast_status wc_view_mapping_show(wc_view_mapping *view, void *file, uint64_t id, uint32_t index) {
    if (view->can_park && show_from_parked(view, &view->parked[index], file, id))
        return WCAST_OK;
    wc_view_mapping_drop_all_parked(view);
    return map_again(view, file, view->base) ? WCAST_OK
                                             : wc_fail_errno("cannot map a slot into a window");
}

wcast_status wc_view_mapping_protect(const wc_view_mapping *view, int protection) {
    return mprotect(view->base, view->size_bytes, protection) == 0
               ? WCAST_OK
               : wc_fail_errno("cannot change the protection of a window");
}

void wc_view_mapping_drop_parked(wc_view_mapping *view, uint32_t index) {
    drop_parked(view, &view->parked[index]);
}

void wc_view_mapping_close(wc_view_mapping *view) {
    wc_view_mapping_drop_all_parked(view);
    if (view->base)
        munmap(view->base, view->size_bytes);
    *view = (wc_view_mapping){0};
}
