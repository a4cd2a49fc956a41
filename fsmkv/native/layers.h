/* Where a cache's bytes lie. It never changes, so threads read it without a lock. */
#pragma once

#include "glue.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { BLOCK_AXIS, KV_AXIS, HEAD_AXIS, TOKEN_AXIS, DIM_AXIS, AXIS_COUNT };

/* Unsigned, so that a negative stride wraps around to the right address. */
typedef struct {
    uint64_t address;
    uint64_t strides[AXIS_COUNT];
} Layer;

enum { NO_PROCESS = -1 }; /* The kernel refuses to read there. */

typedef struct {
    PyObject_HEAD
    pid_t pid; /* 0 for this process */
    bool writable;
    uint64_t itemsize;
    uint64_t shape[AXIS_COUNT];
    size_t count;
    Layer *rows;
    Py_buffer *buffers; /* NULL for another process's */
} Layers;

PyObject *layers_at(PyObject *module, PyObject *arguments);
PyObject *locate(PyObject *module, PyObject *owner);
PyObject *read_process(PyObject *module, PyObject *arguments);
PyObject *remote_layers(PyObject *module, PyObject *arguments);
