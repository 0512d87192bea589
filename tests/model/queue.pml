/* A pool's queue, as in src/pool/control.h, queue.c and holds.c. A producer fills and puts sets, a
 * consumer gets them, and a rival does either once, or shuts the pool down. One of them is killed
 * between any two steps. No set may be shared, lost, got twice, got half written or got out of
 * order. No statement of theirs waits, so a process that is stopped is only one more interleaving.
 *
 * Each statement or d_step is one access to shared memory. The #ifdefs are faults that SPIN must find. */

#define SETS 2
#define MESSAGES 3
#define SENT 128
#define TORN 0
#define BIT(n) (1 << (n))
#define PRODUCER 1
#define CONSUMER 2
#define RIVAL 3
#define SUCCESSOR 4

/* Shared memory. A set has the acquirer's hold, one further hold, and its queue word. */
byte first[SETS], further[SETS], queue[SETS], generations[SETS], content[SETS], puts;
bool is_shut_down;

/* What the checks know. `before` has the messages whose puts had returned when each one's began. */
byte dead, messages, is_put, returned, is_got, before[MESSAGES + 1], user[SETS];
bool has_ended;

#define LOCALS byte set, seen, message, drawn; bool ok, may_end
#define FORGET set = 0; seen = 0; message = 0; drawn = 0; ok = false; may_end = false
#define IS_DEAD(word) ((word) != 0 && (word) == dead)
#define IS_EMPTY(word) ((word) == 0 || (word) == dead)

/* One step, since a dead holder's words no longer change but by being cleared. */
inline drop_dead() {
    d_step {
        first[set] = (IS_DEAD(first[set]) -> 0 : first[set]);
        further[set] = (IS_DEAD(further[set]) -> 0 : further[set]);
#ifndef KEEP_FOR_THE_DEAD
        queue[set] = (IS_DEAD(queue[set]) -> 0 : queue[set]);
#endif
    }
}

inline take_if_free(me) {
    seen = generations[set];
    if
    :: first[set] == 0 ->
       if
       :: further[set] == 0 ->
          d_step { ok = first[set] == 0; first[set] = (ok -> me : first[set]) }
          if
          :: ok ->
#ifndef OVERLOOK_THE_QUEUE
             ok = queue[set] == 0;
#endif
#ifndef IGNORE_THE_GENERATION
             ok = ok && generations[set] == seen;
#endif
             if :: !ok -> first[set] = 0 :: else fi
          :: else
          fi
       :: else
       fi
    :: else
    fi;
    seen = 0
}

inline publish() {
    d_step { assert(queue[set] == 0); queue[set] = SENT | seen; is_put = is_put | BIT(message) }
}

/* Tries to acquire a set, and if it can, fills it, puts it and releases it. */
inline produce(me) {
    do
    :: drop_dead();
       take_if_free(me);
       if
       :: ok || set == SETS - 1 -> break
       :: d_step { !ok && set < SETS - 1; set++ }
       fi
    od;
    if
    :: ok ->
       d_step {
           assert(IS_EMPTY(user[set]) && !(queue[set] & SENT));
           content[set] = TORN; messages++; message = messages; before[message] = returned
       }
#ifdef PUT_BEFORE_FILLING
       d_step { seen = puts; puts++ }
       publish();
       content[set] = message;
#else
       content[set] = message;
       d_step { seen = puts; puts++ }
       publish();
#endif
#ifndef NO_SECOND_LOOK
       ok = !is_shut_down;
#endif
       d_step {
           if
           :: !ok && queue[set] == (SENT | seen) -> queue[set] = 0; is_put = is_put & ~BIT(message)
           :: else -> returned = returned | BIT(message);
                      assert(!has_ended || is_got & BIT(message))
           fi
       }
       d_step { first[set] = 0; FORGET }
    :: else -> set = 0
    fi
}

inline look_at(index) {
    d_step {
        if
        :: (queue[index] ^ SENT) < seen -> seen = queue[index] ^ SENT; set = index
        :: else
        fi
    }
}

inline deliver(me) {
    message = content[set];
    assert(message != TORN && !(is_got & BIT(message)));
    assert(!(before[message] & ~is_got));
    is_got = is_got | BIT(message);
    user[set] = me
}

/* Tries to get the oldest set, and if it can, reads it and releases it. */
inline consume(me) {
    may_end = is_shut_down;
    do
    :: d_step { drawn = puts; seen = drawn; set = 0 }
#ifdef TAKE_ANY_NUMBER
       seen = SENT - 1; drawn = seen;
#endif
       look_at(0);
       look_at(1);
       if
       :: seen == drawn ->
#ifdef TAKE_ANY_NUMBER
          break
#else
          if :: puts == drawn -> break :: else fi
#endif
       :: else ->
#ifdef TAKE_WITHOUT_SWAP
          d_step { ok = true; queue[set] = me; deliver(me) }
#else
          d_step {
              ok = queue[set] == (SENT | seen);
              if :: ok -> queue[set] = me; deliver(me) :: else fi
          }
#endif
          if :: ok -> break :: else fi
       fi
    od;
    atomic {
        has_ended = has_ended || (may_end && !ok);
        assert(!has_ended || !(returned & ~is_got));
        drawn = 0; seen = 0; may_end = false
    }
    if
    :: ok ->
       d_step { ok = further[set] == 0; further[set] = (ok -> me : further[set]) }
       if
       :: ok ->
#ifdef LEAVE_BEFORE_COUNTING
          queue[set] = 0; generations[set]++;
#else
          generations[set]++; queue[set] = 0;
#endif
          d_step { assert(content[set] == message); user[set] = 0; further[set] = 0; FORGET }
       :: else -> d_step { assert(content[set] == message); user[set] = 0; queue[set] = 0; FORGET }
       fi
    :: else
    fi
}

active proctype producer() {
    LOCALS;
    { produce(PRODUCER); produce(PRODUCER) } unless { d_step { IS_DEAD(PRODUCER); FORGET } }
}

active proctype consumer() {
    LOCALS;
    { consume(CONSUMER) } unless { d_step { IS_DEAD(CONSUMER); FORGET } }
}

active proctype rival() {
    LOCALS;
    {
        if
        :: is_shut_down = true
        :: consume(RIVAL)
        :: produce(RIVAL)
        fi
    } unless { d_step { IS_DEAD(RIVAL); FORGET } }
}

/* Kills one of them at any moment. When nobody else can move, it must get all that was
 * put, and must then find every set free. */
active proctype successor() {
    LOCALS;
    byte got_before;
    if
    :: dead = PRODUCER
    :: dead = CONSUMER
    :: dead = RIVAL
    fi;
    atomic {
        timeout;
        do
        :: is_got != is_put -> got_before = is_got; consume(SUCCESSOR); assert(is_got != got_before)
        :: else -> break
        od;
        for (set : 0 .. SETS - 1) {
            drop_dead();
            take_if_free(SUCCESSOR);
            assert(ok);
            ok = false
        }
    }
}
