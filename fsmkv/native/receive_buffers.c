#include "workers.h"

ReceiveBuffer *buffers_enter(ReceiveBuffers *buffers, uint64_t job, uint64_t offset) {
    ReceiveBuffer *vacant = NULL;
    for (ReceiveBuffer *buffer = buffers->all; buffer < buffers->all + buffers->count; buffer++) {
        bool continues =
            buffer->job == job && buffer->offset + buffer->length == offset && offset % RECEIVE_BUFFER_BYTES;
        if (buffer->state == BUFFER_FILLED && continues) {
            buffer->state = BUFFER_BUSY;
            return buffer;
        }
        if (buffer->state == BUFFER_FREE && !vacant) vacant = buffer;
    }
    if (vacant) *vacant = (ReceiveBuffer){.state = BUFFER_BUSY, .job = job, .offset = offset};
    return vacant;
}

void buffers_leave(ReceiveBuffer *buffer, uint64_t moved) {
    buffer->length += moved;
    buffer->state = buffer->length ? BUFFER_FILLED : BUFFER_FREE;
}

PyObject *workers_set_receive_buffers(PyObject *self, PyObject *memory) {
    Workers *workers = (Workers *)self;
    Py_buffer view;
    if (PyObject_GetBuffer(memory, &view, PyBUF_WRITABLE)) return NULL;
    /* With more buffers than threads, a lane that waits always leaves Python one to empty. */
    uint64_t count = least((uint64_t)view.len / RECEIVE_BUFFER_BYTES, MAX_RECEIVE_BUFFERS);
    const char *problem = workers->buffer_memory.obj                   ? "there are receive buffers already"
                          : count <= (uint64_t)workers->streams.wanted ? "there are too few receive buffers"
                                                                       : NULL;
    if (problem || !lock(workers)) {
        PyBuffer_Release(&view);
        return problem ? raise_value(problem) : NULL;
    }
    workers->buffer_memory = view;
    workers->streams.buffers = (ReceiveBuffers){.memory = view.buf, .count = (int)count};
    unlock(workers);
    return Py_NewRef(Py_None);
}

PyObject *workers_receive_buffered(PyObject *self, PyObject *arguments) {
    Workers *workers = (Workers *)self;
    unsigned long long number;
    long long bytes;
    int stream;
    if (!PyArg_ParseTuple(arguments, "KiL", &number, &stream, &bytes)) return NULL;
    if (!workers->buffer_memory.obj) return raise_value("there are no receive buffers");
    if (bytes < 1) return raise_value("a job needs bytes");
    Job *job = new_job(number, NULL, NULL, NULL);
    if (job) {
        job->is_buffered = true;
        job->bytes = job->target.bytes = (uint64_t)bytes;
    }
    return submit(workers, job, &stream);
}

PyObject *workers_filled_buffers(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Workers *workers = (Workers *)self;
    ReceiveBuffers *buffers = &workers->streams.buffers;
    const ReceiveBuffer *taken[MAX_RECEIVE_BUFFERS];
    Py_ssize_t count = 0;
    if (!lock(workers)) return NULL;
    for (ReceiveBuffer *buffer = buffers->all; buffer < buffers->all + buffers->count; buffer++) {
        if (buffer->state != BUFFER_FILLED) continue;
        buffer->state = BUFFER_HANDED_OVER;
        taken[count++] = buffer;
    }
    unlock(workers);
    PyObject *listed = PyList_New(count);
    for (Py_ssize_t index = 0; listed && index < count; index++) {
        const ReceiveBuffer *buffer = taken[index];
        unsigned long long fields[] = {buffer->job, buffer->offset, buffer->length,
                                       buffers_place(buffers, buffer, buffer->offset)};
        PyObject *entry = Py_BuildValue("KKKK", fields[0], fields[1], fields[2], fields[3]);
        if (!entry || PyList_SetItem(listed, index, entry)) Py_CLEAR(listed);
    }
    return listed;
}

PyObject *workers_release_buffer(PyObject *self, PyObject *place) {
    Workers *workers = (Workers *)self;
    ReceiveBuffers *buffers = &workers->streams.buffers;
    size_t index = PyLong_AsSize_t(place) / RECEIVE_BUFFER_BYTES;
    if (PyErr_Occurred() || !lock(workers)) return NULL;
    bool is_held = index < (size_t)buffers->count && buffers->all[index].state == BUFFER_HANDED_OVER;
    if (is_held) {
        buffers->all[index].state = BUFFER_FREE;
        streams_resume(&workers->streams);
    }
    unlock(workers);
    return is_held ? Py_NewRef(Py_None) : raise_value("that buffer was not handed over");
}
