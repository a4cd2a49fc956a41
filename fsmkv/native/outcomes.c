/* Outcomes on their way to callers.
 *
 * It is C so that each method is one step: neither another thread nor a signal's handler sees one half done.
 * A method that waits runs the handlers before it collects anything. Every field needs the GIL. */
#include "glue.h"
#include "clock.h"
#include "list.h"
#include "poller.h"

#include <sys/eventfd.h>

typedef enum {
    OPEN,    /* it has no outcome yet */
    CLAIMED, /* it has one, which is kept for those who wait for this very cell */
    QUEUED,  /* `poll` will give it */
    COLLECTED,
} State;

typedef struct {
    PyObject_HEAD
    State state;
    PyObject *outcome, *when_polled;
    PyObject *claims; /* a set, once there has been a waiter that does not block */
    int waiters;      /* that block */
    Condition filled;
    uint64_t arrival;
    List in_queue; /* which then has a reference to it */
} Cell;

typedef struct {
    PyObject_HEAD
    List cells; /* in order of arrival */
    Py_ssize_t count, wanted; /* the fewest for which a poller sleeps */
    Condition grown;
    uint64_t arrivals;
    int readable; /* an eventfd, or -1 */
    bool is_closed;
    PyObject *poller; /* or NULL */
} Queue;

static Cell *cell_at(List *node) { return LIST_OWNER(node, Cell, in_queue); }

static void wake_pollers(Queue *queue) {
    queue->wanted = PY_SSIZE_T_MAX;
    condition_notify(&queue->grown);
}

/* Queues a claimed outcome for which nobody waits. It goes ahead of those that have come since. */
static void queue_unless_awaited(Queue *queue, Cell *cell) {
    if (cell->state != CLAIMED || cell->waiters || (cell->claims && PySet_Size(cell->claims))) return;
    List *next = &queue->cells;
    while (next->previous != &queue->cells && cell_at(next->previous)->arrival > cell->arrival) next = next->previous;
    list_append(next, &cell->in_queue);
    Py_INCREF((PyObject *)cell);
    cell->state = QUEUED;
    if (!queue->count++ && queue->readable >= 0) eventfd_write(queue->readable, 1);
    if (queue->count >= queue->wanted) wake_pollers(queue);
}

static void collect(Queue *queue, Cell *cell) {
    bool was_queued = cell->state == QUEUED;
    cell->state = COLLECTED;
    if (!was_queued) return;
    list_remove(&cell->in_queue);
    if (!--queue->count && queue->readable >= 0) eventfd_read(queue->readable, &(eventfd_t){0});
    Py_DECREF(cell);
}

static PyObject *fill(Queue *queue, Cell *cell, PyObject *outcome, State state, uint64_t arrival) {
    if (cell->state != OPEN) return raise_value("the cell already has an outcome");
    cell->outcome = Py_NewRef(outcome);
    cell->arrival = arrival;
    cell->state = state;
    queue_unless_awaited(queue, cell);
    condition_notify(&cell->filled);
    return cell->claims ? PySequence_Tuple(cell->claims) : PyTuple_New(0);
}

static PyObject *queue_put(PyObject *self, PyObject *arguments) {
    Queue *queue = (Queue *)self;
    Cell *cell;
    PyObject *outcome;
    if (!PyArg_ParseTuple(arguments, "O!O", outcome_cell_type, &cell, &outcome)) return NULL;
    return fill(queue, cell, outcome, CLAIMED, ++queue->arrivals);
}

static PyObject *queue_replace(PyObject *self, PyObject *arguments) {
    Queue *queue = (Queue *)self;
    Cell *earlier, *cell;
    PyObject *outcome;
    PyTypeObject *type = outcome_cell_type;
    if (!PyArg_ParseTuple(arguments, "O!O!O", type, &earlier, type, &cell, &outcome)) return NULL;
    State state = earlier->state == QUEUED ? CLAIMED : COLLECTED;
    collect(queue, earlier);
    return fill(queue, cell, outcome, state, earlier->arrival);
}

static PyObject *queue_poll(PyObject *self, PyObject *arguments) {
    Queue *queue = (Queue *)self;
    double timeout;
    Py_ssize_t at_least, at_most;
    if (!PyArg_ParseTuple(arguments, "dnn", &timeout, &at_least, &at_most)) return NULL;
    double deadline = monotonic_seconds() + timeout;
    while (queue->count < at_least && !queue->is_closed && monotonic_seconds() < deadline) {
        if (at_least < queue->wanted) queue->wanted = at_least;
        if (!attend_or_wait(queue->poller, &queue->grown, deadline)) return NULL;
    }
    PyObject *outcomes = PyList_New(0), *actions = PyList_New(0);
    for (; outcomes && actions && queue->count && at_most; at_most--) {
        Cell *cell = cell_at(queue->cells.next);
        if (PyList_Append(outcomes, cell->outcome)) break;
        if (cell->when_polled && PyList_Append(actions, cell->when_polled)) break;
        collect(queue, cell);
    }
    for (Py_ssize_t index = 0; !PyErr_Occurred() && index < PyList_Size(actions); index++)
        Py_XDECREF(PyObject_CallNoArgs(PyList_GetItem(actions, index)));
    Py_XDECREF(actions);
    if (PyErr_Occurred()) Py_CLEAR(outcomes);
    return outcomes;
}

static PyObject *queue_peek(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    List *cells = &((Queue *)self)->cells;
    PyObject *outcomes = PyList_New(0);
    for (List *node = cells->next; outcomes && node != cells; node = node->next)
        if (PyList_Append(outcomes, cell_at(node)->outcome)) Py_CLEAR(outcomes);
    return outcomes;
}

