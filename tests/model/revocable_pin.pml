/* A relay's revocable pin, as in src/channel/protocol/control.h and send_pinned in
 * src/relay/send.c. With two slots the publisher must take back the one that is being sent. The
 * relay may stall for good in mid-send, which must not stop the publisher, and must never vouch for
 * a slot that changed, or that was given back.
 *
 * Each statement is one access to shared memory. The #ifdefs are faults that SPIN must find. */

#define CLAIMS 4
#define SENDS 2
#define TORN 0
#define BIT(slot) (1 << (slot))

/* Shared memory. Version 1 is in slot 0. */
byte head_slot = 0, head_version = 1, pins, revocable_pins;
byte content[2] = {1, TORN};

active proctype publisher() {
    byte slot, revocable;
    do
    :: head_version <= CLAIMS ->
       slot = 1 - head_slot;
       /* Blocking here for good would be an invalid end state: a learner that hangs. */
#if defined(REVOCABLE_READ_FIRST)
       revocable = revocable_pins; !(pins & BIT(slot));
#elif defined(WAIT_FOR_RELAY)
       !(pins & BIT(slot)); !(revocable_pins & BIT(slot));
#else
       !(pins & BIT(slot)); revocable = revocable_pins;
#endif
#ifdef CLEAR_AFTER_WRITE
       content[slot] = TORN;
#endif
       if
       :: revocable & BIT(slot) -> revocable_pins = revocable_pins & ~BIT(slot)
       :: else
       fi;
       content[slot] = TORN;
       content[slot] = head_version + 1;
       d_step { head_slot = slot; head_version++; revocable = 0 }
    :: head_version <= CLAIMS -> /* gives the other slot back, unless it is being sent */
#ifdef GIVE_BACK_REVOCABLE_FIRST
       revocable = revocable_pins; revocable = revocable | pins;
#else
       revocable = pins; revocable = revocable | revocable_pins;
#endif
       if
       :: !((revocable | pins) & BIT(1 - head_slot)) -> content[1 - head_slot] = TORN
       :: else
       fi
    :: else -> break
    od
}

active proctype relay() {
    byte sends, slot, version, first, last;
    bool kept;
    do
    :: d_step { sends < SENDS; sends++; slot = head_slot; version = head_version }
       pins = BIT(slot);
       if
       :: head_version != version -> pins = 0
       :: else ->
#ifdef UNPIN_FIRST
          pins = 0; revocable_pins = BIT(slot);
#else
          revocable_pins = BIT(slot); pins = 0;
#endif
          first = content[slot];
          if
          :: skip
          :: break /* the link stalls, or the relay dies */
          fi;
#ifdef CHECK_BEFORE_END
          d_step { kept = revocable_pins != 0; revocable_pins = 0 }
          last = content[slot];
#else
          last = content[slot];
          d_step { kept = revocable_pins != 0; revocable_pins = 0 }
#endif
          assert(!kept || (first == version && last == version))
       fi
    :: sends == SENDS -> break
    od
}
