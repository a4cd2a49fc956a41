#include "glue.h"
#include "shield.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

enum { SIGNALS = 4 };

static const int numbers[SIGNALS] = {SIGINT, SIGTERM, SIGHUP, SIGALRM};
static struct sigaction displaced[SIGNALS];
static atomic_uint covered, held; /* a bit for each signal's number */

static void send_again(unsigned bits) {
    for (int index = 0; index < SIGNALS; index++)
        if (bits >> numbers[index] & 1) kill(getpid(), numbers[index]);
}

static void hold_back(int number) {
    int error = errno;
    held |= 1u << number;
    /* On another thread, this may run just as the shield comes down. */
    if (!covered) send_again(atomic_exchange(&held, 0));
    errno = error;
}

/* One that was installed meanwhile, as by the handler of another signal, stays. */
static void restore_handlers(void) {
    for (int index = 0; index < SIGNALS; index++) {
        struct sigaction found;
        if (!(covered >> numbers[index] & 1) || sigaction(numbers[index], &displaced[index], &found)) continue;
        if (found.sa_handler != hold_back) sigaction(numbers[index], &found, NULL);
    }
    covered = 0;
}

static void forget_in_child(void) {
    restore_handlers();
    held = 0;
}

static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_in_child); }

void shield_raise(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_forks);
    if (covered) return;
    for (int index = 0; index < SIGNALS; index++) {
        struct sigaction *theirs = &displaced[index];
        if (sigaction(numbers[index], NULL, theirs) || theirs->sa_handler == SIG_DFL || theirs->sa_handler == SIG_IGN)
            continue;
        covered |= 1u << numbers[index];
        struct sigaction ours = {.sa_handler = hold_back, .sa_flags = theirs->sa_flags & (SA_RESTART | SA_ONSTACK)};
        sigaction(numbers[index], &ours, NULL);
    }
}

bool shield_was_hit(void) { return held; }

void shield_lower(void) {
    restore_handlers();
    send_again(atomic_exchange(&held, 0));
}
