/* What the progress thread waits for: its descriptors, and the calls that other threads post to it.
 *
 * Beside busy Python, each release of the GIL costs a switch interval. So a wait releases it once, and posting,
 * sending and receiving, which never block, keep it. The fields need the GIL unless they are atomic. */
#include "glue.h"
#include "clock.h"
#include "condition.h"
#include "yield_policy.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

enum { RECEIVE_BYTES = 64 << 10 };

/* A yield that lasts this long gave the core to other work, which a sleeping thread would have preempted. */
static const double CROWDED_YIELD_SECONDS = 0.001, CROWDED_FOR_SECONDS = 0.05;
/* Whoever posts a call often waits next. To let it do so first is quicker than to sleep on the GIL. */
static const double CALLER_GRACE_SECONDS = 50e-6;
/* Lending the GIL is dear if a third thread takes it. After such a loan, none is made for many times as long. */
static const double MAX_LOAN_SECONDS = 0.1, DEAR_GIL_SECONDS = 0.002, PAUSE_AFTER_A_DEAR_LOAN = 50;

/* What the progress thread is doing. A turn is one stretch of WORKING, which includes waiting for the GIL. */
typedef enum { WORKING, SPINNING, SLEEPING, GONE } Activity;

typedef struct {
    PyObject_HEAD
    int epoll, wakeup; /* The wakeup is an eventfd, which a post writes while the thread sleeps. */
    _Atomic Activity activity;
    PyObject *calls; /* a list of those that are not yet taken */
    _Atomic uint64_t posted;
    uint64_t taken, finished;
    _Atomic unsigned waits_at_last_post;
    Condition turn_ended;
    double no_loan_until;
    _Atomic double spin_until;
    double crowded_until; /* the progress thread's own */
    char received[RECEIVE_BYTES];
} Poller;

/* The progress thread's side. */

static int ready_now(Poller *poller, struct epoll_event *events) {
    return epoll_wait(poller->epoll, events, DESCRIPTORS_A_LOOK, 0);
}

/* Waking an idle core takes longer than a peer on this host takes to answer. */
static int spin_then_sleep(Poller *poller, struct epoll_event *events, double deadline) {
    int count;
    while (!(count = ready_now(poller, events)) && poller->posted == poller->taken) {
        double time = monotonic_seconds();
        if (time >= deadline) break;
        if (time < poller->spin_until && time >= poller->crowded_until) {
            sched_yield();
            if (monotonic_seconds() - time > CROWDED_YIELD_SECONDS) poller->crowded_until = time + CROWDED_FOR_SECONDS;
            continue;
        }
        poller->activity = SLEEPING;
        if (poller->posted != poller->taken) break;
        struct timespec timeout = as_timespec(deadline - time); /* `epoll_wait` would round up to a millisecond */
        if (ppoll(&(struct pollfd){.fd = poller->epoll, .events = POLLIN}, 1, &timeout, NULL) < 0) return -1;
    }
    return count;
}

static void let_the_caller_wait_first(Poller *poller) {
    double deadline = monotonic_seconds() + CALLER_GRACE_SECONDS;
    while (waits_begun == poller->waits_at_last_post && monotonic_seconds() < deadline) sched_yield();
}

static PyObject *list_descriptors(Poller *poller, const struct epoll_event *events, int count) {
    PyObject *ready = PyList_New(0);
    for (int index = 0; ready && index < count; index++) {
        if (events[index].data.fd == poller->wakeup) continue;
        PyObject *descriptor = PyLong_FromLong(events[index].data.fd);
        if (!descriptor || PyList_Append(ready, descriptor)) Py_CLEAR(ready);
        Py_XDECREF(descriptor);
    }
    return ready;
}

static void end_turn(Poller *poller, Activity next) {
    poller->finished = poller->taken;
    poller->activity = next;
    defer_wake_ups(next != GONE);
    condition_notify(&poller->turn_ended);
}

