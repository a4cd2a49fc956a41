#include "deferral.h"

#include <pthread.h>
#include <signal.h>

static PyObject *get_handler, *set_handler, *noter, *numbers[NSIG];
static PyCFunction get_directly; /* It is called for every signal, and so not by the long way. */
static PyObject *signals;
static struct sigaction pythons; /* what Python installs, once that has been seen */
static unsigned long main_thread;

/* These are the main thread's. */
static bool is_deferring;
static PyObject *handlers[NSIG]; /* that have been replaced */
static struct sigaction actions[NSIG];
static bool has_come[NSIG];

/* Another thread may fork meanwhile. Its child has the noter for good, which therefore passes signals on. */
static void note_fork(void) {
    if (main_thread == PyThread_get_thread_ident()) return;
    main_thread = PyThread_get_thread_ident();
    is_deferring = false;
}

static PyObject *note(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int number;
    PyObject *frame;
    if (!PyArg_ParseTuple(arguments, "iO", &number, &frame)) return NULL;
    if (number < 1 || number >= NSIG || !handlers[number]) return Py_NewRef(Py_None);
    if (!is_deferring) return PyObject_Call(handlers[number], arguments, NULL);
    has_come[number] = true;
    return Py_NewRef(Py_None);
}

/* Python also sets the kernel's handler and flags, which some library may have changed since. */
static bool replace(int number, PyObject *handler) {
    const struct sigaction *action = &actions[number];
    PyObject *old = PyObject_CallFunctionObjArgs(set_handler, numbers[number], handler, NULL);
    if (old && !(pythons.sa_handler && action->sa_handler == pythons.sa_handler && action->sa_flags == pythons.sa_flags))
        sigaction(number, action, &pythons);
    Py_XDECREF(old);
    return old;
}

static PyObject *handler_of(int number) {
    if (get_directly) return get_directly(signals, numbers[number]);
    return PyObject_CallFunctionObjArgs(get_handler, numbers[number], NULL);
}

/* Lists the signals whose handlers it has replaced. False if one that it had not yet replaced has raised. */
static bool defer(int *replaced, int *count) {
    for (int number = 1; number < NSIG; number++) {
        PyObject *handler = handler_of(number);
        if (!handler) return false;
        if (!PyCallable_Check(handler)) {
            Py_DECREF(handler);
            continue;
        }
        replaced[(*count)++] = number;
        sigaction(number, NULL, &actions[number]);
        if (handler == noter) {
            Py_DECREF(handler);
            continue;
        }
        PyObject *stale = handlers[number];
        handlers[number] = handler;
        Py_XDECREF(stale);
        if (!replace(number, noter)) return false;
    }
    return true;
}

typedef struct {
    PyObject *type, *value, *traceback;
} Raised;

/* As in Python, a later exception takes the place of an earlier one. */
static void hold_exception(Raised *raised) {
    if (!PyErr_Occurred()) return;
    Raised earlier = *raised;
    PyErr_Fetch(&raised->type, &raised->value, &raised->traceback);
    Py_XDECREF(earlier.type);
    Py_XDECREF(earlier.value);
    Py_XDECREF(earlier.traceback);
}

static bool is_noted(int number) {
    PyObject *handler = handler_of(number);
    Py_XDECREF(handler);
    return handler == noter;
}

/* To set a handler first runs those that are due, and fails if one raises. */
static void restore(const int *replaced, int count, Raised *raised) {
    enum { ATTEMPTS = 64 };
    for (const int *number = replaced; number < replaced + count; number++)
        for (int attempt = 0; attempt < ATTEMPTS && is_noted(*number); attempt++) {
            if (replace(*number, handlers[*number])) break;
            hold_exception(raised);
        }
}

static void deliver(const int *replaced, int count, Raised *raised) {
    for (const int *number = replaced; number < replaced + count; number++) {
        PyObject *handler = Py_XNewRef(handlers[*number]);
        if (!is_noted(*number)) Py_CLEAR(handlers[*number]);
        if (has_come[*number] && handler) {
            has_come[*number] = false;
            PyObject *frame = (PyObject *)PyEval_GetFrame();
            Py_XDECREF(PyObject_CallFunctionObjArgs(handler, numbers[*number], frame ? frame : Py_None, NULL));
        }
        hold_exception(raised);
        Py_XDECREF(handler);
    }
}

static PyObject *call(PyObject *arguments) {
    PyObject *function = PyTuple_GetItem(arguments, 0);
    PyObject *rest = function ? PyTuple_GetSlice(arguments, 1, PyTuple_Size(arguments)) : NULL;
    PyObject *result = rest ? PyObject_Call(function, rest, NULL) : NULL;
    Py_XDECREF(rest);
    return result;
}

PyObject *call_uninterrupted(PyObject *arguments, bool (*before)(void *), void (*after)(void *), void *context) {
    int replaced[NSIG], count = 0;
    bool defers = PyThread_get_thread_ident() == main_thread && !is_deferring;
    PyObject *result = NULL;
    Raised raised = {0};
    is_deferring |= defers;
    if ((!defers || defer(replaced, &count)) && (!before || before(context))) {
        result = call(arguments);
        if (after) after(context);
    }
    if (!defers) return result;
    hold_exception(&raised);
    restore(replaced, count, &raised);
    is_deferring = false;
    deliver(replaced, count, &raised);
    if (!raised.type) return result;
    Py_XDECREF(result);
    PyErr_Restore(raised.type, raised.value, raised.traceback);
    return NULL;
}

PyObject *uninterrupted(PyObject *Py_UNUSED(module), PyObject *arguments) {
    return call_uninterrupted(arguments, NULL, NULL, NULL);
}

/* `signal` wraps these two in Python, which could itself be interrupted, and takes fifty times as long. */
bool deferral_init(void) {
    static PyMethodDef definition = {"deferred_handler", note, METH_VARARGS, NULL};
    PyObject *threading = (signals = PyImport_ImportModule("_signal")) ? PyImport_ImportModule("threading") : NULL;
    PyObject *thread = threading ? PyObject_CallMethod(threading, "main_thread", NULL) : NULL;
    PyObject *ident = thread ? PyObject_GetAttrString(thread, "ident") : NULL;
    if (ident && (get_handler = PyObject_GetAttrString(signals, "getsignal")) &&
        (set_handler = PyObject_GetAttrString(signals, "signal")) && (noter = PyCFunction_New(&definition, NULL))) {
        if (PyCFunction_Check(get_handler) && PyCFunction_GetFlags(get_handler) == METH_O)
            get_directly = PyCFunction_GetFunction(get_handler);
        main_thread = PyLong_AsUnsignedLong(ident);
        for (int number = 1; number < NSIG; number++) numbers[number] = PyLong_FromLong(number);
        pthread_atfork(NULL, NULL, note_fork);
    }
    Py_XDECREF(threading);
    Py_XDECREF(thread);
    Py_XDECREF(ident);
    return !PyErr_Occurred();
}
