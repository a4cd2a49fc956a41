/* Python's stable ABI, and the types that this module defines with it. */
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

extern PyType_Spec waiter_spec, heartbeat_sender_spec, heartbeat_monitor_spec, mapping_spec, signal_writer_spec;
extern PyType_Spec block_counts_spec, board_spec, mutex_spec, outcome_cell_spec, outcome_queue_spec;
extern PyType_Spec poller_spec, layers_spec, words_spec, workers_spec;
extern PyTypeObject *board_type, *layers_type, *mutex_type, *outcome_cell_type, *poller_type;
extern PyTypeObject *waiter_type, *words_type, *workers_type;

static inline PyObject *raise_errno(int error) {
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static inline PyObject *raise_value(const char *problem) {
    PyErr_SetString(PyExc_ValueError, problem);
    return NULL;
}

static inline void close_descriptor(int *descriptor) {
    if (*descriptor >= 0) close(*descriptor);
    *descriptor = -1;
}

/* The end of a heap type's deallocator. */
static inline void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}