static PyObject *poller_wait(PyObject *self, PyObject *seconds) {
    Poller *poller = (Poller *)self;
    struct epoll_event events[DESCRIPTORS_A_LOOK];
    double timeout = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    end_turn(poller, SPINNING);
    PyThreadState *thread = PyEval_SaveThread();
    send_wake_ups();
    int count = spin_then_sleep(poller, events, monotonic_seconds() + timeout), error = errno;
    poller->activity = WORKING;
    if (poller->posted != poller->taken) let_the_caller_wait_first(poller);
    PyEval_RestoreThread(thread);
    return count < 0 && error != EINTR ? raise_errno(error) : list_descriptors(poller, events, count);
}

static PyObject *poller_look(PyObject *self, PyObject *Py_UNUSED(unused)) {
    struct epoll_event events[DESCRIPTORS_A_LOOK];
    return list_descriptors((Poller *)self, events, ready_now((Poller *)self, events));
}

static PyObject *poller_expect(PyObject *self, PyObject *arguments) {
    double spin, give_way;
    if (!PyArg_ParseTuple(arguments, "dd", &spin, &give_way)) return NULL;
    ((Poller *)self)->spin_until = monotonic_seconds() + spin;
    expect_an_answer_within(give_way);
    return Py_NewRef(Py_None);
}

static PyObject *poller_take_calls(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    if (poller->posted == poller->taken) return PyTuple_New(0);
    PyObject *empty = PyList_New(0), *calls = poller->calls;
    if (!empty) return NULL;
    poller->calls = empty;
    poller->taken = poller->posted;
    return calls;
}

static PyObject *poller_leave(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    if (poller->posted != poller->taken) return Py_NewRef(Py_False);
    end_turn(poller, GONE);
    send_wake_ups();
    return Py_NewRef(Py_True);
}

/* The callers' side. */

static PyObject *poller_post(PyObject *self, PyObject *call) {
    Poller *poller = (Poller *)self;
    if (poller->activity == GONE) return PyLong_FromLong(0);
    if (PyList_Append(poller->calls, call)) return NULL;
    poller->waits_at_last_post = waits_begun;
    bool is_first = poller->posted++ == poller->taken;
    if (is_first && poller->activity == SLEEPING) eventfd_write(poller->wakeup, 1);
    return PyLong_FromUnsignedLongLong(poller->posted);
}

static bool wait_until_finished(Poller *poller, uint64_t call) {
    while (poller->finished < call && poller->activity != GONE)
        if (!condition_wait(&poller->turn_ended, monotonic_seconds() + A_LONG_WAIT_SECONDS)) return false;
    return true;
}

