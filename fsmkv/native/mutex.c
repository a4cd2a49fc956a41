/* The lock over an engine's core. It is held for the length of one call, which no signal's handler interrupts. */
#include "deferral.h"
#include "clock.h"
#include "condition.h"

/* For which a newcomer lets those go first who were waiting, and have yet to get the GIL. */
static const double RIGHT_OF_WAY_SECONDS = 0.01;

typedef struct {
    PyObject_HEAD
    unsigned long owner; /* a thread, or 0 */
    Condition released;
    PyObject *error, *message;
} Mutex;

/* Handlers are deferred by now, so no wait here can fail, and none lasts longer than another thread's call. */
static bool acquire(void *self) {
    Mutex *mutex = self;
    if (!mutex->owner && mutex->released.sleepers &&
        !condition_wait(&mutex->released, monotonic_seconds() + RIGHT_OF_WAY_SECONDS))
        return false;
    while (mutex->owner)
        if (!condition_wait(&mutex->released, monotonic_seconds() + A_LONG_WAIT_SECONDS)) return false;
    mutex->owner = PyThread_get_thread_ident();
    return true;
}

static void release(void *self) {
    ((Mutex *)self)->owner = 0;
    condition_notify(&((Mutex *)self)->released);
}

bool mutex_is_held_here(PyObject *self) { return ((Mutex *)self)->owner == PyThread_get_thread_ident(); }

PyObject *mutex_run(PyObject *self, PyObject *arguments) {
    if (!mutex_is_held_here(self)) return call_uninterrupted(arguments, acquire, release, self);
    PyErr_SetObject(((Mutex *)self)->error, ((Mutex *)self)->message);
    return NULL;
}

static PyObject *mutex_is_mine(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(mutex_is_held_here(self));
}

static PyObject *mutex_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *error, *message;
    if (!PyArg_ParseTuple(arguments, "OU", &error, &message)) return NULL;
    Mutex *mutex = (Mutex *)PyType_GenericAlloc(type, 0);
    if (mutex) mutex->error = Py_NewRef(error), mutex->message = Py_NewRef(message);
    return (PyObject *)mutex;
}

static void mutex_dealloc(PyObject *self) {
    Py_DECREF(((Mutex *)self)->error);
    Py_DECREF(((Mutex *)self)->message);
    free_object(self);
}

static PyMethodDef methods[] = {
    {"run", mutex_run, METH_VARARGS, NULL},
    {"is_mine", mutex_is_mine, METH_NOARGS, NULL},
    {0},
};

PyType_Spec mutex_spec = {
    .name = "fsmkv.native.Mutex",
    .basicsize = sizeof(Mutex),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, mutex_new}, {Py_tp_dealloc, mutex_dealloc}, {Py_tp_methods, methods}, {0}},
};
