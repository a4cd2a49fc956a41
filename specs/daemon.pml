/* The node daemon's mailbox and one device's lock, for Spin. `make model` checks it.
 *
 * Each statement is one access to the segment, and `atomic` stands for a compare-and-swap or a wait. Between any
 * two, Fate may kill a worker, kill and restart the daemon, or end the daemon's patience with a live worker.
 * Any interleaving is a pause, and Spin's `timeout`, true when nothing else can move, is the passing of time.
 *
 * Safety: never two living holders; and, unless the mailbox was upset, each plain worker reads its own response.
 * Progress: every worker that lives has its turn, and the segment ends clean.
 *
 * Each of these macros takes out one part of the design, and must make a check fail:
 *   NO_MAILBOX_RECOVERY, NO_LOCK_RECOVERY, NO_QUEUE_RECOVERY, NO_RESTART_RECOVERY   progress
 *   SILENCE_IS_DEATH, NO_GATES                                                      safety
 */

#ifndef WORKERS
#define WORKERS 2 /* or 3 */
#endif
#ifndef TICKETED
#define TICKETED 1
#endif
#ifndef FAULTS
#define FAULTS 2
#endif

/* Workers are named from 1, and 0 is nobody. Those with tickets come first, and share one tgid. */
#define has_ticket(w) (w <= TICKETED)
#define tgid(w) (has_ticket(w) -> 1 : w)

/* The segment. */
byte mailbox, asker;
byte response;           /* whose slot it is, or nobody's for a refusal */
bool is_registration;
byte request;            /* the word beside the mailbox */
bool slot[4];            /* which slot a worker has makes no difference */
byte holder;             /* the lock word: a tgid while it is held */
byte gate;
byte place[4];

/* The world. A worker that has finished is dead too. */
bool dead[4], inside[4];
bool daemon_killed, impatient;
bool mailbox_upset;      /* by a restart or by impatience, after which a plain worker may go unserved */

#define has_slot(w) slot[w]
#define is_ahead(v, w) (place[v] && place[v] < place[w])
#define is_next(w) (!is_ahead(1, w) && !is_ahead(2, w) && !is_ahead(3, w))
#define living_inside(w) (inside[w] && !dead[w])
#define all_done (dead[1] && dead[2] && dead[3])
#define is_clean (!mailbox && !request && !holder && !gate && !slot[1] && !slot[2] && !slot[3])

ltl progress { <> [] (all_done && is_clean) }

inline take_a_turn() {
    atomic { inside[me] = true; assert(living_inside(1) + living_inside(2) + living_inside(3) == 1) }
    inside[me] = false
}

proctype Plain(byte me) {
    bool is_served;
    {
        atomic { mailbox == 0 -> mailbox = 1 }
        is_registration = true;
        asker = me;
        mailbox = 2;
        if
        :: mailbox == 3 ->
            atomic { is_served = (response == me); assert(is_served || mailbox_upset) }
            mailbox = 0;
            if
            :: is_served ->
                atomic { !holder -> holder = tgid(me) }
                take_a_turn();
                holder = 0
            :: else
            fi
        :: timeout && mailbox_upset
        fi;
        dead[me] = true
    } unless { d_step { dead[me] -> inside[me] = false; is_served = false } }
}

proctype Ticketed(byte me) {
    {
        atomic { !request -> request = me }
        atomic { has_slot(me) -> place[me] = 1 + (place[1] > place[2] -> place[1] : place[2]) }
        do
        :: atomic { is_next(me) && !gate && !holder -> gate = me }
            if
            :: atomic { !holder -> holder = tgid(me) } break
            :: else -> gate = 0
            fi
        od;
        place[me] = 0;
        take_a_turn();
        holder = 0;
        gate = 0;
        dead[me] = true
    } unless { d_step { dead[me] -> inside[me] = false } }
}

inline free_word(w) {
    atomic { holder = (holder == tgid(w) -> 0 : holder) }
}

inline take_back(w) {
#ifdef NO_LOCK_RECOVERY
    skip
#else
    if
#ifdef NO_GATES
    :: true -> free_word(w); atomic { gate = (gate == w -> 0 : gate) }
#else
    :: gate == w -> free_word(w); gate = 0
    :: !has_ticket(w) -> free_word(w)
    :: else
#endif
    fi
#endif
}

#ifdef SILENCE_IS_DEATH
#define is_gone(w) (has_slot(w) && (dead[w] || impatient))
#else
#define is_gone(w) (has_slot(w) && dead[w])
#endif

/* The daemon keeps nothing from one round to the next that it could not read from the segment. */
proctype Daemon() {
    byte worker;
end:
    do
    :: {
        if
        :: atomic { mailbox == 2 -> worker = (is_registration -> asker : 0) }
            slot[worker] = (worker != 0);
            response = worker;
            is_registration = false;
            atomic { mailbox = (mailbox == 2 -> 3 : mailbox) }
        :: atomic { request -> slot[request] = true }
            request = 0
        :: atomic {
                if
                :: is_gone(1) -> worker = 1
                :: is_gone(2) -> worker = 2
                :: is_gone(3) -> worker = 3
                fi;
                slot[worker] = false
            }
#ifndef NO_QUEUE_RECOVERY
            place[worker] = 0;
#endif
            take_back(worker)
#ifndef NO_MAILBOX_RECOVERY
        :: atomic { (mailbox == 1 || mailbox == 3) && timeout -> mailbox = 0 }
        :: atomic { (mailbox == 1 || mailbox == 3) && impatient -> mailbox = 0; impatient = false }
#endif
#if !defined(NO_RESTART_RECOVERY) && !defined(NO_LOCK_RECOVERY) && !defined(NO_QUEUE_RECOVERY)
        /* What no slot explains: a daemon was killed while it cleared up. */
        :: atomic { gate && !has_slot(gate) -> worker = gate } take_back(worker)
        :: atomic { holder > TICKETED && !has_slot(holder) && dead[holder] -> worker = holder } take_back(worker)
        :: atomic { place[1] && !has_slot(1) -> place[1] = 0 }
        :: atomic { place[2] && !has_slot(2) -> place[2] = 0 }
#endif
        fi
       } unless { atomic { daemon_killed -> daemon_killed = false } }
       worker = 0
    od
}

proctype Fate() {
    byte faults;
    do
    :: atomic {
            faults < FAULTS -> faults++;
            if
            :: !dead[1] -> dead[1] = true
            :: !dead[2] -> dead[2] = true
            :: !dead[3] -> dead[3] = true
            :: daemon_killed = true; mailbox_upset = true
            :: impatient = true; mailbox_upset = true
            fi
        }
    :: atomic { faults = 0; break }
    od
}

init {
    byte worker;
    atomic {
        for (worker : 1 .. 3) {
            if
            :: worker > WORKERS -> dead[worker] = true
            :: worker <= WORKERS && has_ticket(worker) -> run Ticketed(worker)
            :: else -> run Plain(worker)
            fi
        }
        run Daemon();
        run Fate()
    }
}
