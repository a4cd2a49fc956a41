/* Every access is sequentially consistent. Plain reads and writes of a mapping promise no order at all. */
#include "words.h"
#include "clock.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>

static const double LONGEST_WAIT_SECONDS = 1e9;

int futex_wait(void *word, int32_t expected, double seconds) {
    struct timespec timeout = as_timespec(seconds > LONGEST_WAIT_SECONDS ? LONGEST_WAIT_SECONDS : seconds);
    return syscall(SYS_futex, word, FUTEX_WAIT, expected, &timeout, NULL, 0) ? errno : 0;
}

long futex_wake(void *word) { return syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

void *words_find(const Words *words, Py_ssize_t offset, size_t width, int writing) {
    const Py_buffer *buffer = &words->buffer;
    if (offset < 0 || offset > buffer->len - (Py_ssize_t)width)
        return PyErr_Format(PyExc_ValueError, "offset %zd is outside the %zd bytes", offset, buffer->len);
    char *word = (char *)buffer->buf + offset;
    if ((uintptr_t)word % width)
        return PyErr_Format(PyExc_ValueError, "offset %zd is not aligned to %zu bytes", offset, width);
    if (writing && buffer->readonly) return raise_value("the memory is read-only");
    return word;
}

/* Reads an offset and then `wanted` values of the word's width, as their bits. */
static void *parse(PyObject *self, PyObject *const *arguments, Py_ssize_t count, size_t width,
                   Py_ssize_t wanted, uint64_t *values) {
    if (count != wanted + 1)
        return PyErr_Format(PyExc_TypeError, "expected %zd arguments, not %zd", wanted + 1, count);
    Py_ssize_t offset = PyLong_AsSsize_t(arguments[0]);
    if (offset == -1 && PyErr_Occurred()) return NULL;
    for (Py_ssize_t index = 0; index < wanted; index++) {
        PyObject *given = arguments[index + 1];
        values[index] = width == 8 ? PyLong_AsUnsignedLongLong(given) : (uint64_t)PyLong_AsLongLong(given);
        if (values[index] == UINT64_MAX && PyErr_Occurred()) return NULL;
        if (width == 4 && (int64_t)values[index] != (int32_t)values[index])
            return PyErr_Format(PyExc_OverflowError, "%R does not fit a signed 32-bit word", given);
    }
    return words_find((Words *)self, offset, width, wanted > 0);
}

/* A worker reads its pool, and then a word that says whether the pool was still its own. On Arm even a sequentially
 * consistent load may overtake the plain ones before it. */
#define LOAD_LAST(word) (atomic_thread_fence(memory_order_acquire), atomic_load(word))

#define DEFINE_ACCESS(bits, Value, to_python)                                                          \
    static PyObject *load##bits(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {        \
        _Atomic Value *word = parse(self, arguments, count, sizeof(Value), 0, NULL);                   \
        return word ? to_python(LOAD_LAST(word)) : NULL;                                               \
    }                                                                                                  \
    static PyObject *store##bits(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {       \
        uint64_t value;                                                                                \
        _Atomic Value *word = parse(self, arguments, count, sizeof(Value), 1, &value);                 \
        if (!word) return NULL;                                                                        \
        atomic_store(word, (Value)value);                                                              \
        Py_RETURN_NONE;                                                                                \
    }                                                                                                  \
    static PyObject *swap##bits(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {        \
        uint64_t values[2];                                                                            \
        _Atomic Value *word = parse(self, arguments, count, sizeof(Value), 2, values);                 \
        if (!word) return NULL;                                                                        \
        Value expected = (Value)values[0];                                                             \
        return PyBool_FromLong(atomic_compare_exchange_strong(word, &expected, (Value)values[1]));     \
    }

DEFINE_ACCESS(32, int32_t, PyLong_FromLong)
DEFINE_ACCESS(64, uint64_t, PyLong_FromUnsignedLongLong)

static PyObject *words_select(PyObject *self, PyObject *arguments) {
    int offset, stride, count;
    unsigned long long mask;
    if (!PyArg_ParseTuple(arguments, "iiiK", &offset, &stride, &count, &mask)) return NULL;
    PyObject *found = PyDict_New();
    for (Py_ssize_t index = 0; found && index < count; index++) {
        _Atomic uint64_t *word = words_find((Words *)self, offset + index * stride, 8, 0);
        uint64_t value = word ? atomic_load(word) : 0;
        if (word && !(value & mask)) continue;
        PyObject *entry = word ? Py_BuildValue("{nK}", index, (unsigned long long)value) : NULL;
        if (!entry || PyDict_Update(found, entry)) Py_CLEAR(found);
        Py_XDECREF(entry);
    }
    return found;
}

static PyObject *words_wait(PyObject *self, PyObject *arguments) {
    Py_ssize_t offset;
    int expected, error;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "nid", &offset, &expected, &seconds)) return NULL;
    if (!(seconds >= 0)) return raise_value("the timeout is negative or not a number");
    void *word = words_find((Words *)self, offset, 4, 0);
    if (!word) return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = futex_wait(word, expected, seconds);
    Py_END_ALLOW_THREADS
    if (error && error != EAGAIN && error != EINTR && error != ETIMEDOUT) return raise_errno(error);
    return PyErr_CheckSignals() ? NULL : PyBool_FromLong(error != ETIMEDOUT);
}

static PyObject *words_wake(PyObject *self, PyObject *const *arguments, Py_ssize_t count) {
    void *word = parse(self, arguments, count, 4, 0, NULL);
    if (!word) return NULL;
    long woken = futex_wake(word);
    return woken < 0 ? raise_errno(errno) : PyLong_FromLong(woken);
}

static PyObject *words_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *memory;
    if (!PyArg_ParseTuple(arguments, "O", &memory)) return NULL;
    Words *words = (Words *)PyType_GenericAlloc(type, 0);
    if (words && PyObject_GetBuffer(memory, &words->buffer, PyBUF_SIMPLE)) Py_CLEAR(words);
    return (PyObject *)words;
}

static void words_dealloc(PyObject *self) {
    PyBuffer_Release(&((Words *)self)->buffer);
    free_object(self);
}

#define FAST_METHOD(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}

static PyMethodDef methods[] = {
    FAST_METHOD("load32", load32),
    FAST_METHOD("load64", load64),
    FAST_METHOD("store32", store32),
    FAST_METHOD("store64", store64),
    FAST_METHOD("compare_and_swap32", swap32),
    FAST_METHOD("compare_and_swap64", swap64),
    FAST_METHOD("wake", words_wake),
    {"select64", words_select, METH_VARARGS, NULL},
    {"wait", words_wait, METH_VARARGS, NULL},
    {0},
};

PyType_Spec words_spec = {
    .name = "fsmkv.native.Words",
    .basicsize = sizeof(Words),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, words_new},
                             {Py_tp_dealloc, words_dealloc},
                             {Py_tp_methods, methods},
                             {0}},
};
