/* Launches kernels, and turns the passing of CUDA events into news on a descriptor.
 *
 * A thread sleeps on each event, without the GIL. A stream callback would need no thread, but adding one blocks once
 * some fifty are pending. To wake that thread, and then the caller, takes longer than most kernels do. So a launch
 * also has its stream set a *mark* in pinned memory, which anyone who is awake can see. Whoever is first reports. */
#include "cuda_wait.h"
#include "jobs.h"

#include <sys/eventfd.h>

enum { RELAXED_CAPTURE_MODE = 2 };

/* In the order of `gpu.cuda.WAITER_CALLS`. */
typedef struct {
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
    int (*exchange_capture_mode)(int *mode);
    int (*upload)(uint64_t target, const void *source, size_t bytes, void *stream);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                  unsigned block_z, unsigned shared_bytes, void *stream, void **arguments, void **extra);
    int (*write_word)(void *stream, uint64_t address, uint32_t value, unsigned flags);
    int (*record)(void *event, void *stream);
    int (*synchronize)(void *event);
} Driver;

typedef struct {
    unsigned long long number;
    Driver driver;
    void *context, *event;
    _Atomic uint32_t *mark; /* only for a launch; to read it acquires what the kernel wrote */
    uint64_t sleeper;       /* 0 until a thread takes it, and then what that thread finds it by */
    int status;
    List in_list;
} Wait;

typedef struct {
    void *stream, *function, *argument;
    unsigned blocks, width, rows;
    void *table, *outbound; /* where a table that the argument cannot hold goes, and where it is */
    Py_ssize_t table_bytes;
} Launch;

/* It outlives its waiter for as long as a thread is still waiting. */
typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t wake, thread_ended;
    int news; /* an eventfd, or -1 once the waiter is closed */
    bool is_abandoned;
    size_t threads, threads_needed;
    uint64_t sleeps;
    _Atomic size_t ungiven; /* the waits in the three lists, so that an engine with no GPU takes no lock */
    List queued, awaited, finished;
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
    list_remove(&wait->in_list);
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

/* In any other mode, a call could fail because some thread is capturing a graph, and spoil that too. */
static int enter_context(const Wait *wait, int *mode) {
    int status = wait->driver.push_context(wait->context);
    *mode = RELAXED_CAPTURE_MODE;
    if (!status) wait->driver.exchange_capture_mode(mode);
    return status;
}

static void leave_context(const Wait *wait, int mode) {
    wait->driver.exchange_capture_mode(&mode);
    wait->driver.pop_context(&(void *){NULL});
}

/* The two ways in which a wait ends. */

static size_t post_marked(Shared *shared, List *waits) {
    size_t count = 0;
    for (List *node = waits->next, *next; node != waits; node = next) {
        Wait *wait = LIST_OWNER(node, Wait, in_list);
        next = node->next;
        if (wait->mark && *wait->mark) post(shared, wait), count++;
    }
    return count;
}

bool waiter_look(PyObject *waiter) {
    Shared *shared = ((CudaEventWaiter *)waiter)->shared;
    if (!shared->ungiven) return false;
    pthread_mutex_lock(&shared->lock);
    bool is_open = shared->news >= 0; /* or else the marks may have been freed */
    if (is_open) {
        shared->threads_needed -= post_marked(shared, &shared->queued);
        post_marked(shared, &shared->awaited);
    }
    bool has_news = is_open && !list_is_empty(&shared->finished);
    pthread_mutex_unlock(&shared->lock);
    return has_news;
}

/* It drops the lock meanwhile, and so works from a copy. */
static void sleep_on(Shared *shared, Wait *wait) {
    wait->sleeper = ++shared->sleeps;
    list_append(&shared->awaited, &wait->in_list);
    const Wait copy = *wait;
    pthread_mutex_unlock(&shared->lock);
    int mode, status = enter_context(&copy, &mode);
    if (!status) {
        status = copy.driver.synchronize(copy.event);
        leave_context(&copy, mode);
    }
    pthread_mutex_lock(&shared->lock);
    shared->threads_needed--;
    for (List *node = shared->awaited.next; node != &shared->awaited; node = node->next) {
        Wait *unreported = LIST_OWNER(node, Wait, in_list);
        if (unreported->sleeper != copy.sleeper) continue;
        unreported->status = status;
        post(shared, unreported);
        return;
    }
}

