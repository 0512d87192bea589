/* Slots that are added, kept and given back, and reads by number, as in
 * src/channel/writer/writer.c, growth.c, protocol/arena.c and protocol/versions.c. A publisher
 * commits from a completion thread and may die at any step; a successor then goes on. The model
 * adds and gives back slots whenever the protocol allows, which includes every moment at which the
 * code wants to. One reader is enough, since readers change nothing but their own pins.
 *
 * Each statement is one access to shared memory. The #ifdefs are faults that SPIN must find. */

#define SLOTS 3
#define ACTIONS 3
#define TORN 0
#define NONE 9
#define BIT(index) (1 << (index))

/* Shared memory. Version 1 is kept in slot 1, version 2 is the head in slot 0, and slot 2 is
 * absent. An export descriptor is the id of a slot's memory, and `files` says which have a file. */
byte head_slot = 0, head_version = 2, writing, kept = 2, suspect, pins;
byte present = 3, files = 3, changing = NONE;
byte slot_version[SLOTS] = {2, 1, 0};
byte content[SLOTS] = {2, 1, TORN};
byte descriptor[SLOTS] = {1, 1, 0};
byte writer_lock;
bool dead[2];
byte killed = NONE, threads_ended;

/* The publisher's own. */
byte newest = 2;
chan in_flight = [2] of {byte, byte, bool};

/* For the assertions: what each version holds, and which have been kept and not released. */
byte truth[ACTIONS + 3] = {0, 1, 2, 0, 0, 0};
byte promised = 2, actions;

inline pick(slots) {
    if
    :: (slots) & BIT(0) -> slot = 0
    :: (slots) & BIT(1) -> slot = 1
    :: (slots) & BIT(2) -> slot = 2
    fi
}

inline repair() {
    if
    :: changing != NONE && !(present & BIT(changing)) ->
       descriptor[changing] = 0;
       files = files & ~BIT(changing)
    :: else
    fi;
    changing = NONE
}

inline add() {
    changing = slot;
    d_step { files = files | BIT(slot); content[slot] = TORN }
    descriptor[slot] = 1 + actions;
    present = present | BIT(slot);
    changing = NONE
}

/* Steps 1 to 3. */
inline look() {
    taken = writing;
    taken = taken | BIT(head_slot);
#ifndef OVERLOOK_THE_KEPT
    taken = taken | kept;
#endif
    taken = taken | pins
}

/* Step 4. If a reader came first, the action ends there. */
inline mark() {
    writing = writing | BIT(slot);
#ifndef NO_SECOND_LOOK
    if
    :: pins & BIT(slot) -> writing = writing & ~BIT(slot); goto next
    :: else
    fi
#endif
}

inline publish() {
    mark();
    d_step {
        assert(!(promised & BIT(slot_version[slot])) || suspect & BIT(slot));
        slot_version[slot] = 0
    }
    suspect = suspect & ~BIT(slot);
    atomic {
        content[slot] = TORN;
        newest++;
        if
        :: in_flight ! slot, newest, true
        :: in_flight ! slot, newest, false
        fi
    }
}

inline give_back() {
#ifndef GIVE_BACK_UNMARKED
    mark();
#endif
    slot_version[slot] = 0;
    changing = slot;
    present = present & ~BIT(slot);
    repair();
    d_step { writing = writing & ~BIT(slot); content[slot] = TORN }
}

inline discard_dead_claims() {
    taken = writing & ~BIT(head_slot);
#ifndef TRUST_THE_DEAD
    suspect = suspect | taken;
#endif
#ifndef KEEP_FOR_THE_DEAD
    kept = kept & ~taken;
#endif
    d_step { writing = 0; newest = head_version }
#ifndef NO_REPAIR
    repair();
#endif
    assert(files == present);
    d_step { /* the kept slots are those of the promised versions */
        taken = (kept & 1 -> BIT(slot_version[0]) : 0) | (kept & 2 -> BIT(slot_version[1]) : 0) |
                (kept & 4 -> BIT(slot_version[2]) : 0);
        assert(taken == promised)
    }
}

/* The process counts as dead once both its threads have ended. */
inline end_thread() {
    threads_ended++;
    dead[me] = threads_ended == 2
}

