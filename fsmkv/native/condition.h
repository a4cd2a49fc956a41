/* A condition variable whose lock is the GIL, on which a caller sleeps and can still be interrupted. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { A_LONG_WAIT_SECONDS = 3600 }; /* for a loop that has no deadline */

typedef struct {
    _Atomic uint32_t changes;
    int sleepers;
    int attendant; /* one more than the eventfd that wakes a sleeper who is in `ppoll`, or 0 */
} Condition;

/* Lets go of the GIL until a notification or the deadline, or less long. False if a signal's handler has raised. */
bool condition_wait(Condition *condition, double deadline);
void condition_notify(Condition *condition);

/* A sleeper that is woken while the notifier has the GIL only goes to sleep again, on the GIL. So a thread that
 * often lets go of it may defer its wake-ups, and send them each time that it has done so. */
void defer_wake_ups(bool defers);
void send_wake_ups(void);

extern double seconds_for_the_gil; /* that the latest wait spent in getting it back */

/* For how long this thread may sleep before it looks for signals again. */
double seconds_to_sleep(double deadline);
