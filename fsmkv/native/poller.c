/* What the progress thread waits for: its event loop, calls that are posted to it, and news from the board and the
 * workers. A caller that is waiting for an outcome *attends* to the news in its place.
 *
 * Beside busy Python, each release of the GIL costs a switch interval. So posting keeps it, and so does an attendant
 * for the moment in which it expects an answer. The fields need the GIL unless they are atomic. */
#include "poller.h"
#include "board.h"
#include "clock.h"
#include "cuda_wait.h"
#include "deferral.h"
#include "yield_policy.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

/* Lending the GIL is dear if a third thread takes it. After such a loan, none is made for many times as long. */
static const double MAX_LOAN_SECONDS = 0.1, DEAR_GIL_SECONDS = 0.002, PAUSE_AFTER_A_DEAR_LOAN = 50;

enum { WAKEUP = 1, LOOP = 2, NEWS = 4, KINDS = 3 }; /* of descriptor */

/* What the progress thread is doing. A turn is one stretch of WORKING, which includes waiting for the GIL. */
typedef enum { WORKING, SPINNING, SLEEPING, GONE } Activity;

typedef struct {
    PyObject_HEAD
    int epoll, wakeup; /* The wakeup is an eventfd, which a post writes while the thread sleeps. */
    _Atomic Activity activity;
    PyObject *calls; /* a list of those that are not yet taken */
    _Atomic uint64_t posted;
    uint64_t taken, finished;
    Condition turn_ended;
    double no_loan_until;

    Board *board;
    PyObject *launches;        /* their waiter, at which a thread that is awake looks; the progress thread sets it */
    PyObject *mutex, *on_news; /* the latter only while callers may attend */
    PyObject *unless;          /* a collection, which must be empty for them to begin */
    unsigned long thread;
    Condition *attended; /* for which the attendant waits, if there is one */
    _Atomic bool is_attendant_waiting;
} Poller;

static _Thread_local double answer_due_at;

static int watch(Poller *poller, int operation, int descriptor, uint32_t events, uint32_t kind) {
    return epoll_ctl(poller->epoll, operation, descriptor, &(struct epoll_event){events, {.u32 = kind}});
}

/* The progress thread's side. */

static uint32_t ready_now(Poller *poller) {
    struct epoll_event events[KINDS];
    if (poller->launches) waiter_look(poller->launches);
    uint32_t ready = 0;
    for (int count = epoll_wait(poller->epoll, events, KINDS, 0); count > 0; count--) ready |= events[count - 1].data.u32;
    return ready & ~(uint32_t)WAKEUP;
}

