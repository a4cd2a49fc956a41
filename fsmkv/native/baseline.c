#include "baseline.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static bool all_inside(const Py_buffer *indices, const Py_buffer *pool, Py_ssize_t piece_bytes) {
    const int64_t *index = indices->buf;
    const int64_t pieces = pool->len / piece_bytes;
    for (size_t i = 0; i < (size_t)indices->len / sizeof *index; i++)
        if (index[i] < 0 || index[i] >= pieces) return false;
    return true;
}

PyObject *memcpy_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer destination, written, source, read;
    Py_ssize_t piece_bytes;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*n", &destination, &written, &source, &read, &piece_bytes)) return NULL;

    const bool valid = piece_bytes > 0 && written.len == read.len &&
                       all_inside(&written, &destination, piece_bytes) && all_inside(&read, &source, piece_bytes);
    if (valid) {
        const int64_t *to = written.buf, *from = read.buf;
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < (size_t)written.len / sizeof *to; i++)
            memcpy((char *)destination.buf + to[i] * piece_bytes, (const char *)source.buf + from[i] * piece_bytes,
                   (size_t)piece_bytes);
        Py_END_ALLOW_THREADS
    }

    PyBuffer_Release(&destination);
    PyBuffer_Release(&written);
    PyBuffer_Release(&source);
    PyBuffer_Release(&read);
    if (!valid) return raise_value("the pieces must pair up and lie inside their pools");
    Py_RETURN_NONE;
}

PyObject *spin_until(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer flag;
    if (!PyArg_ParseTuple(arguments, "w*", &flag)) return NULL;
    const bool valid = flag.len == 1;
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        while (!__atomic_load_n((const char *)flag.buf, __ATOMIC_RELAXED)) {}
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&flag);
    if (!valid) return raise_value("the flag must be one byte");
    Py_RETURN_NONE;
}
