/* The benchmark's reference copy. It shares nothing with the engine's own loop, so that tuning the
   engine cannot move the mark that it is measured against. */
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

static bool all_inside(const Py_buffer *indices, const Py_buffer *pool, Py_ssize_t piece_bytes) {
    const int64_t *index = indices->buf;
    const int64_t pieces = pool->len / piece_bytes;
    for (size_t i = 0; i < (size_t)indices->len / sizeof *index; i++) {
        if (index[i] < 0 || index[i] >= pieces) return false;
    }
    return true;
}

static PyObject *copy_pieces(PyObject *Py_UNUSED(module), PyObject *args) {
    Py_buffer destination, written, source, read;
    Py_ssize_t piece_bytes;
    if (!PyArg_ParseTuple(args, "w*y*y*y*n", &destination, &written, &source, &read, &piece_bytes)) {
        return NULL;
    }

    const bool valid = piece_bytes > 0 && written.len == read.len &&
                       all_inside(&written, &destination, piece_bytes) &&
                       all_inside(&read, &source, piece_bytes);
    if (valid) {
        const int64_t *to = written.buf, *from = read.buf;
        Py_BEGIN_ALLOW_THREADS
        for (size_t i = 0; i < (size_t)written.len / sizeof *to; i++) {
            memcpy((char *)destination.buf + to[i] * piece_bytes,
                   (const char *)source.buf + from[i] * piece_bytes, (size_t)piece_bytes);
        }
        Py_END_ALLOW_THREADS
    }

    PyBuffer_Release(&destination);
    PyBuffer_Release(&written);
    PyBuffer_Release(&source);
    PyBuffer_Release(&read);
    if (!valid) return PyErr_Format(PyExc_ValueError, "the pieces must pair up and lie inside their pools");
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"copy_pieces", copy_pieces, METH_VARARGS,
     "copy_pieces(destination, written, source, read, piece_bytes)\n\n"
     "Copy piece read[i] of source to piece written[i] of destination, off the GIL. Indices are int64."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "_memcpy",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__memcpy(void) { return PyModuleDef_Init(&definition); }
