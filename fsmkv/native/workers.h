/* What the two files behind `native.Workers` share. All of it needs the GIL. */
#pragma once

#include "copiers.h"
#include "streams.h"

typedef struct {
    PyObject_HEAD
    pid_t owner;
    bool open;
    Jobs jobs;
    Copiers copiers;
    Streams streams;
    Py_buffer buffer_memory;
} Workers;

static inline bool lock(Workers *workers) {
    if (!workers->open) return raise_value("the workers are closed");
    pthread_mutex_lock(&workers->jobs.lock);
    return true;
}

static inline void unlock(Workers *workers) { pthread_mutex_unlock(&workers->jobs.lock); }

/* In workers.c. A job that is not accepted is freed. */
Job *new_job(uint64_t number, PyObject *sources, PyObject *targets, const uint64_t *window);
PyObject *submit(Workers *workers, Job *job, const int *stream_handle);
PyObject *copy_at_once(PyObject *module, PyObject *arguments);

/* In receive_buffers.c. */
PyObject *workers_set_receive_buffers(PyObject *self, PyObject *memory);
PyObject *workers_receive_buffered(PyObject *self, PyObject *arguments);
PyObject *workers_filled_buffers(PyObject *self, PyObject *unused);
PyObject *workers_release_buffer(PyObject *self, PyObject *place);
