/* Delivers layer signals from a GPU stream's thread, which must neither take the GIL nor wait.
 *
 * Signals leave in the order in which they were issued, each once its callback has run. So the start of a step
 * cannot overtake the layers of the one before. When the queue is full, a thread of our own tries again. */
#include "jobs.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/syscall.h>

enum { RETRY_MICROSECONDS = 500, MAX_SIGNAL_BYTES = 8192 };

typedef _Atomic int32_t Word;
typedef int (*Launch)(void *stream, void (*callback)(void *), void *argument); /* as cuLaunchHostFunc */

typedef struct Signal {
    struct Signal *next;
    struct Line *line;
    bool is_due, is_void;
    size_t bytes;
    long type; /* with what follows, a System V message */
    int32_t text[]; /* for the words: a layer, and a step or -1 */
} Signal;

/* It outlives its Python object for as long as a stream or the retrying thread can reach it. */
typedef struct Line {
    pthread_mutex_t lock;
    Signal *first, *last;
    Word *step, *layer;
    int queue, error;
    uint64_t delivered;
    bool is_closed, is_retrying;
} Line;

typedef struct {
    PyObject_HEAD
    Line *line;
    pid_t owner;
} Outlet;

/* Returns 0 or an errno. */
static int deliver(Line *line, Signal *signal) {
    if (line->queue >= 0) return msgsnd(line->queue, &signal->type, signal->bytes, IPC_NOWAIT) ? errno : 0;
    atomic_store(line->layer, signal->text[0]);
    if (signal->text[1] >= 0) atomic_store(line->step, signal->text[1]);
    syscall(SYS_futex, line->layer, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    return 0;
}

/* Needs the lock. False if the queue is full. */
static bool deliver_those_due(Line *line) {
    for (Signal *signal; (signal = line->first) && signal->is_due; free(signal)) {
        if (!(line->is_closed || line->error || signal->is_void)) {
            int error = deliver(line, signal);
            if (error == EAGAIN) return false;
            line->error = error;
        }
        line->first = signal->next;
        line->delivered++;
    }
    return true;
}

static void unlock_and_free_if_unused(Line *line) {
    bool is_unused = line->is_closed && !line->first && !line->is_retrying;
    pthread_mutex_unlock(&line->lock);
    if (!is_unused) return;
    if (line->step) munmap((void *)line->step, sizeof(Word));
    if (line->layer) munmap((void *)line->layer, sizeof(Word));
    free(line);
}

static void *retry(void *argument) {
    Line *line = argument;
    for (;;) {
        usleep(RETRY_MICROSECONDS);
        pthread_mutex_lock(&line->lock);
        if (deliver_those_due(line)) break;
        pthread_mutex_unlock(&line->lock);
    }
    line->is_retrying = false;
    unlock_and_free_if_unused(line);
    return NULL;
}

static void settle(Signal *signal, bool is_void) {
    Line *line = signal->line;
    pthread_t thread;
    pthread_mutex_lock(&line->lock);
    signal->is_due = true;
    signal->is_void = is_void;
    if (!deliver_those_due(line) && !line->is_retrying) {
        line->error = start_thread(&thread, "fsmkv-signals", retry, line);
        line->is_retrying = !line->error && !pthread_detach(thread);
    }
    unlock_and_free_if_unused(line);
}

static void on_stream(void *signal) { settle(signal, false); }

static Line *open_line(PyObject *self) {
    Outlet *outlet = (Outlet *)self;
    if (outlet->line && outlet->owner == getpid()) return outlet->line;
    return (Line *)raise_value("the outlet is closed");
}

static PyObject *outlet_issue(PyObject *self, PyObject *arguments) {
    const char *text;
    Py_ssize_t bytes;
    unsigned long long launch, stream;
    if (!PyArg_ParseTuple(arguments, "y#KK", &text, &bytes, &launch, &stream)) return NULL;
    Line *line = open_line(self);
    if (!line) return NULL;
    if (bytes < 2 * (Py_ssize_t)sizeof(int32_t) || bytes > MAX_SIGNAL_BYTES)
        return raise_value("a signal is too short or too long");
    Signal *signal = malloc(sizeof(Signal) + (size_t)bytes);
    if (!signal) return PyErr_NoMemory();
    *signal = (Signal){.line = line, .bytes = (size_t)bytes, .type = 1};
    memcpy(signal->text, text, (size_t)bytes);

    pthread_mutex_lock(&line->lock);
    *(line->first ? &line->last->next : &line->first) = signal;
    line->last = signal;
    pthread_mutex_unlock(&line->lock);

    int refusal = 0;
    if (launch) {
        Py_BEGIN_ALLOW_THREADS
        refusal = ((Launch)(uintptr_t)launch)((void *)(uintptr_t)stream, on_stream, signal);
        Py_END_ALLOW_THREADS
    }
    if (refusal || !launch) settle(signal, refusal != 0);
    return PyLong_FromLong(refusal);
}

static PyObject *outlet_delivered(PyObject *self, PyObject *Py_UNUSED(none)) {
    Line *line = open_line(self);
    if (!line) return NULL;
    pthread_mutex_lock(&line->lock);
    unsigned long long delivered = line->delivered;
    int error = line->error;
    pthread_mutex_unlock(&line->lock);
    return error ? raise_errno(error) : PyLong_FromUnsignedLongLong(delivered);
}

static void close_line(Outlet *outlet) {
    Line *line = outlet->line;
    outlet->line = NULL;
    if (!line || outlet->owner != getpid()) return; /* a forked child may have the lock, and no thread to free it */
    pthread_mutex_lock(&line->lock);
    line->is_closed = true;
    deliver_those_due(line);
    unlock_and_free_if_unused(line);
}

static PyObject *outlet_close(PyObject *self, PyObject *Py_UNUSED(none)) {
    close_line((Outlet *)self);
    Py_RETURN_NONE;
}

static Word *map_word(int descriptor) {
    void *word = mmap(NULL, sizeof(Word), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    return word == MAP_FAILED ? NULL : word;
}

static PyObject *outlet_new(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"queue", "step", "layer", NULL};
    int queue = -1, step = -1, layer = -1;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$iii", names, &queue, &step, &layer)) return NULL;
    Outlet *outlet = (Outlet *)PyType_GenericAlloc(type, 0);
    if (!outlet) return NULL;
    outlet->owner = getpid();
    Line *line = outlet->line = malloc(sizeof(Line));
    if (line) *line = (Line){.lock = PTHREAD_MUTEX_INITIALIZER, .queue = queue};
    if (line && (queue >= 0 || ((line->step = map_word(step)) && (line->layer = map_word(layer)))))
        return (PyObject *)outlet;
    int error = errno;
    Py_DECREF(outlet);
    return raise_errno(error);
}

static void outlet_dealloc(PyObject *self) {
    close_line((Outlet *)self);
    free_object(self);
}

static PyMethodDef methods[] = {
    {"issue", outlet_issue, METH_VARARGS, NULL},
    {"delivered", outlet_delivered, METH_NOARGS, NULL},
    {"close", outlet_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec outlet_spec = {
    .name = "fsmkv.native.Outlet",
    .basicsize = sizeof(Outlet),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, outlet_new},
                             {Py_tp_dealloc, outlet_dealloc},
                             {Py_tp_methods, methods},
                             {0}},
};
