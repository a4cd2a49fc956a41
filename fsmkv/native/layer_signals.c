/* Delivers layer signals from a GPU stream's thread, which must neither take the GIL nor wait.
 *
 * Signals leave in the order in which they were issued, each once its callback has run. So the start of a step
 * cannot overtake the layers of the one before. When the queue is full, a thread of our own tries again. */
#include "jobs.h"
#include "words.h"

#include <sys/mman.h>
#include <sys/msg.h>

enum { RETRY_MICROSECONDS = 500, MAX_SIGNAL_BYTES = 8192 };

typedef _Atomic int32_t Word;
typedef int (*Launch)(void *stream, void (*callback)(void *), void *argument); /* as cuLaunchHostFunc */

typedef struct Signal {
    struct Signal *next;
    struct Backlog *backlog;
    bool is_due, is_void;
    size_t bytes;
    long type; /* with what follows, a System V message */
    int32_t text[]; /* for the words: a layer, and a step or -1 */
} Signal;

/* It outlives its Python object for as long as a stream or another thread can reach it. */
typedef struct Backlog {
    pthread_mutex_t lock;
    Signal *first, *last;
    Word *step, *layer;
    int queue, error;
    uint64_t delivered;
    bool is_closed, is_retrying;
    int waiters;
    Word wakeups; /* the futex on which they sleep */
} Backlog;

typedef struct {
    PyObject_HEAD
    Backlog *backlog;
    pid_t owner;
} SignalWriter;

/* Returns 0 or an errno. */
static int deliver(Backlog *backlog, Signal *signal) {
    if (backlog->queue >= 0) return msgsnd(backlog->queue, &signal->type, signal->bytes, IPC_NOWAIT) ? errno : 0;
    /* These release the layer's bytes to `read_pair` in `node/signals/words.py`, which relies on their order. */
    atomic_store(backlog->layer, signal->text[0]);
    if (signal->text[1] >= 0) atomic_store(backlog->step, signal->text[1]);
    futex_wake(backlog->layer);
    return 0;
}

/* Needs the lock. Those that it wakes look at the backlog once that is released. */
static void wake_waiters(Backlog *backlog) {
    if (!backlog->waiters) return;
    backlog->wakeups++;
    futex_wake(&backlog->wakeups);
}

/* Needs the lock. False if the queue is full. */
static bool deliver_those_due(Backlog *backlog) {
    for (Signal *signal; (signal = backlog->first) && signal->is_due; free(signal)) {
        if (!(backlog->is_closed || backlog->error || signal->is_void)) {
            int error = deliver(backlog, signal);
            if (error == EAGAIN) return false;
            backlog->error = error;
        }
        backlog->first = signal->next;
        backlog->delivered++;
        wake_waiters(backlog);
    }
    return true;
}

static void unlock_and_free_if_unused(Backlog *backlog) {
    bool is_unused = backlog->is_closed && !backlog->first && !backlog->is_retrying && !backlog->waiters;
    pthread_mutex_unlock(&backlog->lock);
    if (!is_unused) return;
    if (backlog->step) munmap((void *)backlog->step, sizeof(Word));
    if (backlog->layer) munmap((void *)backlog->layer, sizeof(Word));
    free(backlog);
}

static void *retry(void *argument) {
    Backlog *backlog = argument;
    for (;;) {
        usleep(RETRY_MICROSECONDS);
        pthread_mutex_lock(&backlog->lock);
        if (deliver_those_due(backlog)) break;
        pthread_mutex_unlock(&backlog->lock);
    }
    backlog->is_retrying = false;
    unlock_and_free_if_unused(backlog);
    return NULL;
}

static void mark_due(Signal *signal, bool is_void) {
    Backlog *backlog = signal->backlog;
    pthread_t thread;
    pthread_mutex_lock(&backlog->lock);
    signal->is_due = true;
    signal->is_void = is_void;
    if (!deliver_those_due(backlog) && !backlog->is_retrying) {
        backlog->error = start_thread(&thread, "fsmkv-signals", retry, backlog);
        backlog->is_retrying = !backlog->error && !pthread_detach(thread);
        if (backlog->error) wake_waiters(backlog);
    }
    unlock_and_free_if_unused(backlog);
}

static void on_stream(void *signal) { mark_due(signal, false); }

static Backlog *open_backlog(PyObject *self) {
    SignalWriter *writer = (SignalWriter *)self;
    if (writer->backlog && writer->owner == getpid()) return writer->backlog;
    return (Backlog *)raise_value("the writer is closed");
}

