#include "glue.h"
#include "clock.h"
#include "condition.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

enum { MAX_DEFERRED_WAKE_UPS = 16 };

/* A signal that another thread took, or that came just before the sleep, does not wake the main thread. */
static const double SECONDS_BETWEEN_SIGNAL_CHECKS = 0.1;

double seconds_for_the_gil;

static _Thread_local struct {
    bool is_on;
    int count;
    void *words[MAX_DEFERRED_WAKE_UPS]; /* The kernel only compares them, so one may have been freed. */
} deferred;

static void wake(void *word) { syscall(SYS_futex, word, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0); }

void defer_wake_ups(bool defers) { deferred.is_on = defers; }

void send_wake_ups(void) {
    while (deferred.count) wake(deferred.words[--deferred.count]);
}

void condition_notify(Condition *condition) {
    condition->changes++;
    if (condition->attendant) eventfd_write(condition->attendant - 1, 1);
    if (!condition->sleepers) return;
    if (deferred.is_on && deferred.count < MAX_DEFERRED_WAKE_UPS)
        deferred.words[deferred.count++] = (void *)&condition->changes;
    else
        wake((void *)&condition->changes);
}

double seconds_to_sleep(double deadline) {
    double left = deadline - monotonic_seconds();
    return left > SECONDS_BETWEEN_SIGNAL_CHECKS && syscall(SYS_gettid) == getpid() ? SECONDS_BETWEEN_SIGNAL_CHECKS : left;
}

bool condition_wait(Condition *condition, double deadline) {
    uint32_t seen = condition->changes;
    if (PyErr_CheckSignals()) return false;
    condition->sleepers++;
    PyThreadState *thread = PyEval_SaveThread();
    send_wake_ups();
    double left = seconds_to_sleep(deadline);
    if (left > 0) {
        struct timespec timeout = as_timespec(left);
        syscall(SYS_futex, &condition->changes, FUTEX_WAIT_PRIVATE, seen, &timeout, NULL, 0);
    }
    double woken = monotonic_seconds();
    PyEval_RestoreThread(thread);
    seconds_for_the_gil = monotonic_seconds() - woken;
    condition->sleepers--;
    return !PyErr_CheckSignals();
}