proctype publisher(byte me) {
    byte taken, slot;
    {
        if
        :: me == 0
        :: me == 1 -> writer_lock = 1; discard_dead_claims()
        fi;
next:   atomic { taken = 0; slot = 0 }
end:    atomic { actions < ACTIONS && nfull(in_flight); actions++ }
        if
        :: atomic { /* release a visible version */
               pick(kept & ~writing);
               kept = kept & ~BIT(slot);
               promised = promised & ~BIT(slot_version[slot])
           }
        :: look();
           if
           :: atomic { pick(present & ~taken); taken = 0 } publish()
           :: atomic { pick(~present & ~taken); taken = 0 } add(); publish()
           :: atomic { pick(present & ~taken); taken = 0 } give_back()
           :: else
           fi
        fi;
        goto next
    } unless { d_step { killed == me; end_thread(); taken = 0; slot = 0 } }
}

proctype completion(byte me) {
    byte slot, version;
    bool keep;
    {
end:    do
        :: atomic { in_flight ? slot, version, keep; content[slot] = 10 * me + version }
           slot_version[slot] = version;
#ifndef KEEP_AFTER_HEAD
           kept = kept | (keep -> BIT(slot) : 0);
#endif
           d_step {
               head_slot = slot; head_version = version;
               truth[version] = content[slot];
               promised = promised | (keep -> BIT(version) : 0)
           }
#ifdef KEEP_AFTER_HEAD
           kept = kept | (keep -> BIT(slot) : 0);
#endif
           d_step { writing = writing & ~BIT(slot); slot = 0; version = 0; keep = false }
        od
    } unless { d_step { killed == me; end_thread(); slot = 0; version = 0; keep = false } }
}

#define HOLDS_IT (slot_version[slot] == number && number <= head_version)

/* It mapped the first two slots at the start. */
proctype reader_by_number(byte number) {
    byte slots, slot, mapped[SLOTS] = {1, 1, 0};
    bool was_promised;
    d_step { slots = BIT(head_slot); was_promised = (promised & BIT(number)) != 0 }
    slots = slots | kept;
    if
    :: skip
    :: slots = 7 /* other readers have pins, which may go at any moment */
    fi;
next:
    atomic { pins = 0; slot = (slots & 1 -> 0 : (slots & 2 -> 1 : 2)) }
    if
    :: d_step { slots == 0; assert(!was_promised || !(promised & BIT(number))) } goto done
    :: d_step { slots != 0 && HOLDS_IT; slots = slots & ~BIT(slot) }
    :: d_step { slots != 0 && !HOLDS_IT; slots = slots & ~BIT(slot) } goto next
    fi;
    pins = BIT(slot);
#ifndef IGNORE_THE_MARK
    do
    :: head_slot == slot -> break
    :: else ->
       if
       :: !(writing & BIT(slot)) ->
          if
          :: suspect & BIT(slot) -> goto next
          :: else -> break
          fi
       :: else -> /* Blocking here for good would be an invalid end state: a reader that hangs. */
          if
          :: !HOLDS_IT || dead[writer_lock] -> goto next
          :: head_slot == slot || !(writing & BIT(slot))
          fi
       fi
    od;
#endif
    if
    :: HOLDS_IT
    :: else -> goto next
    fi;
#ifdef KEEP_THE_MAPPING
    mapped[slot] = (mapped[slot] -> mapped[slot] : descriptor[slot]);
#else
    mapped[slot] = descriptor[slot];
#endif
    d_step {
        assert(mapped[slot] != 0 && mapped[slot] == descriptor[slot] && content[slot] == truth[number]);
        pins = 0
    }
done:
    skip
}

proctype reader_of_the_head() {
    byte slot, version;
    d_step { slot = head_slot; version = head_version }
    pins = BIT(slot);
    if
    :: head_version == version ->
       d_step { assert(descriptor[slot] != 0 && content[slot] == truth[version]); pins = 0 }
    :: else -> pins = 0
    fi
}

init {
    atomic {
        run publisher(0); run completion(0);
        if
        :: run reader_by_number(3)
        :: run reader_by_number(1)
        :: run reader_of_the_head()
        fi
    }
    killed = 0;
    atomic {
        dead[0];
        do
        :: nempty(in_flight) -> in_flight ? _, _, _
        :: empty(in_flight) -> break
        od
    }
    if
    :: atomic { run publisher(1); run completion(1) }
    :: skip
    fi
}
