/* A lock that is held for the length of one call. It is taken and released in C, so no exception can leak it. */
#include "glue.h"
#include "clock.h"
#include "condition.h"

typedef struct {
    PyObject_HEAD
    unsigned long owner; /* a thread, or 0 */
    Condition released;
} Mutex;

static PyObject *mutex_run(PyObject *self, PyObject *arguments) {
    Mutex *mutex = (Mutex *)self;
    unsigned long thread = PyThread_get_thread_ident();
    PyObject *function = PyTuple_GetItem(arguments, 0);
    if (!function) return NULL;
    if (mutex->owner == thread) return raise_value("this thread already holds the mutex");
    while (mutex->owner)
        if (!condition_wait(&mutex->released, monotonic_seconds() + A_LONG_WAIT_SECONDS)) return NULL;
    mutex->owner = thread;
    PyObject *rest = PyTuple_GetSlice(arguments, 1, PyTuple_Size(arguments));
    PyObject *result = rest ? PyObject_Call(function, rest, NULL) : NULL;
    mutex->owner = 0;
    condition_notify(&mutex->released);
    Py_XDECREF(rest);
    return result;
}

static PyObject *mutex_run_if_free(PyObject *self, PyObject *arguments) {
    return ((Mutex *)self)->owner ? Py_NewRef(Py_None) : mutex_run(self, arguments);
}

static PyObject *mutex_is_mine(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(((Mutex *)self)->owner == PyThread_get_thread_ident());
}

static PyMethodDef methods[] = {
    {"run", mutex_run, METH_VARARGS, NULL},
    {"run_if_free", mutex_run_if_free, METH_VARARGS, NULL},
    {"is_mine", mutex_is_mine, METH_NOARGS, NULL},
    {0},
};

PyType_Spec mutex_spec = {
    .name = "fsmkv.native.Mutex",
    .basicsize = sizeof(Mutex),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, free_object}, {Py_tp_methods, methods}, {0}},
};