static PyObject *writer_issue(PyObject *self, PyObject *arguments) {
    const char *text;
    Py_ssize_t bytes;
    unsigned long long launch, stream;
    if (!PyArg_ParseTuple(arguments, "y#KK", &text, &bytes, &launch, &stream)) return NULL;
    Backlog *backlog = open_backlog(self);
    if (!backlog) return NULL;
    if (bytes < 2 * (Py_ssize_t)sizeof(int32_t) || bytes > MAX_SIGNAL_BYTES)
        return raise_value("a signal is too short or too long");
    Signal *signal = malloc(sizeof(Signal) + (size_t)bytes);
    if (!signal) return PyErr_NoMemory();
    *signal = (Signal){.backlog = backlog, .bytes = (size_t)bytes, .type = 1};
    memcpy(signal->text, text, (size_t)bytes);

    pthread_mutex_lock(&backlog->lock);
    *(backlog->first ? &backlog->last->next : &backlog->first) = signal;
    backlog->last = signal;
    pthread_mutex_unlock(&backlog->lock);

    int refusal = 0;
    if (launch) {
        Py_BEGIN_ALLOW_THREADS
        refusal = ((Launch)(uintptr_t)launch)((void *)(uintptr_t)stream, on_stream, signal);
        Py_END_ALLOW_THREADS
    }
    if (refusal || !launch) mark_due(signal, refusal != 0);
    return PyLong_FromLong(refusal);
}

static PyObject *writer_delivered(PyObject *self, PyObject *Py_UNUSED(none)) {
    Backlog *backlog = open_backlog(self);
    if (!backlog) return NULL;
    pthread_mutex_lock(&backlog->lock);
    unsigned long long delivered = backlog->delivered;
    int error = backlog->error;
    pthread_mutex_unlock(&backlog->lock);
    return error ? raise_errno(error) : PyLong_FromUnsignedLongLong(delivered);
}

static PyObject *writer_wait(PyObject *self, PyObject *arguments) {
    unsigned long long delivered;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "Kd", &delivered, &seconds)) return NULL;
    if (!(seconds >= 0)) return raise_value("the timeout is negative or not a number");
    Backlog *backlog = open_backlog(self);
    if (!backlog) return NULL;
    pthread_mutex_lock(&backlog->lock);
    bool must_wait = backlog->delivered == delivered && !backlog->error;
    int32_t wakeups = backlog->wakeups;
    backlog->waiters++;
    pthread_mutex_unlock(&backlog->lock);
    Py_BEGIN_ALLOW_THREADS
    if (must_wait) futex_wait(&backlog->wakeups, wakeups, seconds);
    pthread_mutex_lock(&backlog->lock);
    backlog->waiters--;
    unlock_and_free_if_unused(backlog);
    Py_END_ALLOW_THREADS
    return PyErr_CheckSignals() ? NULL : Py_NewRef(Py_None);
}

static void close_backlog(SignalWriter *writer) {
    Backlog *backlog = writer->backlog;
    writer->backlog = NULL;
    /* A forked child may have the lock, and no thread to release it. */
    if (!backlog || writer->owner != getpid()) return;
    pthread_mutex_lock(&backlog->lock);
    backlog->is_closed = true;
    wake_waiters(backlog);
    deliver_those_due(backlog);
    unlock_and_free_if_unused(backlog);
}

static PyObject *writer_close(PyObject *self, PyObject *Py_UNUSED(none)) {
    close_backlog((SignalWriter *)self);
    Py_RETURN_NONE;
}

static Word *map_word(int descriptor) {
    void *word = mmap(NULL, sizeof(Word), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return word == MAP_FAILED ? NULL : word;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"queue", "step", "layer", NULL};
    int queue = -1, step = -1, layer = -1;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$iii", names, &queue, &step, &layer)) return NULL;
    SignalWriter *writer = (SignalWriter *)PyType_GenericAlloc(type, 0);
    if (!writer) return NULL;
    writer->owner = getpid();
    Backlog *backlog = writer->backlog = malloc(sizeof(Backlog));
    if (backlog) *backlog = (Backlog){.lock = PTHREAD_MUTEX_INITIALIZER, .queue = queue};
    if (backlog && (queue >= 0 || ((backlog->step = map_word(step)) && (backlog->layer = map_word(layer)))))
        return (PyObject *)writer;
    int error = errno;
    Py_DECREF(writer);
    return raise_errno(error);
}

static void writer_dealloc(PyObject *self) {
    close_backlog((SignalWriter *)self);
    free_object(self);
}

static PyMethodDef methods[] = {
    {"issue", writer_issue, METH_VARARGS, NULL},
    {"delivered", writer_delivered, METH_NOARGS, NULL},
    {"wait", writer_wait, METH_VARARGS, NULL},
    {"close", writer_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec signal_writer_spec = {
    .name = "fsmkv.native.SignalWriter",
    .basicsize = sizeof(SignalWriter),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, writer_new},
                             {Py_tp_dealloc, writer_dealloc},
                             {Py_tp_methods, methods},
                             {0}},
};
