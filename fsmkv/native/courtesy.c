#include "courtesy.h"

#include <sched.h>
#include <time.h>

static const double CREDIT_SECONDS = 0.02;
static _Atomic double answer_due_until;

double monotonic_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

void expect_an_answer_within(double seconds) { answer_due_until = monotonic_seconds() + seconds; }

/* Work that never sleeps would take the core at every yield. So a thread gives at most twice the time that it gets. */
void give_way(void) {
    static _Thread_local double even_at;
    double before = monotonic_seconds();
    if (before >= answer_due_until || even_at > before + CREDIT_SECONDS) return;
    sched_yield();
    even_at = (even_at > before ? even_at : before) + 1.5 * (monotonic_seconds() - before);
}