static PyObject *poller_flush(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return wait_until_finished((Poller *)self, ((Poller *)self)->posted) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *poller_join(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return wait_until_finished((Poller *)self, UINT64_MAX) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *poller_lend_gil(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    uint64_t call = poller->posted;
    uint32_t turns = poller->turn_ended.changes;
    if (poller->activity == GONE || (poller->activity != WORKING && poller->finished == call)) Py_RETURN_NONE;
    double began = monotonic_seconds(), now = began;
    if (began < poller->no_loan_until) Py_RETURN_NONE;
    bool is_dear = false;
    while (!is_dear && poller->activity != GONE && (poller->finished < call || poller->turn_ended.changes == turns)) {
        if (!condition_wait(&poller->turn_ended, began + MAX_LOAN_SECONDS)) return NULL;
        now = monotonic_seconds();
        is_dear = seconds_for_the_gil > DEAR_GIL_SECONDS || now >= began + MAX_LOAN_SECONDS;
    }
    if (is_dear) poller->no_loan_until = now + PAUSE_AFTER_A_DEAR_LOAN * (now - began);
    Py_RETURN_NONE;
}

/* Descriptors. */

static int watch(Poller *poller, int operation, int descriptor, uint32_t events) {
    return epoll_ctl(poller->epoll, operation, descriptor, &(struct epoll_event){events, {.fd = descriptor}});
}

static PyObject *change(PyObject *self, int operation, PyObject *file) {
    int descriptor = PyObject_AsFileDescriptor(file);
    if (descriptor < 0) return NULL;
    return watch((Poller *)self, operation, descriptor, EPOLLIN) ? raise_errno(errno) : Py_NewRef(Py_None);
}

static PyObject *poller_add(PyObject *self, PyObject *file) { return change(self, EPOLL_CTL_ADD, file); }

static PyObject *poller_remove(PyObject *self, PyObject *file) { return change(self, EPOLL_CTL_DEL, file); }

static PyObject *poller_receive(PyObject *self, PyObject *file) {
    Poller *poller = (Poller *)self;
    int socket = PyObject_AsFileDescriptor(file);
    if (socket < 0) return NULL;
    ssize_t size = recv(socket, poller->received, RECEIVE_BYTES, MSG_DONTWAIT);
    if (size >= 0) return PyBytes_FromStringAndSize(poller->received, size);
    return errno == EAGAIN ? Py_NewRef(Py_None) : raise_errno(errno);
}

static PyObject *poller_send(PyObject *Py_UNUSED(self), PyObject *arguments) {
    int socket;
    Py_buffer data;
    if (!PyArg_ParseTuple(arguments, "iy*", &socket, &data)) return NULL;
    ssize_t size = send(socket, data.buf, (size_t)data.len, MSG_DONTWAIT | MSG_NOSIGNAL);
    int error = errno;
    PyBuffer_Release(&data);
    return size >= 0 || error == EAGAIN ? PyLong_FromSsize_t(size < 0 ? 0 : size) : raise_errno(error);
}

static void close_descriptors(Poller *poller) {
    int *descriptors[] = {&poller->epoll, &poller->wakeup};
    for (size_t index = 0; index < sizeof descriptors / sizeof *descriptors; index++) {
        if (*descriptors[index] >= 0) close(*descriptors[index]);
        *descriptors[index] = -1;
    }
}

static PyObject *poller_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    ((Poller *)self)->activity = GONE;
    close_descriptors((Poller *)self);
    return Py_NewRef(Py_None);
}

static PyObject *poller_new(PyTypeObject *type, PyObject *Py_UNUSED(arguments), PyObject *Py_UNUSED(keywords)) {
    Poller *poller = (Poller *)PyType_GenericAlloc(type, 0);
    if (!poller) return NULL;
    poller->epoll = poller->wakeup = -1;
    /* The wakeup is edge-triggered, so nobody need read it. */
    if (!(poller->calls = PyList_New(0)) || (poller->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (poller->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        watch(poller, EPOLL_CTL_ADD, poller->wakeup, EPOLLIN | EPOLLET)) {
        if (poller->calls) raise_errno(errno);
        Py_CLEAR(poller);
    }
    return (PyObject *)poller;
}

static void poller_dealloc(PyObject *self) {
    close_descriptors((Poller *)self);
    Py_XDECREF(((Poller *)self)->calls);
    free_object(self);
}

static PyMethodDef poller_methods[] = {
    {"wait", poller_wait, METH_O, NULL},
    {"look", poller_look, METH_NOARGS, NULL},
    {"expect", poller_expect, METH_VARARGS, NULL},
    {"take_calls", poller_take_calls, METH_NOARGS, NULL},
    {"leave", poller_leave, METH_NOARGS, NULL},
    {"post", poller_post, METH_VARARGS, NULL},
    {"flush", poller_flush, METH_NOARGS, NULL},
    {"join", poller_join, METH_NOARGS, NULL},
    {"lend_gil", poller_lend_gil, METH_NOARGS, NULL},
    {"add", poller_add, METH_O, NULL},
    {"remove", poller_remove, METH_O, NULL},
    {"receive", poller_receive, METH_O, NULL},
    {"send", poller_send, METH_VARARGS, NULL},
    {"close", poller_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec poller_spec = {
    .name = "fsmkv.native.Poller",
    .basicsize = sizeof(Poller),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, poller_new},
                             {Py_tp_dealloc, poller_dealloc},
                             {Py_tp_methods, poller_methods},
                             {0}},
};
