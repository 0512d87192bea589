/* Partial publishes and pulls: modified versions, slot headers, catching up, and publishers that
 * die or cancel at any step, after which their version number is used again. claim.pml shows that a
 * pinned slot is left alone, so here claiming and pinning are single steps. */

#define SLOTS 3
#define ATTEMPTS 3
#define NOBODY 9
#define BIT(slot) (1 << (slot))
#define AT(row, tensor) (2 * (row) + (tensor))

byte head_slot = 0, head_version = 1, writing, suspect, writer_lock = NOBODY, pins[2];
byte slot_version[SLOTS] = {1, 0, 0};
byte modified[2] = 1;
byte content[2 * SLOTS] = {1, 1, 0, 0, 0, 0};

/* What each version must hold. Every attempt writes a value of its own. */
byte truth[2 * (ATTEMPTS + 2)] = {0, 0, 1, 1, 0, 0, 0, 0, 0, 0};
byte attempts = 1;
bool dead[2];

proctype publisher(byte me) {
    byte slot, stale, changed, value;
    {
end:    do
        :: atomic {
               attempts <= ATTEMPTS && (writer_lock == NOBODY || dead[writer_lock]) &&
                   (BIT(head_slot) | pins[0] | pins[1]) != 7;
#ifndef TRUST_THE_DEAD
               suspect = suspect | writing & ~BIT(head_slot);
#endif
               writer_lock = me; attempts++; value = attempts;
               if
               :: !((BIT(head_slot) | pins[0] | pins[1]) & BIT(0)) -> slot = 0
               :: !((BIT(head_slot) | pins[0] | pins[1]) & BIT(1)) -> slot = 1
               :: !((BIT(head_slot) | pins[0] | pins[1]) & BIT(2)) -> slot = 2
               fi;
               if
               :: changed = 0
               :: changed = 1
               fi;
               stale = (suspect & BIT(slot) -> 0 : slot_version[slot]);
               writing = BIT(slot)
           }
#ifndef KEEP_THE_SLOT_VERSION
           slot_version[slot] = 0;
#endif
           suspect = suspect & ~BIT(slot);
#ifndef MODIFIED_AFTER_HEAD
           modified[changed] = head_version + 1;
#endif
           content[AT(slot, changed)] = value;
           if
           :: modified[1 - changed] > stale ->
              content[AT(slot, 1 - changed)] = content[AT(head_slot, 1 - changed)]
           :: else
           fi;
           if
           :: slot_version[slot] = head_version + 1;
              d_step {
                  truth[AT(head_version + 1, changed)] = value;
                  truth[AT(head_version + 1, 1 - changed)] = truth[AT(head_version, 1 - changed)];
                  head_slot = slot; head_version++
              }
#ifdef MODIFIED_AFTER_HEAD
              modified[changed] = head_version
#endif
           :: skip /* cancelled */
           fi;
           d_step { writing = 0; writer_lock = NOBODY; slot = 0; stale = 0; changed = 0; value = 0 }
        od
    } unless { dead[me] }
}

inline copy_if_changed(tensor) {
    d_step {
        if
        :: modified[tensor] > since -> mine[tensor] = content[AT(slot, tensor)]
        :: else
        fi
    }
}

proctype reader(byte me; byte since) {
    byte slot, version, mine[2] = since;
end:
    do
    :: d_step { head_version > since; slot = head_slot; version = head_version; pins[me] = BIT(slot) }
       copy_if_changed(0);
       copy_if_changed(1);
       d_step {
           assert(mine[0] == truth[AT(version, 0)] && mine[1] == truth[AT(version, 1)]);
           since = version; pins[me] = 0; slot = 0; version = 0
       }
    od
}

init {
    atomic { run publisher(0); run publisher(1); run reader(0, 1); run reader(1, 0) }
    dead[0] = true
}
