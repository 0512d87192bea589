/* Waking a process takes about as long as copying a small model. So a publisher that starts a brief
 * copy wakes one sleeping reader at once, and that reader polls the head until the version is
 * there.
 *
 * It is only a hint, and the commit wakes everybody as it always does. A reader polls at most once
 * for each version, and for at most a millisecond, whatever becomes of the publisher. */
#ifndef WC_CHANNEL_EARLY_WAKE_H
#define WC_CHANNEL_EARLY_WAKE_H

#include "channel/protocol/control.h"

/* Says that version `number` is coming. It makes no system call unless a reader sleeps. */
void wc_wake_early(wc_control *control, uint64_t number);

/* Follows a wc_wait_on for `published`. Returns once the head has moved, or at once if no version
 * is coming. *polled is the reader's own, and 0 at first. It fails only if it is interrupted. A
 * timeout just ends it, so that the reader looks once more before its next sleep fails. */
wcast_status wc_poll_for_coming(const wc_control *control, uint64_t *polled, wc_wait *wait,
                                const char *what);

#endif
