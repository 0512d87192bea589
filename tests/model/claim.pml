/* The protocol of src/channel/protocol/control.h: two publishers that take turns and commit from a
 * completion thread, two readers whose unpins come late, and a death at any step.
 * The count of slots is fixed and nothing is kept; slots.pml has the rest.
 * Each statement is one access to shared memory. The #ifdefs are faults that SPIN must find. */

#define SLOTS 3
#define CLAIMS 3
#define NOBODY 9
#define TORN 0
#define BIT(slot) (1 << (slot))

/* Shared memory. Version 1 is in slot 0. */
byte head_slot = 0, head_version = 1, writing, writer_lock = NOBODY, pins[2];
byte content[SLOTS] = {1, TORN, TORN};

/* Each publisher's own. */
byte holds[2], newest[2];
chan in_flight[2] = [2] of {byte, byte};

bool dead[4]; /* publishers, then readers */
byte killed = NOBODY, threads_ended;
byte claims;

inline drop_hold(me) {
    d_step {
        holds[me]--;
        if
        :: holds[me] == 0 -> writer_lock = NOBODY; newest[me] = 0
        :: else
        fi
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
end:    do
        :: d_step {
               claims < CLAIMS && (writer_lock == me || writer_lock == NOBODY || dead[writer_lock]);
               if
               :: writer_lock != me -> writer_lock = me; writing = 0; newest[me] = head_version
               :: else
               fi;
               holds[me]++;
               claims++
           }
look:
#ifdef HEAD_BEFORE_MARKS
           taken = BIT(head_slot); taken = taken | writing;
           taken = taken | pins[0]; taken = taken | pins[1];
#else
           taken = writing; taken = taken | BIT(head_slot);
           taken = taken | pins[0]; taken = taken | pins[1];
#endif
           /* Blocking here for good would be an invalid end state: a learner that hangs. */
           atomic {
               if
               :: !(taken & BIT(0)) -> slot = 0
               :: !(taken & BIT(1)) -> slot = 1
               :: !(taken & BIT(2)) -> slot = 2
#ifndef NO_RECLAIM
               :: taken == 7 && dead[2] && pins[0] -> pins[0] = 0; goto look
               :: taken == 7 && dead[3] && pins[1] -> pins[1] = 0; goto look
#endif
               :: taken == 7 && (writing | BIT(head_slot) | pins[0] | pins[1]) != 7 -> goto look
               fi;
               taken = 0;
               writing = writing | BIT(slot)
           }
           atomic { /* these readers do not need step 4's second look, but it may find their pins */
               if
               :: (pins[0] | pins[1]) & BIT(slot) ->
                  writing = writing & ~BIT(slot); slot = 0; goto look
               :: else
               fi;
               assert(slot != head_slot);
               content[slot] = TORN;
               newest[me]++;
               in_flight[me] ! slot, newest[me];
               slot = 0
           }
        od
    } unless { d_step { killed == me; end_thread(); taken = 0; slot = 0; newest[me] = 0 } }
}

proctype completion(byte me) {
    byte slot, version;
    {
end:    do
        :: atomic { in_flight[me] ? slot, version; content[slot] = version }
#ifdef CLEAR_BEFORE_HEAD
           writing = writing & ~BIT(slot);
#endif
           d_step { assert(version == head_version + 1); head_slot = slot; head_version = version }
           d_step { writing = writing & ~BIT(slot); slot = 0; version = 0 }
           drop_hold(me)
        od
    } unless { d_step { killed == me; end_thread(); slot = 0; version = 0 } }
}

/* Pins up to `reads` versions, holding them together, and reads each just before its unpin. */
proctype reader(byte me; byte reads) {
    byte slot, version, held[SLOTS];
    {
        do
        :: d_step { reads > 0 && !held[head_slot]; reads--; slot = head_slot; version = head_version }
           pins[me] = pins[me] | BIT(slot);
           d_step {
#ifdef NO_SECOND_LOOK
               held[slot] = version;
#else
               if
               :: head_version == version -> held[slot] = version
               :: else -> pins[me] = pins[me] & ~BIT(slot)
               fi;
#endif
               slot = 0; version = 0
           }
        :: atomic {
               if
               :: held[0] -> slot = 0
               :: held[1] -> slot = 1
               :: held[2] -> slot = 2
               fi;
               assert(content[slot] == held[slot]);
               held[slot] = 0;
               pins[me] = pins[me] & ~BIT(slot);
               slot = 0
           }
        :: reads == 0 && pins[me] == 0 -> break
        od
    } unless {
        d_step {
            killed == 2 + me; dead[killed] = true;
            reads = 0; slot = 0; version = 0; held[0] = 0; held[1] = 0; held[2] = 0
        }
    }
}

init {
    atomic {
        run publisher(0); run completion(0); run publisher(1); run completion(1);
        run reader(0, 2); run reader(1, 1)
    }
    if
    :: killed = 0
    :: killed = 2
    :: killed = 3
    :: skip
    fi
}
