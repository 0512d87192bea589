/* The single slot, as in await_single_slot in src/channel/writer/writer.c and pin_single in
 * protocol/versions.c. A publisher overwrites one tensor or both, commits or cancels from a
 * completion thread, may give up waiting for readers, and may die at any step; a successor may then
 * go on. One reader is enough, since readers change nothing but their own pins. It never times out.
 *
 * Each statement is one access to shared memory. The #ifdefs are faults that SPIN must find. */

#define ATTEMPTS 3
#define NOBODY 2
#define TORN 0

/* Shared memory. The head has version 1 and the slot. */
byte head_version = 1, slot_version = 1, content[2] = 1, writer_lock = NOBODY;
bool head_has_slot = true, writing, suspect, needs_full_version, pinned;
bool dead[3] = {false, false, true};
byte killed = NOBODY, threads_ended;

/* The publisher's own. */
byte holds;
bool own_full_due, newest_has_slot;
chan in_flight = [1] of {bool};

/* For the assertions: what the second tensor holds in each version, and whether a cancel or a death
 * has left the channel without one. The first tensor changes in every attempt. A publish that times
 * out puts the same head back, so a reader at work just then may come away with nothing. */
byte truth[ATTEMPTS + 2] = {0, 1, 0, 0, 0};
byte attempts = 1;
bool was_emptied, met_a_timeout;

inline unhold() {
    d_step { holds--; writer_lock = (holds -> writer_lock : NOBODY) }
}

inline hold() {
    if
    :: d_step { holds == 0; holds++; writer_lock = me }
       suspect = suspect || (writing && !head_has_slot);
       writing = false;
       d_step { newest_has_slot = head_has_slot; own_full_due = needs_full_version }
    :: d_step {
           holds > 0; holds++;
#ifndef BUILD_ON_A_CANCEL
           own_full_due = own_full_due || !newest_has_slot
#endif
       }
    fi
}

/* The process counts as dead once both its threads have ended. */
inline end_thread() {
    threads_ended++;
    dead[me] = threads_ended == 2
}

proctype publisher(byte me) {
    bool was_due, had_slot;
    {
end:    do
        :: d_step { attempts <= ATTEMPTS; attempts++ }
           hold();
           !writing;
#ifndef NO_FULL_VERSION
           d_step { was_due = needs_full_version; needs_full_version = true }
#endif
           had_slot = head_has_slot;
#ifndef LEAVE_THE_HEAD
           head_has_slot = false;
#endif
look:      if
           :: !pinned
           :: true -> /* it times out, on this reader or another */
#ifndef FORGET_THE_HEAD
              head_has_slot = had_slot;
#endif
              d_step { needs_full_version = was_due; met_a_timeout = true }
              goto over
           fi;
           writing = true;
#ifndef NO_SECOND_LOOK
           if
           :: pinned -> writing = false; goto look
           :: else
           fi;
#endif
#ifndef KEEP_THE_SLOT_VERSION
           slot_version = 0;
#endif
           d_step { suspect = false; holds++; newest_has_slot = false }
           content[0] = TORN;
           atomic {
               if
               :: content[1] = TORN; was_emptied = true; in_flight ! false
               :: if
                  :: content[1] = attempts; truth[head_version + 1] = attempts
                  :: !own_full_due -> truth[head_version + 1] = truth[head_version]
                  fi;
                  in_flight ! true;
                  newest_has_slot = true; own_full_due = false
               fi
           }
over:      atomic { unhold(); was_due = false; had_slot = false }
        :: break
        od;
end_idle:
        false
    } unless { d_step { killed == me; end_thread(); was_due = false; had_slot = false } }
}

proctype completion(byte me) {
    {
end:    do
        :: if
           :: atomic { in_flight ? true; content[0] = head_version + 1 }
              slot_version = head_version + 1;
              d_step { head_version++; head_has_slot = true }
              needs_full_version = false
           :: in_flight ? false
           fi;
           writing = false;
           unhold()
        od
    } unless { d_step { killed == me; end_thread() } }
}

#define HEAD (2 * head_version + head_has_slot)
#define IS_VACATED (slot_version != 0 && !dead[writer_lock])

/* Blocking for good would be an invalid end state: a reader that hangs. */
proctype reader() {
    byte floor, head, version;
    bool is_vacated;
    d_step { floor = head_version; met_a_timeout = false }
again:
    atomic { pinned = false; head = HEAD }
    if
    :: head % 2 ->
       pinned = true;
       if
       :: HEAD == head -> version = slot_version; goto read
       :: else -> goto again
       fi
    :: else
    fi;
#ifndef PASS_WHILE_VACATED
    is_vacated = IS_VACATED;
#endif
    if
    :: writing
    :: else ->
       if
       :: is_vacated -> !IS_VACATED || writing || HEAD != head; goto again
       :: is_vacated /* it has a pin already, or it fills a mirror */
       :: else -> goto missed
       fi
    fi;
    pinned = true;
    do
    :: head_has_slot -> break
    :: else ->
       if
       :: !writing ->
          if
          :: suspect -> goto missed
          :: else -> break
          fi
       :: else ->
          if
#ifndef WAIT_FOR_THE_DEAD
          :: dead[writer_lock] -> goto missed
#endif
          :: head_has_slot || !writing
          fi
       fi
    od;
    version = (slot_version <= head_version -> slot_version : 0);
read:
    if
    :: atomic {
           version != 0;
           assert(version >= floor && content[0] == version && content[1] == truth[version]);
           pinned = false
       }
       goto done
    :: else
    fi;
missed:
    pinned = false;
    if
    :: HEAD != head -> goto again
    :: else -> assert(was_emptied || met_a_timeout)
    fi;
done:
    atomic { floor = 0; head = 0; version = 0; is_vacated = false }
}

init {
    atomic { run publisher(0); run completion(0); run reader() }
    d_step { killed = 0; was_emptied = true }
    atomic {
        dead[0]; holds = 0;
        if
        :: nempty(in_flight) -> in_flight ? _
        :: empty(in_flight)
        fi
    }
    atomic { run publisher(1); run completion(1) }
}
