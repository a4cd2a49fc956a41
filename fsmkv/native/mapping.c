/* Python's own mmap keeps a descriptor for each mapping, and refuses to let go while a view lives. */
#include "jobs.h"

#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

enum { SLOW_TO_UNMAP_BYTES = 64 << 20 };

typedef struct {
    void *address;
    size_t size;
} Region;

typedef struct {
    PyObject_HEAD
    Region region;
    bool writable;
} Mapping;

/* Pays for the pages now, so that no transfer does. A kernel too old for this pays on first use. */
static int make_resident(Region region) {
    madvise(region.address, region.size, MADV_HUGEPAGE);
    return madvise(region.address, region.size, MADV_POPULATE_WRITE) && errno != EINVAL ? errno : 0;
}

static int map_region(Region *region, int descriptor, bool writable) {
    int sharing = descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *address = mmap(NULL, region->size, PROT_READ | (writable ? PROT_WRITE : 0), sharing, descriptor, 0);
    if (address == MAP_FAILED) return errno;
    region->address = address;
    return writable ? make_resident(*region) : 0;
}

static PyObject *mapping_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int descriptor, writable, error;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "inp", &descriptor, &size, &writable)) return NULL;
    if (size < 1) return raise_value("a mapping cannot be empty");
    Mapping *mapping = (Mapping *)PyType_GenericAlloc(type, 0);
    if (!mapping) return NULL;
    mapping->region.size = (size_t)size;
    mapping->writable = writable;
    Py_BEGIN_ALLOW_THREADS
    error = map_region(&mapping->region, descriptor, writable);
    Py_END_ALLOW_THREADS
    if (!error) return (PyObject *)mapping;
    Py_DECREF(mapping);
    return raise_errno(error);
}

static int mapping_get_buffer(PyObject *self, Py_buffer *buffer, int flags) {
    const Mapping *mapping = (Mapping *)self;
    return PyBuffer_FillInfo(buffer, self, mapping->region.address, (Py_ssize_t)mapping->region.size,
                             !mapping->writable, flags);
}

static void *unmap_and_free(void *argument) {
    Region *region = argument;
    munmap(region->address, region->size);
    free(region);
    return NULL;
}

/* Whoever unmaps a dead peer's pool last frees its pages, and outcomes should not wait for that. */
static bool unmap_in_background(Region region) {
    pthread_t thread;
    Region *copy = malloc(sizeof region);
    if (copy) *copy = region;
    if (copy && !start_thread(&thread, "fsmkv-unmap", unmap_and_free, copy)) return !pthread_detach(thread);
    free(copy);
    return false;
}

static void mapping_dealloc(PyObject *self) {
    const Mapping *mapping = (Mapping *)self;
    Region region = mapping->region;
    bool slow = !mapping->writable && region.size >= SLOW_TO_UNMAP_BYTES;
    if (region.address && !(slow && unmap_in_background(region))) munmap(region.address, region.size);
    free_object(self);
}

PyType_Spec mapping_spec = {
    .name = "fsmkv.native.Mapping",
    .basicsize = sizeof(Mapping),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, mapping_new},
                             {Py_tp_dealloc, mapping_dealloc},
                             {Py_bf_getbuffer, mapping_get_buffer},
                             {0}},
};
