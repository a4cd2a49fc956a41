/* Heartbeats, sent and monitored without the GIL. Python could do neither a thousand times a second: a busy
 * interpreter would miss its beats, and an idle one would spend a few percent of a core on looking. */
#include "jobs.h"
#include "words.h"
#include "clock.h"

enum { MAX_SAMPLES = 128, FIRST_INTERVAL_MICROSECONDS = 50 };

static bool is_a_duration(double seconds) {
    return (seconds >= 0 && seconds <= 3600) || raise_value("a duration must be from 0 to 3,600 seconds");
}

typedef struct {
    PyObject_HEAD
    PyObject *words;
    _Atomic uint64_t *beat, *owner;
    uint64_t name;
    double period;
    _Atomic int32_t stopping;
    pid_t process; /* in which the thread runs; 0 if there is none */
    pthread_t thread;
} HeartbeatSender;

static void *keep_beating(void *argument) {
    HeartbeatSender *sender = argument;
    while (!sender->stopping && *sender->owner == sender->name) {
        *sender->beat = microseconds();
        futex_wait(&sender->stopping, 0, sender->period);
    }
    return NULL;
}

static PyObject *sender_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Words *words;
    Py_ssize_t beat, owner;
    unsigned long long name;
    double period;
    if (!PyArg_ParseTuple(arguments, "O!nnKd", words_type, &words, &beat, &owner, &name, &period)) return NULL;
    HeartbeatSender *sender = is_a_duration(period) ? (HeartbeatSender *)PyType_GenericAlloc(type, 0) : NULL;
    if (!sender) return NULL;
    sender->words = Py_NewRef((PyObject *)words);
    sender->name = name;
    sender->period = period;
    if ((sender->beat = words_find(words, beat, 8, true)) && (sender->owner = words_find(words, owner, 8, false))) {
        int error = start_thread(&sender->thread, "fsmkv-heartbeat", keep_beating, sender);
        if (!error) {
            sender->process = getpid();
            return (PyObject *)sender;
        }
        raise_errno(error);
    }
    Py_DECREF(sender);
    return NULL;
}

static void stop_beating(HeartbeatSender *sender) {
    if (sender->process != getpid()) return;
    sender->process = 0;
    sender->stopping = 1;
    futex_wake(&sender->stopping);
    pthread_join(sender->thread, NULL);
}

static PyObject *sender_stop(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    stop_beating((HeartbeatSender *)self);
    Py_RETURN_NONE;
}

static void sender_dealloc(PyObject *self) {
    stop_beating((HeartbeatSender *)self);
    Py_DECREF(((HeartbeatSender *)self)->words);
    free_object(self);
}

static PyMethodDef sender_methods[] = {{"stop", sender_stop, METH_NOARGS, NULL}, {0}};

PyType_Spec heartbeat_sender_spec = {
    .name = "fsmkv.native.HeartbeatSender",
    .basicsize = sizeof(HeartbeatSender),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, sender_new},
                             {Py_tp_dealloc, sender_dealloc},
                             {Py_tp_methods, sender_methods},
                             {0}},
};

typedef struct {
    _Atomic uint64_t *word;
    uint64_t value, moved_at;
} Sample;

typedef struct {
    PyObject_HEAD
    PyObject *words;
    _Atomic int32_t *doorbell;
    _Atomic uint64_t *watched, *beat;
    uint64_t period, timeout, interval;
    Py_ssize_t count;
    Sample samples[MAX_SAMPLES];
    char unchanged[MAX_SAMPLES];
} HeartbeatMonitor;

/* Returns whether any word has stopped or resumed. */
static bool take_samples(HeartbeatMonitor *monitor, uint64_t now) {
    bool changed = false;
    for (Py_ssize_t index = 0; index < monitor->count; index++) {
        Sample *sample = &monitor->samples[index];
        uint64_t value = *sample->word;
        if (value != sample->value) *sample = (Sample){sample->word, value, now};
        bool unchanged = now - sample->moved_at >= monitor->timeout;
        changed |= unchanged != monitor->unchanged[index];
        monitor->unchanged[index] = unchanged;
    }
    return changed;
}

