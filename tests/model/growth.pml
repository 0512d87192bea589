/* Adding a slot in host memory, as in src/channel/writer/growth.c and protocol/arena.c. Two
 * publishers each add the same slot, and let go of the writer lock while they allocate. Either may
 * die at any step. slots.pml has what happens to a slot once it is present.
 *
 * Each statement is one access to shared memory or one system call. The #ifdefs are faults that
 * SPIN must find. */

#define NOBODY 0

byte writer_lock, descriptor;
bool changing, present;
byte file, meta; /* who made the file that has the slot's name, and the one for its meta */
bool dead[3], ended[3];
byte killed;
bool left_over; /* an unlink has failed */

/* A present slot has its files, and they are the ones that its descriptor stands for. */
#define SOUND (!present || (file != NOBODY && file == descriptor && meta == file))

inline lock() {
    d_step { writer_lock == NOBODY || dead[writer_lock]; writer_lock = me }
}

inline unlock() {
    d_step { assert(SOUND); writer_lock = NOBODY }
}

/* An unlink of the slot's file may fail, and is then left for the next to add the slot. */
inline repair() {
    if
    :: changing ->
       if
       :: !present ->
          descriptor = NOBODY;
          meta = NOBODY;
          if
          :: file = NOBODY
          :: file != NOBODY -> left_over = true
          fi
       :: else
       fi;
       changing = false
    :: else
    fi
}

proctype publisher(byte me) {
    {
        lock();
        repair();
        if
        :: unlock(); goto done /* it has found a slot to publish in */
        :: !present
        fi;
#ifndef BEGIN_UNMARKED
        changing = true;
#endif
        file = NOBODY;
        file = me;
        unlock();
#ifndef FINISH_UNLOCKED
        if
        :: lock()
        :: writer_lock != NOBODY -> goto done
        fi;
#endif
        if
#ifndef TRUST_THE_FILE
        :: !changing -> goto give_up
        :: else
#else
        :: skip
#endif
        fi;
        if
#ifndef TRUST_THE_INDEX
        :: file != me -> goto give_up
        :: else
#else
        :: skip
#endif
        fi;
        d_step { assert(!present); meta = me }
        descriptor = me;
        present = true;
        repair();
give_up:
        unlock();
done:   ended[me] = true
    } unless { d_step { killed == me && !ended[me]; dead[me] = true; ended[me] = true } }
}

/* The next publish, after which only a present slot has files. */
proctype successor(byte me) {
    lock();
    repair();
    assert(SOUND && (present || (meta == NOBODY && (file == NOBODY || left_over))))
}

init {
    atomic { run publisher(1); run publisher(2) }
    if
    :: killed = 1
    :: skip
    fi;
    ended[1] && ended[2];
    run successor(0)
}