static PyObject *queue_wait(PyObject *self, PyObject *arguments) {
    Cell *cell;
    double timeout;
    if (!PyArg_ParseTuple(arguments, "O!d", outcome_cell_type, &cell, &timeout)) return NULL;
    double deadline = monotonic_seconds() + timeout;
    bool is_interrupted = false;
    cell->waiters++;
    while (!is_interrupted && cell->state == OPEN && monotonic_seconds() < deadline)
        is_interrupted = !attend_or_wait(((Queue *)self)->poller, &cell->filled, deadline);
    cell->waiters--;
    if (is_interrupted) {
        queue_unless_awaited((Queue *)self, cell);
        return NULL;
    }
    if (cell->state == OPEN) return Py_NewRef(Py_None);
    collect((Queue *)self, cell);
    return Py_NewRef(cell->outcome);
}

static PyObject *queue_claim(PyObject *Py_UNUSED(self), PyObject *arguments) {
    Cell *cell;
    PyObject *token;
    if (!PyArg_ParseTuple(arguments, "O!O", outcome_cell_type, &cell, &token)) return NULL;
    PyObject *empty = PySet_New(NULL); /* first, as allocating may run other threads */
    if (!empty) return NULL;
    if (!cell->claims) cell->claims = Py_NewRef(empty);
    Py_DECREF(empty);
    return PySet_Add(cell->claims, token) ? NULL : Py_NewRef(Py_None);
}

static PyObject *queue_unclaim(PyObject *self, PyObject *arguments) {
    Cell *cell;
    PyObject *token;
    if (!PyArg_ParseTuple(arguments, "O!O", outcome_cell_type, &cell, &token)) return NULL;
    if (cell->claims && PySet_Discard(cell->claims, token) < 0) return NULL;
    queue_unless_awaited((Queue *)self, cell);
    return Py_NewRef(Py_None);
}

static PyObject *queue_fileno(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Queue *queue = (Queue *)self;
    if (queue->is_closed) return Py_NewRef(Py_None);
    if (queue->readable < 0) queue->readable = eventfd(queue->count > 0, EFD_CLOEXEC | EFD_NONBLOCK);
    return queue->readable < 0 ? raise_errno(errno) : PyLong_FromLong(queue->readable);
}

static PyObject *queue_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Queue *queue = (Queue *)self;
    close_descriptor(&queue->readable);
    queue->is_closed = true;
    wake_pollers(queue);
    return Py_NewRef(Py_None);
}

static Py_ssize_t queue_length(PyObject *self) { return ((Queue *)self)->count; }

static PyObject *queue_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *poller = NULL;
    if (!PyArg_ParseTuple(arguments, "|O!", poller_type, &poller)) return NULL;
    Queue *queue = (Queue *)PyType_GenericAlloc(type, 0);
    if (!queue) return NULL;
    queue->poller = Py_XNewRef(poller);
    list_init(&queue->cells);
    queue->wanted = PY_SSIZE_T_MAX;
    queue->readable = -1;
    return (PyObject *)queue;
}

static void queue_dealloc(PyObject *self) {
    Queue *queue = (Queue *)self;
    while (queue->count) collect(queue, cell_at(queue->cells.next));
    close_descriptor(&queue->readable);
    Py_XDECREF(queue->poller);
    free_object(self);
}

static PyMethodDef queue_methods[] = {
    {"put", queue_put, METH_VARARGS, NULL},
    {"replace", queue_replace, METH_VARARGS, NULL},
    {"poll", queue_poll, METH_VARARGS, NULL},
    {"peek", queue_peek, METH_NOARGS, NULL},
    {"wait", queue_wait, METH_VARARGS, NULL},
    {"claim", queue_claim, METH_VARARGS, NULL},
    {"unclaim", queue_unclaim, METH_VARARGS, NULL},
    {"fileno", queue_fileno, METH_NOARGS, NULL},
    {"close", queue_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec outcome_queue_spec = {
    .name = "fsmkv.native.OutcomeQueue",
    .basicsize = sizeof(Queue),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, queue_new},
                             {Py_tp_dealloc, queue_dealloc},
                             {Py_tp_methods, queue_methods},
                             {Py_sq_length, queue_length},
                             {0}},
};

static PyObject *cell_outcome(PyObject *self, void *Py_UNUSED(closure)) {
    Cell *cell = (Cell *)self;
    return Py_NewRef(cell->state == OPEN ? Py_None : cell->outcome);
}

static int cell_set_when_polled(PyObject *self, PyObject *action, void *Py_UNUSED(closure)) {
    PyObject *old = ((Cell *)self)->when_polled;
    ((Cell *)self)->when_polled = action == Py_None ? NULL : Py_XNewRef(action);
    Py_XDECREF(old);
    return 0;
}

static void cell_dealloc(PyObject *self) {
    Cell *cell = (Cell *)self;
    Py_XDECREF(cell->outcome);
    Py_XDECREF(cell->when_polled);
    Py_XDECREF(cell->claims);
    free_object(self);
}

static PyGetSetDef cell_attributes[] = {
    {"outcome", cell_outcome, NULL, NULL, NULL},
    {"when_polled", NULL, cell_set_when_polled, NULL, NULL},
    {0},
};

PyType_Spec outcome_cell_spec = {
    .name = "fsmkv.native.OutcomeCell",
    .basicsize = sizeof(Cell),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, cell_dealloc}, {Py_tp_getset, cell_attributes}, {0}},
};
