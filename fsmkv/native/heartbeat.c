/* Heartbeats, given and watched without the GIL. Python could do neither a thousand times a second: a busy
 * interpreter would miss its beats, and an idle one would spend a few percent of a core on looking. */
#include "jobs.h"
#include "words.h"
#include "clock.h"

enum { MAX_PULSES = 128, FIRST_NAP_MICROSECONDS = 50 };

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
    HeartbeatSender *heart = argument;
    while (!heart->stopping && *heart->owner == heart->name) {
        *heart->beat = microseconds();
        futex_wait(&heart->stopping, 0, heart->period);
    }
    return NULL;
}

static PyObject *heart_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Words *words;
    Py_ssize_t beat, owner;
    unsigned long long name;
    double period;
    if (!PyArg_ParseTuple(arguments, "O!nnKd", words_type, &words, &beat, &owner, &name, &period)) return NULL;
    HeartbeatSender *heart = is_a_duration(period) ? (HeartbeatSender *)PyType_GenericAlloc(type, 0) : NULL;
    if (!heart) return NULL;
    heart->words = Py_NewRef((PyObject *)words);
    heart->name = name;
    heart->period = period;
    if ((heart->beat = words_find(words, beat, 8, true)) && (heart->owner = words_find(words, owner, 8, false))) {
        int error = start_thread(&heart->thread, "fsmkv-heart", keep_beating, heart);
        if (!error) {
            heart->process = getpid();
            return (PyObject *)heart;
        }
        raise_errno(error);
    }
    Py_DECREF(heart);
    return NULL;
}

static void stop_beating(HeartbeatSender *heart) {
    if (heart->process != getpid()) return;
    heart->process = 0;
    heart->stopping = 1;
    futex_wake(&heart->stopping);
    pthread_join(heart->thread, NULL);
}

static PyObject *heart_stop(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    stop_beating((HeartbeatSender *)self);
    Py_RETURN_NONE;
}

static void heart_dealloc(PyObject *self) {
    stop_beating((HeartbeatSender *)self);
    Py_DECREF(((HeartbeatSender *)self)->words);
    free_object(self);
}

static PyMethodDef heart_methods[] = {{"stop", heart_stop, METH_NOARGS, NULL}, {0}};

PyType_Spec heart_spec = {
    .name = "fsmkv.native.HeartbeatSender",
    .basicsize = sizeof(HeartbeatSender),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, heart_new},
                             {Py_tp_dealloc, heart_dealloc},
                             {Py_tp_methods, heart_methods},
                             {0}},
};

typedef struct {
    _Atomic uint64_t *word;
    uint64_t value, moved_at;
} Pulse;

typedef struct {
    PyObject_HEAD
    PyObject *words;
    _Atomic int32_t *bell;
    _Atomic uint64_t *watched, *beat;
    uint64_t period, timeout, nap;
    Py_ssize_t count;
    Pulse pulses[MAX_PULSES];
    char still[MAX_PULSES];
} HeartbeatMonitor;

/* Returns whether any pulse has stopped or resumed. */
static bool take_pulses(HeartbeatMonitor *lookout, uint64_t now) {
    bool changed = false;
    for (Py_ssize_t index = 0; index < lookout->count; index++) {
        Pulse *pulse = &lookout->pulses[index];
        uint64_t value = *pulse->word;
        if (value != pulse->value) *pulse = (Pulse){pulse->word, value, now};
        bool still = now - pulse->moved_at >= lookout->timeout;
        changed |= still != lookout->still[index];
        lookout->still[index] = still;
    }
    return changed;
}

static bool keep_looking(HeartbeatMonitor *lookout, uint64_t until, int32_t rings, uint64_t expected) {
    for (;;) {
        uint64_t now = *lookout->beat = microseconds();
        bool pulses_changed = take_pulses(lookout, now);
        /* One step of an exchange is soon followed by the next. */
        if (*lookout->watched != expected) lookout->nap = FIRST_NAP_MICROSECONDS;
        if (pulses_changed || *lookout->watched != expected || *lookout->bell != rings) return true;
        if (now >= until || futex_wait(lookout->bell, rings, (double)lookout->nap / 1e6) == EINTR) return false;
        lookout->nap = least(2 * lookout->nap, lookout->period);
    }
}

static PyObject *lookout_wait(PyObject *self, PyObject *arguments) {
    double seconds;
    int rings;
    unsigned long long expected;
    bool news;
    if (!PyArg_ParseTuple(arguments, "diK", &seconds, &rings, &expected) || !is_a_duration(seconds)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    news = keep_looking((HeartbeatMonitor *)self, microseconds() + (uint64_t)(seconds * 1e6), rings, expected);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(news);
}

static PyObject *lookout_still(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return PyBytes_FromStringAndSize(((HeartbeatMonitor *)self)->still, ((HeartbeatMonitor *)self)->count);
}

static bool find_pulses(HeartbeatMonitor *lookout, const Words *words, PyObject *offsets) {
    if (PyTuple_Size(offsets) > MAX_PULSES) return raise_value("too many pulses");
    for (; lookout->count < PyTuple_Size(offsets); lookout->count++) {
        Py_ssize_t offset = PyLong_AsSsize_t(PyTuple_GetItem(offsets, lookout->count));
        _Atomic uint64_t *word = PyErr_Occurred() ? NULL : words_find(words, offset, 8, false);
        if (!word) return false;
        lookout->pulses[lookout->count] = (Pulse){word, *word, microseconds()};
    }
    return true;
}

static PyObject *lookout_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    Words *words;
    Py_ssize_t bell, watched, beat;
    PyObject *pulses;
    double period, timeout;
    if (!PyArg_ParseTuple(arguments, "O!nnnO!dd", words_type, &words, &bell, &watched, &beat, &PyTuple_Type,
                          &pulses, &period, &timeout) ||
        !is_a_duration(period) || !is_a_duration(timeout))
        return NULL;
    HeartbeatMonitor *lookout = (HeartbeatMonitor *)PyType_GenericAlloc(type, 0);
    if (!lookout) return NULL;
    lookout->words = Py_NewRef((PyObject *)words);
    lookout->nap = lookout->period = (uint64_t)(period * 1e6);
    lookout->timeout = (uint64_t)(timeout * 1e6);
    if (!((lookout->bell = words_find(words, bell, 4, false)) &&
          (lookout->watched = words_find(words, watched, 8, false)) &&
          (lookout->beat = words_find(words, beat, 8, true)) && find_pulses(lookout, words, pulses)))
        Py_CLEAR(lookout);
    return (PyObject *)lookout;
}

static void lookout_dealloc(PyObject *self) {
    Py_DECREF(((HeartbeatMonitor *)self)->words);
    free_object(self);
}

static PyMethodDef lookout_methods[] = {
    {"wait", lookout_wait, METH_VARARGS, NULL}, {"still", lookout_still, METH_NOARGS, NULL}, {0}};

PyType_Spec lookout_spec = {
    .name = "fsmkv.native.HeartbeatMonitor",
    .basicsize = sizeof(HeartbeatMonitor),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, lookout_new},
                             {Py_tp_dealloc, lookout_dealloc},
                             {Py_tp_methods, lookout_methods},
                             {0}},
};
