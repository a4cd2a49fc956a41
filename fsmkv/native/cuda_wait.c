/* Turns the passing of CUDA events into news on a descriptor. A thread sleeps on each, without the GIL.
 *
 * A stream callback would need no thread, but adding one blocks once some fifty are pending. */
#include "jobs.h"

#include <sys/eventfd.h>

enum { RELAXED_CAPTURE_MODE = 2 };

typedef int DriverCall(void *argument);

typedef struct {
    uint64_t number;
    DriverCall *exchange_capture_mode, *set_context, *synchronize;
    void *context, *event;
    int status;
    List in_list;
} Ticket;

/* It outlives its bell for as long as a thread is still waiting. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake, thread_ended;
    int news; /* an eventfd, or -1 once the bell is closing */
    bool is_abandoned;
    size_t threads, unfinished;
    List queued, rung;
} Tower;

typedef struct {
    PyObject_HEAD
    pid_t owner;
    Tower *tower;
} CudaEventWaiter;

static Ticket *take_first(List *list) {
    if (list_is_empty(list)) return NULL;
    Ticket *ticket = LIST_OWNER(list->next, Ticket, in_list);
    list_remove(&ticket->in_list);
    return ticket;
}

static void ring(Tower *tower, Ticket *ticket) {
    list_append(&tower->rung, &ticket->in_list);
    if (tower->news >= 0) eventfd_write(tower->news, 1);
}

static void unlock_or_free(Tower *tower) {
    bool is_last = tower->is_abandoned && !tower->threads;
    pthread_mutex_unlock(&tower->lock);
    if (!is_last) return;
    for (Ticket *ticket; (ticket = take_first(&tower->rung));) free(ticket);
    free(tower);
}

/* In any other mode, the wait would fail at once if some thread were capturing a graph, and spoil that too. */
static int await_event(const Ticket *ticket) {
    int status = ticket->exchange_capture_mode(&(int){RELAXED_CAPTURE_MODE});
    if (!status) status = ticket->set_context(ticket->context);
    return status ? status : ticket->synchronize(ticket->event);
}

static void *run_ringer(void *argument) {
    Tower *tower = argument;
    pthread_mutex_lock(&tower->lock);
    while (tower->news >= 0 || !list_is_empty(&tower->queued)) {
        Ticket *ticket = take_first(&tower->queued);
        if (!ticket) {
            pthread_cond_wait(&tower->wake, &tower->lock);
            continue;
        }
        pthread_mutex_unlock(&tower->lock);
        ticket->status = await_event(ticket);
        pthread_mutex_lock(&tower->lock);
        tower->unfinished--;
        ring(tower, ticket);
    }
    tower->threads--;
    pthread_cond_broadcast(&tower->thread_ended);
    unlock_or_free(tower);
    return NULL;
}

static int add_thread(Tower *tower) {
    pthread_t thread;
    int error = start_thread(&thread, "fsmkv-cuda", run_ringer, tower);
    if (error) return error;
    pthread_detach(thread);
    tower->threads++;
    return 0;
}

static Ticket *new_ticket(const CudaEventWaiter *bell, uint64_t number) {
    if (!bell->tower) return (Ticket *)raise_value("the bell is closed");
    Ticket *ticket = calloc(1, sizeof(Ticket));
    if (!ticket) return (Ticket *)PyErr_NoMemory();
    ticket->number = number;
    return ticket;
}

static PyObject *bell_ring(PyObject *self, PyObject *arguments) {
    Tower *tower = ((CudaEventWaiter *)self)->tower;
    unsigned long long number;
    Ticket *ticket;
    if (!PyArg_ParseTuple(arguments, "K", &number) || !(ticket = new_ticket((CudaEventWaiter *)self, number))) return NULL;
    pthread_mutex_lock(&tower->lock);
    ring(tower, ticket);
    pthread_mutex_unlock(&tower->lock);
    return Py_NewRef(Py_None);
}

