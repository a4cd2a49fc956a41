/* The Python face of the copiers and streams. A job holds Python objects, so only this file frees one. */
#include "workers.h"

#include <sys/eventfd.h>

static void free_job(Job *job) {
    side_release(&job->source);
    side_release(&job->target);
    PyBuffer_Release(&job->sum);
    free(job);
}

/* The shorter side is moved whole, and meets the longer one at `offset`. */
static const char *open_window(Job *job, uint64_t offset) {
    bool packs = job->source.bytes > job->target.bytes;
    job->bytes = least(job->source.bytes, job->target.bytes);
    *(packs ? &job->source_start : &job->target_start) = offset;
    uint64_t slack = (packs ? job->source.bytes : job->target.bytes) - job->bytes;
    return offset > slack ? "the window is outside the plans" : NULL;
}

static const char *unsafe_use(const Job *job, bool windowed) {
    bool is_copy = job->source.count && job->target.count;
    if (is_copy && !windowed && job->source.bytes != job->target.bytes)
        return "the sources and targets differ in length";
    for (size_t index = 0; index < job->target.count; index++)
        if (!job->target.plans[index].layers->writable) return "a target is read-only";
    for (size_t index = 0; index < job->source.count; index++)
        if (job->source.plans[index].layers->pid != (is_copy ? job->source.plans[0].layers->pid : 0))
            return "a source is in the wrong process";
    return NULL;
}

Job *new_job(uint64_t number, PyObject *sources, PyObject *targets, const uint64_t *window) {
    Job *job = job_create(number);
    if (!job) return (Job *)PyErr_NoMemory();
    if ((!sources || side_parse(&job->source, sources)) && (!targets || side_parse(&job->target, targets))) {
        job->bytes = sources ? job->source.bytes : job->target.bytes;
        const char *problem = unsafe_use(job, window);
        if (!problem && window) problem = open_window(job, *window);
        if (!problem) return job;
        raise_value(problem);
    }
    free_job(job);
    return NULL;
}

PyObject *submit(Workers *workers, Job *job, const int *stream_handle) {
    if (!job) return NULL;
    if (!lock(workers)) {
        free_job(job);
        return NULL;
    }
    Stream *stream = stream_handle ? streams_find(&workers->streams, *stream_handle) : NULL;
    const char *problem = stream_handle && !stream               ? "there is no such stream"
                          : jobs_find(&workers->jobs, job->number) ? "that job is already running"
                                                                   : NULL;
    if (!problem) {
        jobs_add(&workers->jobs, job);
        if (stream)
            streams_submit(&workers->streams, stream, job);
        else
            copiers_submit(&workers->copiers, job);
    }
    unlock(workers);
    if (!problem) return Py_NewRef(Py_None);
    free_job(job);
    return raise_value(problem);
}

static PyObject *workers_copy(PyObject *self, PyObject *arguments) {
    unsigned long long number;
    PyObject *sources, *targets;
    if (!PyArg_ParseTuple(arguments, "KOO", &number, &sources, &targets)) return NULL;
    return submit((Workers *)self, new_job(number, sources, targets, NULL), NULL);
}

PyObject *copy_at_once(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sources, *targets;
    unsigned long long most = UINT64_MAX;
    if (!PyArg_ParseTuple(arguments, "OO|K", &sources, &targets, &most)) return NULL;
    Job *job = new_job(0, sources, targets, NULL);
    if (!job) return NULL;
    bool is_remote = job->source.plans[0].layers->pid;
    bool is_copied = !is_remote && job->bytes <= most && copy_here(job, 0, job->bytes);
    free_job(job);
    return is_remote ? raise_value("a source is in the wrong process") : PyBool_FromLong(is_copied);
}

static bool hold_sum(Job *job, PyObject *sum, uint64_t following) {
    if (job->source.plans[0].layers->pid) return raise_value("a source is in the wrong process");
    if (PyObject_GetBuffer(sum, &job->sum, PyBUF_WRITABLE)) return false;
    job->following = following;
    return job->sum.len == sizeof(uint32_t) || raise_value("a sum has four bytes");
}

static PyObject *workers_copy_window(PyObject *self, PyObject *arguments) {
    unsigned long long number, offset, following = 0;
    PyObject *sources, *targets, *sum = Py_None;
    if (!PyArg_ParseTuple(arguments, "KOOK|OK", &number, &sources, &targets, &offset, &sum, &following)) return NULL;
    Job *job = new_job(number, sources, targets, &(uint64_t){offset});
    if (job && sum != Py_None && !hold_sum(job, sum, following)) {
        free_job(job);
        return NULL;
    }
    return submit((Workers *)self, job, NULL);
}

