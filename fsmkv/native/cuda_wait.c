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
} Wait;

/* It outlives its waiter for as long as a thread is still waiting. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake, thread_ended;
    int news; /* an eventfd, or -1 once the waiter is closing */
    bool is_abandoned;
    size_t threads, unfinished;
    List queued, finished;
} Shared;

typedef struct {
    PyObject_HEAD
    pid_t owner;
    Shared *shared;
} CudaEventWaiter;

static Wait *take_first(List *list) {
    if (list_is_empty(list)) return NULL;
    Wait *wait = LIST_OWNER(list->next, Wait, in_list);
    list_remove(&wait->in_list);
    return wait;
}

static void post(Shared *shared, Wait *wait) {
    list_append(&shared->finished, &wait->in_list);
    if (shared->news >= 0) eventfd_write(shared->news, 1);
}

static void unlock_or_free(Shared *shared) {
    bool is_last = shared->is_abandoned && !shared->threads;
    pthread_mutex_unlock(&shared->lock);
    if (!is_last) return;
    for (Wait *wait; (wait = take_first(&shared->finished));) free(wait);
    free(shared);
}

/* In any other mode, the wait would fail at once if some thread were capturing a graph, and spoil that too. */
static int await_event(const Wait *wait) {
    int status = wait->exchange_capture_mode(&(int){RELAXED_CAPTURE_MODE});
    if (!status) status = wait->set_context(wait->context);
    return status ? status : wait->synchronize(wait->event);
}

static void *run_waiter(void *argument) {
    Shared *shared = argument;
    pthread_mutex_lock(&shared->lock);
    while (shared->news >= 0 || !list_is_empty(&shared->queued)) {
        Wait *wait = take_first(&shared->queued);
        if (!wait) {
            pthread_cond_wait(&shared->wake, &shared->lock);
            continue;
        }
        pthread_mutex_unlock(&shared->lock);
        wait->status = await_event(wait);
        pthread_mutex_lock(&shared->lock);
        shared->unfinished--;
        post(shared, wait);
    }
    shared->threads--;
    pthread_cond_broadcast(&shared->thread_ended);
    unlock_or_free(shared);
    return NULL;
}

static int add_thread(Shared *shared) {
    pthread_t thread;
    int error = start_thread(&thread, "fsmkv-cuda", run_waiter, shared);
    if (error) return error;
    pthread_detach(thread);
    shared->threads++;
    return 0;
}

static Wait *new_wait(const CudaEventWaiter *waiter, uint64_t number) {
    if (!waiter->shared) return (Wait *)raise_value("the waiter is closed");
    Wait *wait = calloc(1, sizeof(Wait));
    if (!wait) return (Wait *)PyErr_NoMemory();
    wait->number = number;
    return wait;
}

static PyObject *waiter_post(PyObject *self, PyObject *arguments) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    unsigned long long number;
    Wait *wait;
    if (!PyArg_ParseTuple(arguments, "K", &number) || !(wait = new_wait((CudaEventWaiter *)self, number))) return NULL;
    pthread_mutex_lock(&shared->lock);
    post(shared, wait);
    pthread_mutex_unlock(&shared->lock);
    return Py_NewRef(Py_None);
}

static PyObject *waiter_post_after(PyObject *self, PyObject *arguments) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    unsigned long long number, context, event, exchange, set_context, synchronize;
    Wait *wait;
    if (!PyArg_ParseTuple(arguments, "KKK(KKK)", &number, &context, &event, &exchange, &set_context, &synchronize) ||
        !(wait = new_wait((CudaEventWaiter *)self, number)))
        return NULL;
    wait->exchange_capture_mode = (DriverCall *)(uintptr_t)exchange;
    wait->set_context = (DriverCall *)(uintptr_t)set_context;
    wait->synchronize = (DriverCall *)(uintptr_t)synchronize;
    wait->context = (void *)(uintptr_t)context;
    wait->event = (void *)(uintptr_t)event;
    pthread_mutex_lock(&shared->lock);
    int error = shared->threads > shared->unfinished ? 0 : add_thread(shared);
    bool is_taken = shared->threads > 0; /* with too few, it waits its turn */
    if (is_taken) {
        shared->unfinished++;
        list_append(&shared->queued, &wait->in_list);
        pthread_cond_signal(&shared->wake);
    }
    pthread_mutex_unlock(&shared->lock);
    if (is_taken) return Py_NewRef(Py_None);
    free(wait);
    return raise_errno(error);
}

static PyObject *waiter_finished(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const CudaEventWaiter *waiter = (CudaEventWaiter *)self;
    PyObject *news = PyList_New(0);
    while (news && waiter->shared) {
        pthread_mutex_lock(&waiter->shared->lock);
        Wait *wait = take_first(&waiter->shared->finished);
        pthread_mutex_unlock(&waiter->shared->lock);
        if (!wait) break;
        PyObject *pair = Py_BuildValue("Ki", (unsigned long long)wait->number, wait->status);
        free(wait);
        if (!pair || PyList_Append(news, pair)) Py_CLEAR(news);
        Py_XDECREF(pair);
    }
    return news;
}

static void close_waiter(CudaEventWaiter *waiter, bool waits) {
    Shared *shared = waiter->shared;
    waiter->shared = NULL;
    /* In a forked child the lock may be held by a thread that no longer exists. */
    if (!shared || waiter->owner != getpid()) return;
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&shared->lock);
    shared->news = -1;
    pthread_cond_broadcast(&shared->wake);
    while (shared->threads > (waits ? 0 : shared->unfinished)) pthread_cond_wait(&shared->thread_ended, &shared->lock);
    shared->is_abandoned = true;
    unlock_or_free(shared);
    Py_END_ALLOW_THREADS
}

static PyObject *waiter_close(PyObject *self, PyObject *waits) {
    close_waiter((CudaEventWaiter *)self, waits == Py_True);
    return Py_NewRef(Py_None);
}

static PyObject *waiter_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int news;
    if (!PyArg_ParseTuple(arguments, "i", &news)) return NULL;
    if (news < 0) return raise_errno(EBADF);
    CudaEventWaiter *waiter = (CudaEventWaiter *)PyType_GenericAlloc(type, 0);
    if (!waiter) return NULL;
    Shared *shared = waiter->shared = calloc(1, sizeof(Shared));
    if (!shared) {
        Py_DECREF(waiter);
        return PyErr_NoMemory();
    }
    waiter->owner = getpid();
    shared->news = news;
    pthread_mutex_init(&shared->lock, NULL);
    pthread_cond_init(&shared->wake, NULL);
    pthread_cond_init(&shared->thread_ended, NULL);
    list_init(&shared->queued);
    list_init(&shared->finished);
    return (PyObject *)waiter;
}

static void waiter_dealloc(PyObject *self) {
    close_waiter((CudaEventWaiter *)self, false);
    free_object(self);
}

static PyMethodDef waiter_methods[] = {
    {"post", waiter_post, METH_VARARGS, NULL},
    {"post_after", waiter_post_after, METH_VARARGS, NULL},
    {"finished", waiter_finished, METH_NOARGS, NULL},
    {"close", waiter_close, METH_O, NULL},
    {0},
};

PyType_Spec waiter_spec = {
    .name = "fsmkv.native.CudaEventWaiter",
    .basicsize = sizeof(CudaEventWaiter),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, waiter_new},
                             {Py_tp_dealloc, waiter_dealloc},
                             {Py_tp_methods, waiter_methods},
                             {0}},
};
