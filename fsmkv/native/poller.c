/* Waits for an engine's busy descriptors, on its progress thread or on a caller's that stands in for it.
 *
 * Beside busy Python, each release of the GIL costs a switch interval. So a wait releases it once, and
 * sending and receiving, which never block, keep it. The fields need the GIL unless they are atomic. */
#include "glue.h"
#include "clock.h"
#include "yield_policy.h"
#include "shield.h"

#include <poll.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>

enum { RECEIVE_BYTES = 64 << 10 };

/* A yield that lasts this long gave the core to other work, which a sleeping thread would have preempted. */
static const double CROWDED_YIELD_SECONDS = 0.001, CROWDED_FOR_SECONDS = 0.05;

typedef struct {
    PyObject_HEAD
    int busy; /* an epoll of the descriptors that were added, and the bell */
    int all;  /* an epoll of the loop's descriptor and, unless a caller stands in, of `busy` */
    int loop, bell;
    _Atomic unsigned long stand_in; /* a thread, or 0 */
    bool is_shielded, is_waiting, was_rung;
    atomic_bool is_parked; /* the progress thread waits for news, and not for the GIL */
    _Atomic double spin_until, crowded_until;
    char received[RECEIVE_BYTES];
} Poller;

static int watch(int epoll, int operation, int descriptor, uint32_t events) {
    return epoll_ctl(epoll, operation, descriptor, &(struct epoll_event){events, {.fd = descriptor}});
}

/* `epoll_wait` would round the timeout up to a millisecond. */
static int sleep_until(int epoll, struct epoll_event *events, double deadline) {
    double left = deadline - monotonic_seconds();
    struct timespec timeout = {(time_t)left, (long)((left - (double)(time_t)left) * 1e9)};
    if (left > 0 && ppoll(&(struct pollfd){.fd = epoll, .events = POLLIN}, 1, &timeout, NULL) < 0) return -1;
    return epoll_wait(epoll, events, DESCRIPTORS_A_LOOK, 0);
}

/* Waking an idle core takes longer than a peer on this host takes to answer. */
static int spin_then_sleep(Poller *poller, int epoll, struct epoll_event *events, double deadline) {
    bool is_stand_in = epoll == poller->busy;
    while (is_stand_in || !poller->stand_in) {
        double time = monotonic_seconds();
        if (time >= deadline || time >= poller->spin_until || time < poller->crowded_until) break;
        int count = epoll_wait(epoll, events, DESCRIPTORS_A_LOOK, 0);
        if (count) return count;
        sched_yield();
        if (monotonic_seconds() - time > CROWDED_YIELD_SECONDS) poller->crowded_until = time + CROWDED_FOR_SECONDS;
    }
    if (!(is_stand_in && poller->is_shielded && shield_was_hit())) return sleep_until(epoll, events, deadline);
    errno = EINTR;
    return -1;
}

/* Returns how many events there are, or a negative errno. */
static int await_events(Poller *poller, int epoll, struct epoll_event *events, double timeout) {
    bool is_stand_in = epoll == poller->busy;
    if (!is_stand_in) poller->is_parked = true;
    PyThreadState *thread = is_stand_in && timeout <= 0 ? NULL : PyEval_SaveThread();
    int count = spin_then_sleep(poller, epoll, events, monotonic_seconds() + timeout);
    if (count < 0) count = -errno;
    if (!is_stand_in) poller->is_parked = false;
    if (thread) PyEval_RestoreThread(thread);
    return count;
}

static PyObject *list_descriptors(Poller *poller, const struct epoll_event *events, int count) {
    PyObject *ready = PyList_New(0);
    for (int index = 0; ready && index < count; index++) {
        if (events[index].data.fd == poller->bell) {
            if (!poller->is_waiting) eventfd_read(poller->bell, &(eventfd_t){0});
            continue;
        }
        PyObject *descriptor = PyLong_FromLong(events[index].data.fd);
        if (!descriptor || PyList_Append(ready, descriptor)) Py_CLEAR(ready);
        Py_XDECREF(descriptor);
    }
    return ready;
}

static PyObject *poller_wait(PyObject *self, PyObject *seconds) {
    Poller *poller = (Poller *)self;
    struct epoll_event events[DESCRIPTORS_A_LOOK + 1];
    double timeout = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    int count = await_events(poller, poller->all, events, timeout);
    if (count < 0 && count != -EINTR) return raise_errno(-count);
    bool has_news = count == 2 || (count == 1 && events[0].data.fd == poller->busy);
    bool loop_is_ready = count > has_news;
    count = has_news && !poller->stand_in ? epoll_wait(poller->busy, events, DESCRIPTORS_A_LOOK, 0) : 0;
    if (count < 0) count = 0;
    if (loop_is_ready) events[count++].data.fd = poller->loop;
    return list_descriptors(poller, events, count);
}

static PyObject *poller_look(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    struct epoll_event events[DESCRIPTORS_A_LOOK];
    return list_descriptors(poller, events, epoll_wait(poller->busy, events, DESCRIPTORS_A_LOOK, 0));
}