static PyObject *workers_send(PyObject *self, PyObject *arguments) {
    unsigned long long number, tag, offset = 0;
    int stream;
    PyObject *sources;
    if (!PyArg_ParseTuple(arguments, "KiKO|K", &number, &stream, &tag, &sources, &offset)) return NULL;
    Job *job = new_job(number, sources, NULL, NULL);
    if (job) {
        job->tag = tag;
        job->target_start = offset;
    }
    return submit((Workers *)self, job, &stream);
}

static PyObject *workers_receive(PyObject *self, PyObject *arguments) {
    unsigned long long number;
    int stream;
    PyObject *targets;
    if (!PyArg_ParseTuple(arguments, "KiO", &number, &stream, &targets)) return NULL;
    return submit((Workers *)self, new_job(number, NULL, targets, NULL), &stream);
}

static PyObject *workers_stop(PyObject *self, PyObject *arguments) {
    Workers *workers = (Workers *)self;
    unsigned long long number;
    if (!PyArg_ParseTuple(arguments, "K", &number) || !lock(workers)) return NULL;
    Job *job = jobs_find(&workers->jobs, number);
    if (job) jobs_halt(&workers->jobs, job, ECANCELED);
    unlock(workers);
    return Py_NewRef(Py_None);
}

static PyObject *workers_moved(PyObject *self, PyObject *arguments) {
    Workers *workers = (Workers *)self;
    unsigned long long number;
    if (!PyArg_ParseTuple(arguments, "K", &number) || !lock(workers)) return NULL;
    const Job *job = jobs_find(&workers->jobs, number);
    uint64_t moved = job && !job->error ? job->moved : 0;
    unlock(workers);
    return PyLong_FromUnsignedLongLong(moved);
}

static PyObject *workers_open_stream(PyObject *self, PyObject *arguments) {
    Workers *workers = (Workers *)self;
    unsigned long long number;
    PyObject *listed;
    int sockets[MAX_LANES], rings = -1, is_first = false, is_checked = true;
    if (!PyArg_ParseTuple(arguments, "KO!|ipp", &number, &PyList_Type, &listed, &rings, &is_first, &is_checked))
        return NULL;
    Py_ssize_t count = PyList_Size(listed);
    if (count < 1 || count > MAX_LANES) return raise_value("a stream has from 1 to 8 sockets");
    for (Py_ssize_t index = 0; index < count; index++) {
        PyObject *socket = PyList_GetItem(listed, index);
        if (!socket || (sockets[index] = PyObject_AsFileDescriptor(socket)) < 0) return NULL;
    }
    if (!lock(workers)) return NULL;
    int error = streams_open(&workers->streams, number, sockets, (int)count, rings, is_first, is_checked);
    unlock(workers);
    return error ? raise_errno(error) : PyLong_FromLong(sockets[0]);
}

/* It waits for at most one non-blocking system call a lane, which is not worth giving up the GIL for. */
static PyObject *workers_close_stream(PyObject *self, PyObject *arguments) {
    Workers *workers = (Workers *)self;
    int handle;
    if (!PyArg_ParseTuple(arguments, "i", &handle) || !lock(workers)) return NULL;
    Stream *stream = streams_find(&workers->streams, handle);
    if (stream) streams_close(&workers->streams, stream);
    unlock(workers);
    return Py_NewRef(Py_None);
}

/* Takes one piece of news at a time, since Python must not run under the lock. */
static bool take_news(Workers *workers, Job **job, uint64_t *number, int *error) {
    Jobs *jobs = &workers->jobs;
    List *broken = &workers->streams.broken;
    *job = NULL;
    if (!list_is_empty(&jobs->finished)) {
        *job = LIST_OWNER(jobs->finished.next, Job, in_queue);
        list_remove(&(*job)->in_queue);
        *number = (*job)->number;
        *error = (*job)->error;
    } else if (!list_is_empty(broken)) {
        Stream *stream = LIST_OWNER(broken->next, Stream, in_broken);
        list_remove(&stream->in_broken);
        *number = stream->number;
        *error = stream->error;
    } else {
        jobs->has_news = false;
        eventfd_read(jobs->news, &(eventfd_t){0});
        return false;
    }
    return true;
}

