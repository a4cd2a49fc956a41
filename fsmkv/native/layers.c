#include "layers.h"

#include <sys/uio.h>

static Layers *allocate_layers(size_t count) {
    Layers *layers = (Layers *)PyType_GenericAlloc(layers_type, 0);
    if (layers && !(layers->rows = calloc(count, sizeof(Layer)))) {
        Py_DECREF(layers);
        return (Layers *)PyErr_NoMemory();
    }
    return layers;
}

static const char *describe_layer(Layers *layers, size_t index) {
    const Py_buffer *buffer = &layers->buffers[index];
    if (!buffer->shape || !buffer->strides) return "a view must give its shape and strides";
    if (buffer->ndim != AXIS_COUNT || buffer->len == 0) return "a view must have five axes, none empty";
    if (buffer->itemsize != layers->buffers[0].itemsize) return "the views differ in item size";
    for (int axis = 0; axis < AXIS_COUNT; axis++) {
        if (buffer->shape[axis] != layers->buffers[0].shape[axis]) return "the views differ in shape";
        layers->shape[axis] = (uint64_t)buffer->shape[axis];
        layers->rows[index].strides[axis] = (uint64_t)buffer->strides[axis];
    }
    layers->rows[index].address = (uintptr_t)buffer->buf;
    layers->itemsize = (uint64_t)buffer->itemsize;
    layers->writable &= !buffer->readonly;
    return NULL;
}

static bool hold_views(Layers *layers, PyObject *views, size_t count) {
    if (!(layers->buffers = calloc(count, sizeof(Py_buffer)))) return PyErr_NoMemory();
    layers->writable = true;
    for (size_t index = 0; index < count; index++) {
        PyObject *view = PyTuple_GetItem(views, (Py_ssize_t)index);
        if (PyObject_GetBuffer(view, &layers->buffers[index], PyBUF_STRIDES) < 0) return false;
        layers->count++;
        const char *problem = describe_layer(layers, index);
        if (problem) return raise_value(problem);
    }
    return true;
}

static PyObject *layers_new(PyTypeObject *Py_UNUSED(type), PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *listed, *views;
    if (!PyArg_ParseTuple(arguments, "O", &listed) || !(views = PySequence_Tuple(listed))) return NULL;
    size_t count = (size_t)PyTuple_Size(views);
    Layers *layers = count ? allocate_layers(count) : (Layers *)raise_value("a cache needs a view");
    if (layers && !hold_views(layers, views, count)) Py_CLEAR(layers);
    Py_DECREF(views);
    return (PyObject *)layers;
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

/* Nothing here can be checked, and nothing need be: only the kernel or a library follows these addresses. */
static Layers *foreign_layers(pid_t pid, const long long shape[AXIS_COUNT], long long itemsize, const char *rows,
                              size_t size) {
    if (size == 0 || size % sizeof(Layer)) return (Layers *)raise_value("rows must hold whole layers");
    for (int axis = 0; axis < AXIS_COUNT; axis++)
        if (shape[axis] < 1 || itemsize < 1) return (Layers *)raise_value("every size must be positive");

    Layers *layers = allocate_layers(size / sizeof(Layer));
    if (!layers) return NULL;
    layers->pid = pid;
    layers->itemsize = (uint64_t)itemsize;
    layers->count = size / sizeof(Layer);
    for (int axis = 0; axis < AXIS_COUNT; axis++) layers->shape[axis] = (uint64_t)shape[axis];
    memcpy(layers->rows, rows, size);
    return layers;
}

PyObject *remote_layers(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int pid;
    long long shape[AXIS_COUNT], itemsize;
    const char *rows;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "i(LLLLL)Ly#", &pid, &shape[0], &shape[1], &shape[2], &shape[3],
                          &shape[4], &itemsize, &rows, &size))
        return NULL;
    if (pid <= 0) return raise_errno(ESRCH);
    Layers *layers = foreign_layers(pid, shape, itemsize, rows, (size_t)size);
    char probe;
    if (layers && !peek(pid, layers->rows[0].address, &probe, 1)) Py_CLEAR(layers);
    return (PyObject *)layers;
}

PyObject *layers_at(PyObject *Py_UNUSED(module), PyObject *arguments) {
    long long shape[AXIS_COUNT], itemsize;
    const char *rows;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "(LLLLL)Ly#", &shape[0], &shape[1], &shape[2], &shape[3], &shape[4], &itemsize,
                          &rows, &size))
        return NULL;
    return (PyObject *)foreign_layers(NO_PROCESS, shape, itemsize, rows, (size_t)size);
}

PyObject *locate(PyObject *Py_UNUSED(module), PyObject *owner) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(owner, &buffer, PyBUF_STRIDES) < 0) return NULL;
    uint64_t place[] = {(uintptr_t)buffer.buf, (uint64_t)buffer.len};
    PyBuffer_Release(&buffer);
    return PyBytes_FromStringAndSize((char *)place, sizeof place);
}

static PyObject *layers_rows(PyObject *self, PyObject *Py_UNUSED(unused)) {
    const Layers *layers = (Layers *)self;
    return PyBytes_FromStringAndSize((char *)layers->rows, (Py_ssize_t)(layers->count * sizeof(Layer)));
}

static void layers_dealloc(PyObject *self) {
    Layers *layers = (Layers *)self;
    for (size_t index = 0; layers->buffers && index < layers->count; index++)
        PyBuffer_Release(&layers->buffers[index]);
    free(layers->buffers);
    free(layers->rows);
    free_object(self);
}

static PyMethodDef layers_methods[] = {{"rows", layers_rows, METH_NOARGS, NULL}, {0}};

PyType_Spec layers_spec = {
    .name = "fsmkv.native.HostLayers",
    .basicsize = sizeof(Layers),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, layers_new},
                             {Py_tp_dealloc, layers_dealloc},
                             {Py_tp_methods, layers_methods},
                             {0}},
};
