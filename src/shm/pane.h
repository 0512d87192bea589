/* A fixed stretch of addresses behind which one mapping after another is put. At no instant is it
 * unmapped, so other threads may read it throughout.
 *
 * Mapping a file anew costs a fault for every few pages, half as much as a copy. So each file that
 * has been shown gets a bay, a mapping where its page tables wait for its next turn, and a switch
 * moves them: one entry for each 2 MiB. Linux can do that since 5.13. Elsewhere there are no bays.
 */
#ifndef WC_SHM_PANE_H
#define WC_SHM_PANE_H

#include "base/status.h"

enum { WC_PANE_BAYS = 64 };

typedef struct wc_bay {
    uint64_t id; /* of the file that it maps; 0 if it is closed */
    char *base;
} wc_bay;

/* A zeroed one is closed. */
typedef struct wc_pane {
    char *base;
    size_t size_bytes;
    bool has_bays;
    wc_bay bays[WC_PANE_BAYS];
    wc_bay *shown; /* whose page tables are here, if any's */
} wc_pane;

/* It begins as private, read-only zeros. */
wcast_status wc_pane_open(wc_pane *pane, size_t size_bytes);

/* Shows the file that is mapped at `file`, shared and from its start, with the same protection.
 * `id` is not 0 and stands for that file alone, and `bay` is the index under which to keep it. */
wcast_status wc_pane_show(wc_pane *pane, void *file, uint64_t id, uint32_t bay);

/* Shows private, read-only memory that `fill` has written, and closes the bays. */
wcast_status wc_pane_show_private(wc_pane *pane, void (*fill)(char *memory, void *context),
                                  void *context);

/* Sets PROT_READ and its like. */
wcast_status wc_pane_protect(const wc_pane *pane, int protection);

void wc_pane_close_bay(wc_pane *pane, uint32_t bay);
void wc_pane_close(wc_pane *pane);

#endif
