/* A pusher's pin, which is revocable from the start, as in wc_arena_pin_revocable in
 * src/channel/protocol/versions.c. The publisher never waits for it. The pusher may choose a slot
 * long before it pins it, and must never vouch for one that changed or holds no version.
 *
 * Each statement is one access to shared memory. The #ifdefs are faults that SPIN must find. */

#define CLAIMS 4
#define PUSHES 2
#define TORN 0
#define BIT(slot) (1 << (slot))

/* Shared memory. Version 1 is in slot 0. */
byte head_slot = 0, writing, suspect, revocable_pins;
byte header[2] = {1, 0};
byte content[2] = {1, TORN};

inline revoke() {
    if
    :: revocable_pins & BIT(slot) -> revocable_pins = revocable_pins & ~BIT(slot)
    :: else
    fi
}

active proctype publisher() {
    byte claims, slot, version = 1;
    do
    :: d_step { claims < CLAIMS; claims++; slot = 1 - head_slot }
#ifdef REVOKE_BEFORE_MARKING
       revoke(); writing = BIT(slot);
#else
       writing = BIT(slot); revoke();
#endif
       header[slot] = 0;
       suspect = suspect & ~BIT(slot);
       content[slot] = TORN;
       content[slot] = version + 1;
       header[slot] = version + 1;
       if
       :: d_step { head_slot = slot; version++ }
       :: suspect = suspect | BIT(slot) /* it dies here, and a successor clears the mark */
       fi;
       writing = 0
    :: claims == CLAIMS -> break
    od
}

inline look() {
    if
    :: head_slot == slot -> is_steady = true
    :: else ->
#ifdef IGNORE_THE_MARK
       is_steady = true;
#else
       is_steady = !(writing & BIT(slot));
#endif
#ifndef TRUST_THE_DEAD
       is_steady = is_steady && !(suspect & BIT(slot))
#endif
    fi
}

active proctype pusher() {
    byte pushes, slot, version, first, last;
    bool is_steady, is_held;
    do
    :: d_step { pushes < PUSHES; pushes++; slot = head_slot }
#ifdef LOOK_BEFORE_PINNING
       look(); revocable_pins = BIT(slot);
#else
       revocable_pins = BIT(slot); look();
#endif
       version = header[slot];
       first = content[slot];
       last = content[slot];
       d_step {
           is_held = is_steady && version != 0 && revocable_pins != 0;
           revocable_pins = 0;
           assert(!is_held || (first == version && last == version && version <= header[head_slot]))
       }
    :: pushes == PUSHES -> break
    od
}