static bool keep_sampling(HeartbeatMonitor *monitor, uint64_t until, int32_t rings, uint64_t expected) {
    for (;;) {
        uint64_t now = microseconds();
        *monitor->beat = now;
        bool samples_changed = take_samples(monitor, now);
        /* One step of an exchange is soon followed by the next. */
        if (*monitor->watched != expected) monitor->interval = FIRST_INTERVAL_MICROSECONDS;
        if (samples_changed || *monitor->watched != expected || *monitor->doorbell != rings) return true;
        if (now >= until) return false;
        if (futex_wait(monitor->doorbell, rings, (double)monitor->interval / 1e6) == EINTR) return false;
        monitor->interval = least(2 * monitor->interval, monitor->period);
    }
}

static PyObject *monitor_wait(PyObject *self, PyObject *arguments) {
    double seconds;
    int rings;
    unsigned long long expected;
    bool has_changed;
    if (!PyArg_ParseTuple(arguments, "diK", &seconds, &rings, &expected) || !is_a_duration(seconds)) return NULL;
    uint64_t until = microseconds() + (uint64_t)(seconds * 1e6);
    Py_BEGIN_ALLOW_THREADS
    has_changed = keep_sampling((HeartbeatMonitor *)self, until, rings, expected);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(has_changed);
}

static PyObject *monitor_unchanged(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBytes_FromStringAndSize(((HeartbeatMonitor *)self)->unchanged, ((HeartbeatMonitor *)self)->count);
}

static bool find_words(HeartbeatMonitor *monitor, const Words *words, PyObject *offsets) {
    if (PyTuple_Size(offsets) > MAX_SAMPLES) return raise_value("too many words to monitor");
    for (; monitor->count < PyTuple_Size(offsets); monitor->count++) {
        Py_ssize_t offset = PyLong_AsSsize_t(PyTuple_GetItem(offsets, monitor->count));
        _Atomic uint64_t *word = PyErr_Occurred() ? NULL : words_find(words, offset, 8, false);
        if (!word) return false;
        monitor->samples[monitor->count] = (Sample){word, *word, microseconds()};
    }
    return true;
}

static PyObject *monitor_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Words *words;
    Py_ssize_t doorbell, watched, beat;
    PyObject *offsets;
    double period, timeout;
    if (!PyArg_ParseTuple(arguments, "O!nnnO!dd", words_type, &words, &doorbell, &watched, &beat, &PyTuple_Type,
                          &offsets, &period, &timeout) ||
        !is_a_duration(period) || !is_a_duration(timeout))
        return NULL;
    HeartbeatMonitor *monitor = (HeartbeatMonitor *)PyType_GenericAlloc(type, 0);
    if (!monitor) return NULL;
    monitor->words = Py_NewRef((PyObject *)words);
    monitor->interval = monitor->period = (uint64_t)(period * 1e6);
    monitor->timeout = (uint64_t)(timeout * 1e6);
    if (!((monitor->doorbell = words_find(words, doorbell, 4, false)) &&
          (monitor->watched = words_find(words, watched, 8, false)) &&
          (monitor->beat = words_find(words, beat, 8, true)) && find_words(monitor, words, offsets)))
        Py_CLEAR(monitor);
    return (PyObject *)monitor;
}

static void monitor_dealloc(PyObject *self) {
    Py_DECREF(((HeartbeatMonitor *)self)->words);
    free_object(self);
}

static PyMethodDef monitor_methods[] = {
    {"wait", monitor_wait, METH_VARARGS, NULL}, {"unchanged", monitor_unchanged, METH_NOARGS, NULL}, {0}};

PyType_Spec heartbeat_monitor_spec = {
    .name = "fsmkv.native.HeartbeatMonitor",
    .basicsize = sizeof(HeartbeatMonitor),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, monitor_new},
                             {Py_tp_dealloc, monitor_dealloc},
                             {Py_tp_methods, monitor_methods},
                             {0}},
};