static PyObject *poller_take_over(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    unsigned long thread = PyThread_get_thread_ident();
    if (poller->stand_in || poller->busy < 0) return PyBool_FromLong(poller->stand_in == thread);
    poller->stand_in = thread;
    poller->was_rung = true; /* it may have been, before there was anyone to hear */
    watch(poller->all, EPOLL_CTL_MOD, poller->busy, 0);
    if ((poller->is_shielded = syscall(SYS_gettid) == getpid())) shield_raise();
    return PyErr_CheckSignals() ? NULL : Py_NewRef(Py_True);
}

static PyObject *poller_hand_back(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    if (poller->stand_in == PyThread_get_thread_ident()) {
        poller->stand_in = 0;
        watch(poller->all, EPOLL_CTL_MOD, poller->busy, EPOLLIN);
        if (poller->is_shielded) shield_lower();
    }
    return Py_NewRef(Py_None);
}

static PyObject *poller_wait_as_stand_in(PyObject *self, PyObject *seconds) {
    Poller *poller = (Poller *)self;
    struct epoll_event events[DESCRIPTORS_A_LOOK];
    double timeout = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    if (poller->stand_in != PyThread_get_thread_ident()) return PyList_New(0);
    poller->is_waiting = true;
    int count = await_events(poller, poller->busy, events, poller->was_rung ? 0 : timeout);
    poller->is_waiting = poller->was_rung = false;
    if (count < 0 && count != -EINTR) return raise_errno(-count);
    if (count >= 0 && !(poller->is_shielded && shield_was_hit())) return list_descriptors(poller, events, count);
    /* A handler may take any time, and peers must be served meanwhile. */
    Py_DECREF(poller_hand_back(self, NULL));
    return PyErr_CheckSignals() ? NULL : PyList_New(0);
}

static PyObject *poller_ring(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    if (poller->is_waiting) eventfd_write(poller->bell, 1);
    poller->was_rung = true;
    return Py_NewRef(Py_None);
}

static PyObject *poller_expect(PyObject *self, PyObject *arguments) {
    double spin, give_way;
    if (!PyArg_ParseTuple(arguments, "dd", &spin, &give_way)) return NULL;
    ((Poller *)self)->spin_until = monotonic_seconds() + spin;
    expect_an_answer_within(give_way);
    return Py_NewRef(Py_None);
}

static PyObject *poller_is_parked(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyBool_FromLong(((Poller *)self)->is_parked);
}

static PyObject *poller_stand_in(PyObject *self, PyObject *Py_UNUSED(unused)) {
    return PyLong_FromUnsignedLong(((Poller *)self)->stand_in);
}

static PyObject *change(PyObject *self, int operation, PyObject *file) {
    int descriptor = PyObject_AsFileDescriptor(file);
    if (descriptor < 0) return NULL;
    return watch(((Poller *)self)->busy, operation, descriptor, EPOLLIN) ? raise_errno(errno) : Py_NewRef(Py_None);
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
    int *descriptors[] = {&poller->all, &poller->busy, &poller->bell};
    for (size_t index = 0; index < sizeof descriptors / sizeof *descriptors; index++) {
        if (*descriptors[index] >= 0) close(*descriptors[index]);
        *descriptors[index] = -1;
    }
}

static PyObject *poller_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    close_descriptors((Poller *)self);
    return Py_NewRef(Py_None);
}

static PyObject *poller_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int loop;
    if (!PyArg_ParseTuple(arguments, "i", &loop)) return NULL;
    Poller *poller = (Poller *)PyType_GenericAlloc(type, 0);
    if (!poller) return NULL;
    poller->loop = loop;
    poller->busy = poller->bell = -1;
    if ((poller->all = epoll_create1(EPOLL_CLOEXEC)) < 0 || (poller->busy = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (poller->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        watch(poller->busy, EPOLL_CTL_ADD, poller->bell, EPOLLIN) ||
        watch(poller->all, EPOLL_CTL_ADD, poller->busy, EPOLLIN) || watch(poller->all, EPOLL_CTL_ADD, loop, EPOLLIN)) {
        raise_errno(errno);
        Py_CLEAR(poller);
    }
    return (PyObject *)poller;
}

static void poller_dealloc(PyObject *self) {
    close_descriptors((Poller *)self);
    free_object(self);
}

static PyMethodDef poller_methods[] = {
    {"add", poller_add, METH_O, NULL},
    {"remove", poller_remove, METH_O, NULL},
    {"wait", poller_wait, METH_O, NULL},
    {"look", poller_look, METH_NOARGS, NULL},
    {"expect", poller_expect, METH_VARARGS, NULL},
    {"is_parked", poller_is_parked, METH_NOARGS, NULL},
    {"take_over", poller_take_over, METH_NOARGS, NULL},
    {"wait_as_stand_in", poller_wait_as_stand_in, METH_O, NULL},
    {"ring", poller_ring, METH_NOARGS, NULL},
    {"hand_back", poller_hand_back, METH_NOARGS, NULL},
    {"stand_in", poller_stand_in, METH_NOARGS, NULL},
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
