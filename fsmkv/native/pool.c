#include "pool.h"

#include <sys/uio.h>

static Pool *pool_with_layers(size_t count) {
    Pool *pool = (Pool *)PyType_GenericAlloc(pool_type, 0);
    if (pool && !(pool->layers = calloc(count, sizeof(Layer)))) {
        Py_DECREF(pool);
        return (Pool *)PyErr_NoMemory();
    }
    return pool;
}

static const char *describe_layer(Pool *pool, size_t index) {
    const Py_buffer *buffer = &pool->buffers[index];
    if (!buffer->shape || !buffer->strides) return "a view must give its shape and strides";
    if (buffer->ndim != AXIS_COUNT || buffer->len == 0) return "a view must have five axes, none empty";
    if (buffer->itemsize != pool->buffers[0].itemsize) return "the views differ in item size";
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        if (buffer->shape[axis] != pool->buffers[0].shape[axis]) return "the views differ in shape";
        pool->shape[axis] = (uint64_t)buffer->shape[axis];
        pool->layers[index].strides[axis] = (uint64_t)buffer->strides[axis];
    }
    pool->layers[index].address = (uintptr_t)buffer->buf;
    pool->itemsize = (uint64_t)buffer->itemsize;
    pool->writable &= !buffer->readonly;
    return NULL;
}

static bool hold_views(Pool *pool, PyObject *views, size_t count) {
    if (!(pool->buffers = calloc(count, sizeof(Py_buffer)))) return PyErr_NoMemory();
    pool->writable = true;
    for (size_t index = 0; index < count; index++) {
        PyObject *view = PyTuple_GetItem(views, (Py_ssize_t)index);
        if (PyObject_GetBuffer(view, &pool->buffers[index], PyBUF_STRIDES) < 0) return false;
        pool->layer_count++;
        const char *problem = describe_layer(pool, index);
        if (problem) return raise_value(problem);
    }
    return true;
}

static PyObject *pool_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *listed, *views;
    if (!PyArg_ParseTuple(arguments, "O", &listed) || !(views = PySequence_Tuple(listed))) return NULL;
    size_t count = (size_t)PyTuple_Size(views);
    Pool *pool = count ? pool_with_layers(count) : (Pool *)raise_value("a pool needs a view");
    if (pool && !hold_views(pool, views, count)) Py_CLEAR(pool);
    Py_DECREF(views);
    return (PyObject *)pool;
}

static bool peek(pid_t pid, uint64_t address, void *bytes, size_t size) {
    struct iovec here = {bytes, size}, there = {(void *)(uintptr_t)address, size};
    ssize_t copied = process_vm_readv(pid, &here, 1, &there, 1, 0);
    return copied == (ssize_t)size || raise_errno(copied < 0 ? errno : EFAULT);
}

PyObject *read_process(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int pid;
    unsigned long long address;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "iKn", &pid, &address, &size)) return NULL;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, size);
    if (bytes && !peek(pid, address, PyBytes_AsString(bytes), (size_t)size)) Py_CLEAR(bytes);
    return bytes;
}

/* Nothing here can be checked, and nothing need be: only the kernel follows these addresses. */
PyObject *remote_pool(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int pid;
    long long shape[AXIS_COUNT], itemsize;
    const char *rows;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "i(LLLLL)Ly#", &pid, &shape[0], &shape[1], &shape[2], &shape[3],
                          &shape[4], &itemsize, &rows, &size))
        return NULL;
    if (pid <= 0) return raise_errno(ESRCH);
    if (size == 0 || (size_t)size % sizeof(Layer)) return raise_value("rows must hold whole layers");
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        if (shape[axis] < 1 || itemsize < 1) return raise_value("every size must be positive");

    Pool *pool = pool_with_layers((size_t)size / sizeof(Layer));
    if (!pool) return NULL;
    pool->pid = pid;
    pool->itemsize = (uint64_t)itemsize;
    pool->layer_count = (size_t)size / sizeof(Layer);
    for (int axis = 0; axis < AXIS_COUNT; axis++) pool->shape[axis] = (uint64_t)shape[axis];
    memcpy(pool->layers, rows, (size_t)size);

    char probe;
    if (!peek(pid, pool->layers[0].address, &probe, 1)) Py_CLEAR(pool);
    return (PyObject *)pool;
}

PyObject *locate(PyObject *Py_UNUSED(module), PyObject *owner) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(owner, &buffer, PyBUF_STRIDES) < 0) return NULL;
    uint64_t place[] = {(uintptr_t)buffer.buf, (uint64_t)buffer.len};
    PyBuffer_Release(&buffer);
    return PyBytes_FromStringAndSize((char *)place, sizeof place);
}

static PyObject *pool_rows(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const Pool *pool = (Pool *)self;
    return PyBytes_FromStringAndSize((char *)pool->layers, (Py_ssize_t)(pool->layer_count * sizeof(Layer)));
}

static void pool_dealloc(PyObject *self) {
    Pool *pool = (Pool *)self;
    for (size_t index = 0; pool->buffers && index < pool->layer_count; index++)
        PyBuffer_Release(&pool->buffers[index]);
    free(pool->buffers);
    free(pool->layers);
    free_object(self);
}

static PyMethodDef pool_methods[] = {{"rows", pool_rows, METH_NOARGS, NULL}, {0}};

PyType_Spec pool_spec = {
    .name = "fsmkv.native.Pool",
    .basicsize = sizeof(Pool),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, pool_new},
                             {Py_tp_dealloc, pool_dealloc},
                             {Py_tp_methods, pool_methods},
                             {0}},
};
