#include "yield_policy.h"
#include "clock.h"

#include <sched.h>

static const double CREDIT_SECONDS = 0.02;
static _Atomic double answer_due_until;

void expect_an_answer_within(double seconds) { answer_due_until = monotonic_seconds() + seconds; }

/* Work that never sleeps would take the core at every yield. So a thread gives at most twice the time that it gets. */
void give_way(void) {
    static _Thread_local double even_at;
    double before = monotonic_seconds();
    if (before >= answer_due_until || even_at > before + CREDIT_SECONDS) return;
    sched_yield();
    even_at = (even_at > before ? even_at : before) + 1.5 * (monotonic_seconds() - before);
}

/* A yield that lasts long gave the core to other work, which a sleeping thread would have preempted. */
bool spin_once(double until) {
    static const double CROWDED_YIELD_SECONDS = 0.001, CROWDED_FOR_SECONDS = 0.1;
    static _Thread_local double crowded_until;
    double before = monotonic_seconds();
    if (before >= until || before < crowded_until) return false;
    sched_yield();
    if (monotonic_seconds() - before > CROWDED_YIELD_SECONDS) crowded_until = before + CROWDED_FOR_SECONDS;
    return true;
}