static PyObject *bell_ring_after(PyObject *self, PyObject *arguments) {
    Tower *tower = ((CudaEventWaiter *)self)->tower;
    unsigned long long number, context, event, exchange, set_context, synchronize;
    Ticket *ticket;
    if (!PyArg_ParseTuple(arguments, "KKK(KKK)", &number, &context, &event, &exchange, &set_context, &synchronize) ||
        !(ticket = new_ticket((CudaEventWaiter *)self, number)))
        return NULL;
    ticket->exchange_capture_mode = (DriverCall *)(uintptr_t)exchange;
    ticket->set_context = (DriverCall *)(uintptr_t)set_context;
    ticket->synchronize = (DriverCall *)(uintptr_t)synchronize;
    ticket->context = (void *)(uintptr_t)context;
    ticket->event = (void *)(uintptr_t)event;
    pthread_mutex_lock(&tower->lock);
    int error = tower->threads > tower->unfinished ? 0 : add_thread(tower);
    bool is_taken = tower->threads > 0; /* with too few, it waits its turn */
    if (is_taken) {
        tower->unfinished++;
        list_append(&tower->queued, &ticket->in_list);
        pthread_cond_signal(&tower->wake);
    }
    pthread_mutex_unlock(&tower->lock);
    if (is_taken) return Py_NewRef(Py_None);
    free(ticket);
    return raise_errno(error);
}

static PyObject *bell_rung(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const CudaEventWaiter *bell = (CudaEventWaiter *)self;
    PyObject *news = PyList_New(0);
    while (news && bell->tower) {
        pthread_mutex_lock(&bell->tower->lock);
        Ticket *ticket = take_first(&bell->tower->rung);
        pthread_mutex_unlock(&bell->tower->lock);
        if (!ticket) break;
        PyObject *pair = Py_BuildValue("Ki", (unsigned long long)ticket->number, ticket->status);
        free(ticket);
        if (!pair || PyList_Append(news, pair)) Py_CLEAR(news);
        Py_XDECREF(pair);
    }
    return news;
}

static void close_bell(CudaEventWaiter *bell, bool waits) {
    Tower *tower = bell->tower;
    bell->tower = NULL;
    /* In a forked child the lock may be held by a thread that no longer exists. */
    if (!tower || bell->owner != getpid()) return;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&tower->lock);
    tower->news = -1;
    pthread_cond_broadcast(&tower->wake);
    while (tower->threads > (waits ? 0 : tower->unfinished)) pthread_cond_wait(&tower->thread_ended, &tower->lock);
    tower->is_abandoned = true;
    unlock_or_free(tower);
    Py_END_ALLOW_THREADS
}

static PyObject *bell_close(PyObject *self, PyObject *waits) {
    close_bell((CudaEventWaiter *)self, waits == Py_True);
    return Py_NewRef(Py_None);
}

static PyObject *bell_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int news;
    if (!PyArg_ParseTuple(arguments, "i", &news)) return NULL;
    if (news < 0) return raise_errno(EBADF);
    CudaEventWaiter *bell = (CudaEventWaiter *)PyType_GenericAlloc(type, 0);
    if (!bell) return NULL;
    Tower *tower = bell->tower = calloc(1, sizeof(Tower));
    if (!tower) {
        Py_DECREF(bell);
        return PyErr_NoMemory();
    }
    bell->owner = getpid();
    tower->news = news;
    pthread_mutex_init(&tower->lock, NULL);
    pthread_cond_init(&tower->wake, NULL);
    pthread_cond_init(&tower->thread_ended, NULL);
    list_init(&tower->queued);
    list_init(&tower->rung);
    return (PyObject *)bell;
}

static void bell_dealloc(PyObject *self) {
    close_bell((CudaEventWaiter *)self, false);
    free_object(self);
}

static PyMethodDef bell_methods[] = {
    {"ring", bell_ring, METH_VARARGS, NULL},
    {"ring_after", bell_ring_after, METH_VARARGS, NULL},
    {"rung", bell_rung, METH_NOARGS, NULL},
    {"close", bell_close, METH_O, NULL},
    {0},
};

PyType_Spec bell_spec = {
    .name = "fsmkv.native.CudaEventWaiter",
    .basicsize = sizeof(CudaEventWaiter),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, bell_new}, {Py_tp_dealloc, bell_dealloc}, {Py_tp_methods, bell_methods}, {0}},
};