static uint32_t spin_then_sleep(Poller *poller, double deadline) {
    uint32_t ready;
    while (!(ready = ready_now(poller)) && poller->posted == poller->taken && monotonic_seconds() < deadline) {
        if (spin_once(answer_due_at)) continue;
        /* A post counts itself and then looks at this. Both are sequentially consistent, so one sees the other. */
        poller->activity = SLEEPING;
        double left = deadline - monotonic_seconds();
        if (poller->posted != poller->taken || left <= 0) break;
        struct timespec timeout = as_timespec(left); /* `epoll_wait` would round up to a millisecond */
        ppoll(&(struct pollfd){.fd = poller->epoll, .events = POLLIN}, 1, &timeout, NULL);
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
    double timeout = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    poller->thread = PyThread_get_thread_ident();
    end_turn(poller, SPINNING);
    PyThreadState *thread = PyEval_SaveThread();
    send_wake_ups();
    uint32_t ready = spin_then_sleep(poller, monotonic_seconds() + timeout);
    poller->activity = WORKING;
    PyEval_RestoreThread(thread);
    return Py_BuildValue("OO", ready & LOOP ? Py_True : Py_False, ready & NEWS ? Py_True : Py_False);
}

static PyObject *poller_expect(PyObject *Py_UNUSED(self), PyObject *arguments) {
    double soon, give_way;
    if (!PyArg_ParseTuple(arguments, "dd", &soon, &give_way)) return NULL;
    answer_due_at = monotonic_seconds() + soon;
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
    bool is_first = poller->posted++ == poller->taken;
    if (is_first && poller->activity == SLEEPING) eventfd_write(poller->wakeup, 1);
    return PyLong_FromUnsignedLongLong(poller->posted);
}

static PyObject *poller_join(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    while (poller->activity != GONE)
        if (!condition_wait(&poller->turn_ended, monotonic_seconds() + A_LONG_WAIT_SECONDS)) return NULL;
    return Py_NewRef(Py_None);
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

/* Attending. */

typedef enum { NO_NEWS, IN_THE_INBOX, ANNOUNCED } News; /* Only what is announced can be of a job. */

static News wait_for_news(const Poller *poller, double spin_until, double deadline) {
    Board *board = poller->board;
    struct pollfd watched[] = {{.fd = board->news, .events = POLLIN}, {board->offers.channels.epoll, POLLIN, 0}};
    while (!board->offers.channels.has_news) {
        bool spins = spin_once(spin_until);
        waiter_look(poller->launches);
        double left = spins ? 0 : deadline - monotonic_seconds();
        struct timespec timeout = as_timespec(left > 0 ? left : 0);
        int count = ppoll(watched, 2, &timeout, NULL);
        if (count > 0 && watched[1].revents) board_serve(board);
        if (count > 0 && watched[0].revents) return ANNOUNCED;
        if (count < 0 || (!spins && (!count || left <= 0))) break;
    }
    return board->offers.channels.has_news ? IN_THE_INBOX : NO_NEWS;
}

/* The board's thread is back at its work before this one asks for the GIL, which may take long. */
static News attend(Poller *poller, Board *board, double deadline) {
    double soon = answer_due_at < deadline ? answer_due_at : deadline;
    board_attend(board, true);
    News news = soon > monotonic_seconds() ? wait_for_news(poller, soon, soon) : NO_NEWS;
    PyThreadState *thread = news ? NULL : PyEval_SaveThread();
    if (thread) news = wait_for_news(poller, 0, monotonic_seconds() + seconds_to_sleep(deadline));
    board_attend(board, false);
    poller->is_attendant_waiting = false;
    if (thread) PyEval_RestoreThread(thread);
    return news;
}

static bool hear(Poller *poller, News news) {
    if (!news || !poller->on_news) return true;
    PyObject *arguments = PyTuple_Pack(2, poller->on_news, news == ANNOUNCED ? Py_True : Py_False);
    PyObject *result = arguments ? mutex_run(poller->mutex, arguments) : NULL;
    /* A handler may have raised before the news was taken, and the progress thread must then hear of it. */
    if (!result && poller->on_news) eventfd_write(poller->board->news, 1);
    Py_XDECREF(arguments);
    Py_XDECREF(result);
    return result;
}

static bool may_attend(const Poller *poller) {
    return poller && poller->on_news && PyObject_Not(poller->unless) == 1 &&
           PyThread_get_thread_ident() != poller->thread && !mutex_is_held_here(poller->mutex);
}

bool attend_or_wait(PyObject *self, Condition *condition, double deadline) {
    Poller *poller = (Poller *)self;
    uint32_t seen = condition->changes;
    if (PyErr_CheckSignals()) return false;
    if (condition->changes != seen) return true;
    if (!may_attend(poller) || poller->attended) return condition_wait(condition, deadline);
    Board *board = poller->board;
    poller->attended = condition;
    poller->is_attendant_waiting = true;
    condition->attendant = board->news + 1;
    watch(poller, EPOLL_CTL_MOD, board->news, 0, NEWS);
    News news = attend(poller, board, deadline);
    condition->attendant = 0;
    poller->attended = NULL;
    /* Else the progress thread would wake for the same news. */
    if (news == ANNOUNCED && poller->on_news) eventfd_read(board->news, &(eventfd_t){0});
    if (poller->on_news) watch(poller, EPOLL_CTL_MOD, board->news, EPOLLIN, NEWS);
    return hear(poller, news) && !PyErr_CheckSignals();
}

/* A scheduler would otherwise spend a whole step on each answer. So the news that leads to a question is followed
 * by a moment's spin for the answer, with the GIL kept. */
static bool hear_and_follow_up(Poller *poller, News news, double seconds) {
    double until = 0;
    while (news) {
        double asked_before = answer_due_at;
        if (!hear(poller, news)) return false;
        if (answer_due_at == asked_before || !poller->on_news || poller->attended) break;
        if (!until) until = monotonic_seconds() + seconds;
        double soon = answer_due_at < until ? answer_due_at : until;
        if (soon <= monotonic_seconds()) break;
        board_attend(poller->board, true);
        news = wait_for_news(poller, soon, soon);
        board_attend(poller->board, false);
    }
    return true;
}

static PyObject *poller_catch_up(PyObject *self, PyObject *spin_seconds) {
    Poller *poller = (Poller *)self;
    double seconds = PyFloat_AsDouble(spin_seconds);
    if (PyErr_Occurred()) return NULL;
    if (may_attend(poller)) {
        /* To take the jobs' news clears the descriptor, which may also bear a call to the attendant. */
        bool takes_jobs = (waiter_look(poller->launches) || poller->board->offers.workers->jobs.has_news) && !poller->attended;
        News news = takes_jobs ? ANNOUNCED : poller->board->offers.channels.has_news;
        if (!hear_and_follow_up(poller, news, seconds)) return NULL;
    }
    bool can_wait = PyThread_get_thread_ident() != poller->thread && !(poller->mutex && mutex_is_held_here(poller->mutex));
    return can_wait ? poller_lend_gil(self, NULL) : Py_NewRef(Py_None);
}

static PyObject *poller_listen(PyObject *self, PyObject *arguments) {
    Poller *poller = (Poller *)self;
    PyObject *board, *launches, *mutex, *on_news, *unless;
    if (!PyArg_ParseTuple(arguments, "O!O!O!OO", board_type, &board, waiter_type, &launches, mutex_type, &mutex,
                          &on_news, &unless))
        return NULL;
    if (poller->board || !((Board *)board)->is_open) return raise_value("it listens once, to an open board");
    if (watch(poller, EPOLL_CTL_ADD, ((Board *)board)->news, EPOLLIN, NEWS)) return raise_errno(errno);
    poller->board = (Board *)Py_NewRef(board);
    poller->launches = Py_NewRef(launches);
    poller->mutex = Py_NewRef(mutex);
    poller->on_news = Py_NewRef(on_news);
    poller->unless = Py_NewRef(unless);
    return Py_NewRef(Py_None);
}

/* The attendant needs no GIL to leave the descriptors, and has left them if it holds the GIL no longer. */
static PyObject *poller_ignore(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Poller *poller = (Poller *)self;
    if (!poller->board) return Py_NewRef(Py_None);
    watch(poller, EPOLL_CTL_DEL, poller->board->news, 0, NEWS);
    if (poller->attended) eventfd_write(poller->board->news, 1);
    while (poller->is_attendant_waiting) sched_yield();
    if (poller->attended) poller->attended->attendant = 0;
    Py_CLEAR(poller->on_news);
    return Py_NewRef(Py_None);
}

/* Its life. */

static void close_descriptors(Poller *poller) {
    close_descriptor(&poller->epoll);
    close_descriptor(&poller->wakeup);
}

static PyObject *poller_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    ((Poller *)self)->activity = GONE;
    Py_CLEAR(((Poller *)self)->on_news);
    Py_CLEAR(((Poller *)self)->unless);
    close_descriptors((Poller *)self);
    return Py_NewRef(Py_None);
}

static PyObject *poller_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int loop;
    if (!PyArg_ParseTuple(arguments, "i", &loop)) return NULL;
    Poller *poller = (Poller *)PyType_GenericAlloc(type, 0);
    if (!poller) return NULL;
    poller->epoll = poller->wakeup = -1;
    /* The wakeup is edge-triggered, so nobody need read it. */
    if (!(poller->calls = PyList_New(0)) || (poller->epoll = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
        (poller->wakeup = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
        watch(poller, EPOLL_CTL_ADD, poller->wakeup, EPOLLIN | EPOLLET, WAKEUP) ||
        watch(poller, EPOLL_CTL_ADD, loop, EPOLLIN, LOOP)) {
        if (poller->calls) raise_errno(errno);
        Py_CLEAR(poller);
    }
    return (PyObject *)poller;
}

static void poller_dealloc(PyObject *self) {
    Poller *poller = (Poller *)self;
    close_descriptors(poller);
    Py_XDECREF(poller->calls);
    Py_XDECREF((PyObject *)poller->board);
    Py_XDECREF(poller->launches);
    Py_XDECREF(poller->mutex);
    Py_XDECREF(poller->on_news);
    Py_XDECREF(poller->unless);
    free_object(self);
}

static PyMethodDef poller_methods[] = {
    {"wait", poller_wait, METH_O, NULL},
    {"expect", poller_expect, METH_VARARGS, NULL},
    {"take_calls", poller_take_calls, METH_NOARGS, NULL},
    {"leave", poller_leave, METH_NOARGS, NULL},
    {"post", poller_post, METH_VARARGS, NULL},
    {"join", poller_join, METH_NOARGS, NULL},
    {"catch_up", poller_catch_up, METH_O, NULL},
    {"listen", poller_listen, METH_VARARGS, NULL},
    {"ignore", poller_ignore, METH_NOARGS, NULL},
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
