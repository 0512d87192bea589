/* The lifetime of a segment, as in src/shm/segment.c: two creators and two openers, the last one
 * out, and a death at any step. A killed job's file may be there at the start.
 * Each statement is one system call. */

#define FILES 4
#define BIT(who) (1 << (who))
#define OTHERS(file) ((shared[file] | exclusive[file]) & ~BIT(me))

mtype = {EMPTY, HALF_MADE, LIVE, LEFT_OVER};
mtype state[FILES + 1] = EMPTY;
byte linked, made; /* the file that the name leads to, or 0; how many there have been */
byte shared[FILES + 1], exclusive[FILES + 1], users[FILES + 1];
bool dead[4];

inline unlock() {
    d_step { shared[file] = shared[file] & ~BIT(me); exclusive[file] = exclusive[file] & ~BIT(me) }
}

inline try_exclusive() {
    d_step {
        got = OTHERS(file) == 0;
        if
        :: got -> exclusive[file] = BIT(me); shared[file] = 0
        :: else
        fi
    }
}

inline remove() {
    d_step { assert(linked == file && users[file] == 0); linked = 0 }
}

inline hold_live() {
#ifndef NO_PROBE
    got = shared[file] != 0;
#else
    got = true;
#endif
    d_step {
        got = got && exclusive[file] == 0;
        shared[file] = shared[file] | (got -> BIT(me) : 0)
    }
#ifndef NO_LINK_CHECK
    got = got && linked == file
#endif
}

inline hold_or_make() {
    try_exclusive();
    if
    :: !got -> hold_live()
    :: else ->
       if
       :: linked != file -> got = false
       :: linked == file && state[file] != EMPTY -> remove(); got = false
       :: linked == file && state[file] == EMPTY ->
          state[file] = HALF_MADE;
          d_step { state[file] = LIVE; exclusive[file] = 0; shared[file] = BIT(me) }
       fi
    fi
}

proctype participant(byte me; bool creates) {
    byte file;
    bool got;
    {
        skip;
again:  skip;
        d_step {
            if
            :: creates && linked == 0 && made < FILES -> made++; linked = made
            :: else
            fi;
            file = linked
        }
        if
        :: file == 0 -> goto done
        :: file != 0 && creates -> hold_or_make()
        :: file != 0 && !creates -> hold_live()
        fi;
        if
        :: got
        :: else -> unlock(); goto again
        fi;
        d_step { assert(linked == file && state[file] == LIVE); users[file] = users[file] | BIT(me) }
        users[file] = users[file] & ~BIT(me);
#ifndef UPGRADE_WITHOUT_UNLOCK
        unlock();
#endif
        try_exclusive();
        if
        :: got && linked == file -> remove()
        :: else
        fi;
        unlock();
done:   file = 0
    } unless {
        d_step { dead[me]; users[file] = users[file] & ~BIT(me); unlock(); file = 0 }
    }
}

init {
    atomic {
        if
        :: made = 1; linked = 1; state[1] = LEFT_OVER
        :: skip
        fi;
        run participant(0, true); run participant(1, true);
        run participant(2, false); run participant(3, false)
    }
    if
    :: dead[0] = true
    :: dead[2] = true
    :: _nr_pr == 1 -> assert(linked == 0) /* without a death, nothing is left */
    fi
}
