#include "guard.h"
#include "kernel.h"

#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdatomic.h>

/* Where a thread goes on a fault. It is no thread-local variable, since the first use of one may allocate. */
static pthread_key_t rescue;
static atomic_bool is_catching;
static struct sigaction displaced_segv, displaced_bus;

static void pass_on(int number, siginfo_t *info, void *context) {
    const struct sigaction *theirs = number == SIGSEGV ? &displaced_segv : &displaced_bus;
    if (theirs->sa_handler == SIG_DFL || theirs->sa_handler == SIG_IGN) {
        sigaction(number, theirs, NULL);
        if (info->si_code <= 0) raise(number); /* a true fault comes again by itself */
    } else if (theirs->sa_flags & SA_SIGINFO) {
        theirs->sa_sigaction(number, info, context);
    } else {
        theirs->sa_handler(number);
    }
}

/* A handler that was installed later, such as Python's faulthandler, hands a fault on by raising it. */
static void on_fault(int number, siginfo_t *info, void *context) {
    sigjmp_buf *way_out = pthread_getspecific(rescue);
    if (!way_out || info->si_code == SI_USER) {
        pass_on(number, info, context);
        return;
    }
    /* As a return would. For `sigsetjmp` to save the mask would take a system call at every copy. */
    pthread_sigmask(SIG_SETMASK, &((ucontext_t *)context)->uc_sigmask, NULL);
    siglongjmp(*way_out, 1);
}

/* Again only if no handler is left, as after `faulthandler.disable()`. Another might pass faults back here. */
static void install(int number, struct sigaction *displaced) {
    struct sigaction present, ours = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK};
    sigaction(number, NULL, &present);
    if (!is_catching || present.sa_handler == SIG_DFL) sigaction(number, &ours, displaced);
}

PyObject *catch_faults(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    int error = is_catching ? 0 : pthread_key_create(&rescue, NULL);
    if (error) return raise_errno(error);
    install(SIGSEGV, &displaced_segv);
    install(SIGBUS, &displaced_bus);
    is_catching = true;
    return Py_NewRef(Py_None);
}

/* A copy has cursors, a sum has pieces, and either may have a CRC to extend. */
typedef struct {
    Cursor *to, *from;
    const struct iovec *pieces;
    uint64_t skipped, bytes;
    bool uncached;
    uint32_t *crc;
} Work;

/* Beside `sigsetjmp`, a compiler would keep the loops' variables out of registers. */
__attribute__((noinline)) static void perform(const Work *work) {
    if (work->pieces)
        *work->crc = sum_along(*work->crc, work->pieces, work->skipped, work->bytes);
    else if (work->crc)
        *work->crc = unpack_along(*work->crc, work->to, work->from, work->bytes, work->uncached);
    else
        copy_along(work->to, work->from, work->bytes, work->uncached);
}

static bool attempt(const Work *work) {
    sigjmp_buf way_out;
    if (!is_catching) {
        perform(work);
        return true;
    }
    if (sigsetjmp(way_out, 0)) {
        pthread_setspecific(rescue, NULL);
        finish_copying(work->uncached);
        return false;
    }
    pthread_setspecific(rescue, &way_out);
    perform(work);
    pthread_setspecific(rescue, NULL);
    return true;
}

bool guarded_copy(Cursor *to, Cursor *from, uint64_t bytes, bool uncached) {
    return attempt(&(Work){.from = from, .to = to, .bytes = bytes, .uncached = uncached});
}

bool guarded_unpack(Cursor *to, char *buffer, uint64_t bytes, bool uncached, uint32_t *crc) {
    Cursor from = cursor_on(buffer);
    return attempt(&(Work){.from = &from, .to = to, .bytes = bytes, .uncached = uncached, .crc = crc});
}

bool guarded_sum(const struct iovec *pieces, uint64_t skipped, uint64_t bytes, uint32_t *crc) {
    return attempt(&(Work){.pieces = pieces, .skipped = skipped, .bytes = bytes, .crc = crc});
}
