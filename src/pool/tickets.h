/* Tickets: issuing and redeeming them, and voiding those that seem lost. */
#ifndef WC_POOL_TICKETS_H
#define WC_POOL_TICKETS_H

#include "pool/control.h"

/* Tickets wrap around at this, so that they fit an int64. */
#define WC_TICKET_LIMIT (UINT64_C(1) << 63)

/* The ticket that a hold's word stands for. */
uint64_t wc_ticket_of(const wc_storage *storage, uint32_t set, uint64_t word);

/* The caller must hold the set. */
wcast_status wc_ticket_send(const wc_storage *storage, uint32_t set, uint64_t *ticket);

wcast_status wc_ticket_redeem(const wc_storage *storage, uint64_t ticket, wc_hold_id *id);

/* For each new handle. If the last redeemer has gone, this handle may be its successor, and the
 * tickets sent so far may have been lost with the redeemer's queue. Acquires are told the time. */
void wc_tickets_detect_restart(const wc_storage *storage, bool is_owner);

/* For a handle that closes normally without having redeemed: it has lost nobody's tickets. */
void wc_tickets_excuse(const wc_storage *storage);

/* An acquire that finds no set may void tickets that were sent by this time; none unless it is
 * positive. */
int64_t wc_tickets_cutoff(const wc_storage *storage, bool is_timing_out);

/* Voids a set's tickets if all were sent by that time and nothing else holds the set. Otherwise it
 * voids none, since the set would not become free. */
void wc_tickets_void(const wc_storage *storage, uint32_t set, int64_t sent_by_ns);

#endif
