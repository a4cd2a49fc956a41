#include "workers.h"

Berth *landing_enter(Landing *landing, uint64_t job, uint64_t offset) {
    Berth *vacant = NULL;
    for (Berth *berth = landing->berths; berth < landing->berths + landing->count; berth++) {
        bool continues = berth->job == job && berth->offset + berth->length == offset && offset % BERTH_BYTES;
        if (berth->state == BERTH_LANDED && continues) {
            berth->state = BERTH_BUSY;
            return berth;
        }
        if (berth->state == BERTH_FREE && !vacant) vacant = berth;
    }
    if (vacant) *vacant = (Berth){.state = BERTH_BUSY, .job = job, .offset = offset};
    return vacant;
}

void landing_leave(Berth *berth, uint64_t moved) {
    berth->length += moved;
    berth->state = berth->length ? BERTH_LANDED : BERTH_FREE;
}

PyObject *workers_open_landing(PyObject *self, PyObject *memory) {
    Workers *workers = (Workers *)self;
    Py_buffer buffer;
    if (PyObject_GetBuffer(memory, &buffer, PyBUF_WRITABLE)) return NULL;
    /* With more berths than threads, a lane that waits always leaves Python one to empty. */
    uint64_t count = least((uint64_t)buffer.len / BERTH_BYTES, MAX_BERTHS);
    const char *problem = workers->landing.obj                            ? "the landing is already open"
                          : count <= (uint64_t)workers->streams.wanted ? "the landing is too small"
                                                                       : NULL;
    if (problem || !lock(workers)) {
        PyBuffer_Release(&buffer);
        return problem ? raise_value(problem) : NULL;
    }
    workers->landing = buffer;
    workers->streams.landing = (Landing){.memory = buffer.buf, .count = (int)count};
    unlock(workers);
    return Py_NewRef(Py_None);
}

PyObject *workers_receive_into_landing(PyObject *self, PyObject *arguments) {
    Workers *workers = (Workers *)self;
    unsigned long long number;
    long long bytes;
    int stream;
    if (!PyArg_ParseTuple(arguments, "KiL", &number, &stream, &bytes)) return NULL;
    if (!workers->landing.obj) return raise_value("there is no landing");
    if (bytes < 1) return raise_value("a job needs bytes");
    Job *job = new_job(number, NULL, NULL, NULL);
    if (job) {
        job->lands = true;
        job->bytes = job->target.bytes = (uint64_t)bytes;
    }
    return submit(workers, job, &stream);
}

PyObject *workers_landed(PyObject *self, PyObject *Py_UNUSED(unused)) {
    Workers *workers = (Workers *)self;
    Landing *landing = &workers->streams.landing;
    const Berth *taken[MAX_BERTHS];
    Py_ssize_t count = 0;
    if (!lock(workers)) return NULL;
    for (Berth *berth = landing->berths; berth < landing->berths + landing->count; berth++) {
        if (berth->state != BERTH_LANDED) continue;
        berth->state = BERTH_HANDED_OVER;
        taken[count++] = berth;
    }
    unlock(workers);
    PyObject *listed = PyList_New(count);
    for (Py_ssize_t index = 0; listed && index < count; index++) {
        const Berth *berth = taken[index];
        unsigned long long fields[] = {berth->job, berth->offset, berth->length,
                                       landing_place(landing, berth, berth->offset)};
        PyObject *entry = Py_BuildValue("KKKK", fields[0], fields[1], fields[2], fields[3]);
        if (!entry || PyList_SetItem(listed, index, entry)) Py_CLEAR(listed);
    }
    return listed;
}

PyObject *workers_vacate(PyObject *self, PyObject *place) {
    Workers *workers = (Workers *)self;
    Landing *landing = &workers->streams.landing;
    size_t index = PyLong_AsSize_t(place) / BERTH_BYTES;
    if (PyErr_Occurred() || !lock(workers)) return NULL;
    bool is_held = index < (size_t)landing->count && landing->berths[index].state == BERTH_HANDED_OVER;
    if (is_held) {
        landing->berths[index].state = BERTH_FREE;
        streams_resume(&workers->streams);
    }
    unlock(workers);
    return is_held ? Py_NewRef(Py_None) : raise_value("that berth was not handed over");
}