static PyObject *workers_finished(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Workers *workers = (Workers *)self;
    PyObject *news = PyList_New(0);
    while (news && lock(workers)) {
        Job *job;
        uint64_t number;
        int error;
        bool any = take_news(workers, &job, &number, &error);
        unlock(workers);
        if (!any) return news;
        if (job) free_job(job);
        PyObject *pair = Py_BuildValue("Ki", (unsigned long long)number, error);
        if (!pair || PyList_Append(news, pair)) Py_CLEAR(news);
        Py_XDECREF(pair);
    }
    Py_XDECREF(news);
    return NULL;
}

static PyObject *workers_fileno(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const Workers *workers = (Workers *)self;
    return workers->open ? PyLong_FromLong(workers->jobs.news) : raise_value("the workers are closed");
}

static void end_threads_and_jobs(Workers *workers) {
    Jobs *jobs = &workers->jobs;
    pthread_mutex_lock(&jobs->lock);
    jobs->closing = true;
    pthread_mutex_unlock(&jobs->lock);
    copiers_join(&workers->copiers);
    streams_join(&workers->streams);
    jobs_halt_all(jobs);
    while (!list_is_empty(&jobs->finished)) {
        Job *job = LIST_OWNER(jobs->finished.next, Job, in_queue);
        list_remove(&job->in_queue);
        free_job(job);
    }
}

static void close_workers(Workers *workers) {
    if (!workers->open) return;
    workers->open = false;
    /* In a forked child the lock may be held by a thread that no longer exists. */
    if (workers->owner == getpid()) end_threads_and_jobs(workers);
    streams_close_descriptors(&workers->streams);
    close(workers->jobs.news);
    PyBuffer_Release(&workers->buffer_memory);
}

static PyObject *workers_close(PyObject *self, PyObject *Py_UNUSED(unused)) {
    close_workers((Workers *)self);
    return Py_NewRef(Py_None);
}

static PyObject *workers_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int threads;
    if (!PyArg_ParseTuple(arguments, "i", &threads)) return NULL;
    if (threads < 1 || threads > MAX_THREADS) return raise_value("there can be from 1 to 16 threads");
    Workers *workers = (Workers *)PyType_GenericAlloc(type, 0);
    if (!workers) return NULL;
    if ((workers->jobs.news = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0) {
        raise_errno(errno);
        Py_DECREF(workers);
        return NULL;
    }
    workers->owner = getpid();
    workers->open = true;
    pthread_mutex_init(&workers->jobs.lock, NULL);
    list_init(&workers->jobs.finished);
    copiers_init(&workers->copiers, &workers->jobs, threads);
    int error = streams_init(&workers->streams, &workers->jobs, threads);
    if (!error) return (PyObject *)workers;
    Py_DECREF(workers);
    return raise_errno(error);
}

static void workers_dealloc(PyObject *self) {
    close_workers((Workers *)self);
    free_object(self);
}

static PyMethodDef workers_methods[] = {
    {"copy", workers_copy, METH_VARARGS, NULL},
    {"copy_window", workers_copy_window, METH_VARARGS, NULL},
    {"send", workers_send, METH_VARARGS, NULL},
    {"receive", workers_receive, METH_VARARGS, NULL},
    {"set_receive_buffers", workers_set_receive_buffers, METH_O, NULL},
    {"receive_buffered", workers_receive_buffered, METH_VARARGS, NULL},
    {"filled_buffers", workers_filled_buffers, METH_NOARGS, NULL},
    {"release_buffer", workers_release_buffer, METH_O, NULL},
    {"stop", workers_stop, METH_VARARGS, NULL},
    {"moved", workers_moved, METH_VARARGS, NULL},
    {"open_stream", workers_open_stream, METH_VARARGS, NULL},
    {"close_stream", workers_close_stream, METH_VARARGS, NULL},
    {"finished", workers_finished, METH_NOARGS, NULL},
    {"fileno", workers_fileno, METH_NOARGS, NULL},
    {"close", workers_close, METH_NOARGS, NULL},
    {0},
};

PyType_Spec workers_spec = {
    .name = "fsmkv.native.Workers",
    .basicsize = sizeof(Workers),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, workers_new},
                             {Py_tp_dealloc, workers_dealloc},
                             {Py_tp_methods, workers_methods},
                             {0}},
};