static void *run_waiter(void *argument) {
    Shared *shared = argument;
    pthread_mutex_lock(&shared->lock);
    while (shared->news >= 0 || !list_is_empty(&shared->queued)) {
        Wait *wait = take_first(&shared->queued);
        if (wait)
            sleep_on(shared, wait);
        else
            pthread_cond_wait(&shared->wake, &shared->lock);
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

/* The calls from Python. Only they write `news`, so with the GIL they read it without the lock. */

static int to_pointer(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

static int to_driver(PyObject *packed, void *driver) {
    if (PyBytes_Size(packed) != sizeof(Driver)) return raise_value("these are not the driver's functions") != NULL;
    memcpy(driver, PyBytes_AsString(packed), sizeof(Driver));
    return true;
}

static Wait *new_wait(const Shared *shared, const Wait *fields) {
    if (shared->news < 0) return (Wait *)raise_value("the waiter is closed");
    Wait *wait = malloc(sizeof(Wait));
    if (!wait) return (Wait *)PyErr_NoMemory();
    *wait = *fields;
    list_init(&wait->in_list);
    return wait;
}

/* A wait that no thread can take is freed. */
static bool give_to_a_thread(Shared *shared, Wait *wait) {
    pthread_mutex_lock(&shared->lock);
    int error = shared->threads > shared->threads_needed ? 0 : add_thread(shared);
    bool is_taken = shared->threads > 0; /* with too few, it waits its turn */
    if (is_taken) {
        shared->threads_needed++;
        shared->ungiven++;
        list_append(&shared->queued, &wait->in_list);
        pthread_cond_signal(&shared->wake);
    }
    pthread_mutex_unlock(&shared->lock);
    if (is_taken) return true;
    free(wait);
    return raise_errno(error);
}

static PyObject *waiter_post(PyObject *self, PyObject *arguments) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    Wait fields = {0}, *wait;
    if (!PyArg_ParseTuple(arguments, "K", &fields.number) || !(wait = new_wait(shared, &fields))) return NULL;
    pthread_mutex_lock(&shared->lock);
    shared->ungiven++;
    post(shared, wait);
    pthread_mutex_unlock(&shared->lock);
    return Py_NewRef(Py_None);
}

static PyObject *waiter_post_after(PyObject *self, PyObject *arguments) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    Wait fields = {0}, *wait;
    if (!PyArg_ParseTuple(arguments, "KO&O&O&", &fields.number, to_driver, &fields.driver, to_pointer, &fields.context,
                          to_pointer, &fields.event) ||
        !(wait = new_wait(shared, &fields)))
        return NULL;
    return give_to_a_thread(shared, wait) ? Py_NewRef(Py_None) : NULL;
}

static int enqueue(const Wait *wait, Launch *launch) {
    const Driver *driver = &wait->driver;
    int status = 0;
    *wait->mark = 0;
    if (launch->table_bytes)
        status = driver->upload((uintptr_t)launch->table, launch->outbound, (size_t)launch->table_bytes, launch->stream);
    if (!status)
        status = driver->launch(launch->function, launch->blocks, 1, 1, launch->width, launch->rows, 1, 0, launch->stream,
                                &launch->argument, NULL);
    if (status) return status;
    /* CUDA puts a fence for the whole system before this write. A device that refuses it leaves the news to the event. */
    driver->write_word(launch->stream, (uintptr_t)wait->mark, 1, 0);
    return driver->record(wait->event, launch->stream);
}

/* As a rule it keeps the GIL. The calls take a few microseconds, and beside busy Python it takes 5 ms to win it back. */
static PyObject *waiter_launch(PyObject *self, PyObject *arguments) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    Wait fields = {0}, *wait;
    Launch launch;
    int may_block;
    if (!PyArg_ParseTuple(arguments, "KO&O&(O&O&O&)(O&I(II)y#)(O&O&n)p", &fields.number, to_driver, &fields.driver,
                          to_pointer, &fields.context, to_pointer, &launch.stream, to_pointer, &fields.event, to_pointer,
                          &fields.mark, to_pointer, &launch.function, &launch.blocks, &launch.width, &launch.rows,
                          &launch.argument, &(Py_ssize_t){0}, to_pointer, &launch.table, to_pointer, &launch.outbound,
                          &launch.table_bytes, &may_block) ||
        !(wait = new_wait(shared, &fields)))
        return NULL;
    PyThreadState *thread = may_block ? PyEval_SaveThread() : NULL;
    int mode, status = enter_context(wait, &mode);
    if (!status) {
        status = enqueue(wait, &launch);
        leave_context(wait, mode);
    }
    if (thread) PyEval_RestoreThread(thread);
    if (status)
        free(wait);
    else if (!give_to_a_thread(shared, wait))
        return NULL;
    return PyLong_FromLong(status);
}

static PyObject *waiter_finished(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    PyObject *news = PyList_New(0);
    while (news && shared->ungiven && shared->news >= 0) {
        pthread_mutex_lock(&shared->lock);
        Wait *wait = take_first(&shared->finished);
        pthread_mutex_unlock(&shared->lock);
        if (!wait) break;
        shared->ungiven--;
        PyObject *pair = Py_BuildValue("Ki", wait->number, wait->status);
        free(wait);
        if (!pair || PyList_Append(news, pair)) Py_CLEAR(news);
        Py_XDECREF(pair);
    }
    return news;
}

/* In a forked child the lock may be held by a thread that no longer exists. */
static bool is_forked(PyObject *self) { return ((CudaEventWaiter *)self)->owner != getpid(); }

static void close_waiter(Shared *shared, bool waits) {
    pthread_mutex_lock(&shared->lock);
    shared->news = -1;
    pthread_cond_broadcast(&shared->wake);
    pthread_mutex_unlock(&shared->lock);
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(&shared->lock);
    while (shared->threads > (waits ? 0 : shared->threads_needed)) pthread_cond_wait(&shared->thread_ended, &shared->lock);
    pthread_mutex_unlock(&shared->lock);
    Py_END_ALLOW_THREADS
}

static PyObject *waiter_close(PyObject *self, PyObject *waits) {
    if (!is_forked(self)) close_waiter(((CudaEventWaiter *)self)->shared, waits == Py_True);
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
    list_init(&shared->awaited);
    list_init(&shared->finished);
    return (PyObject *)waiter;
}

static void waiter_dealloc(PyObject *self) {
    Shared *shared = ((CudaEventWaiter *)self)->shared;
    if (shared && !is_forked(self)) {
        if (shared->news >= 0) close_waiter(shared, false);
        pthread_mutex_lock(&shared->lock);
        shared->is_abandoned = true;
        unlock_or_free(shared);
    }
    free_object(self);
}

static PyMethodDef waiter_methods[] = {
    {"post", waiter_post, METH_VARARGS, NULL},
    {"post_after", waiter_post_after, METH_VARARGS, NULL},
    {"launch", waiter_launch, METH_VARARGS, NULL},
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
