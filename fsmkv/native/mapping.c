/* Python's own mmap keeps a descriptor for each mapping, and refuses to let go while a view lives. */
#include "jobs.h"

#include <fcntl.h>
#include <sys/mman.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

enum { HUGE_PAGE_BYTES = 2 << 20, SLOW_TO_UNMAP_BYTES = 64 << 20 };

typedef struct {
    void *address;
    size_t size;
} Region;

typedef struct {
    PyObject_HEAD
    Region region;
    bool writable;
} Mapping;

/* Scattered pieces miss the TLB at every small page. Shared memory is seldom given huge ones unasked, but
 * a stretch that has one small page can be collapsed into one. Any refusal just leaves the pages small. */
static void ask_for_huge_pages(Region region, int descriptor) {
    madvise(region.address, region.size, MADV_HUGEPAGE);
    for (size_t at = 0; descriptor >= 0 && at + HUGE_PAGE_BYTES <= region.size; at += HUGE_PAGE_BYTES)
        if (fallocate(descriptor, 0, (off_t)at, 1) ||
            madvise((char *)region.address + at, HUGE_PAGE_BYTES, MADV_COLLAPSE))
            return;
}

/* Pays for the pages now, so that no transfer does, and a full folder is an error and not a SIGBUS. */
static int make_resident(Region region, int descriptor) {
    if (descriptor >= 0 && fallocate(descriptor, 0, (off_t)region.size - 1, 1) && errno != EINTR) return errno;
    ask_for_huge_pages(region, descriptor);
    int error = 0;
    while (descriptor >= 0 && (error = posix_fallocate(descriptor, 0, (off_t)region.size)) == EINTR) {}
    if (error) return error;
    /* A kernel too old for this pays on first use. */
    return madvise(region.address, region.size, MADV_POPULATE_WRITE) && errno != EINVAL ? errno : 0;
}

/* A huge page can be mapped only at a multiple of its size. */
static char *reserve_aligned(size_t size) {
    size_t page = (size_t)getpagesize(), pages = (size + page - 1) / page * page;
    char *room = mmap(NULL, pages + HUGE_PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED) return NULL;
    size_t slack = -(uintptr_t)room % HUGE_PAGE_BYTES;
    if (slack) munmap(room, slack);
    munmap(room + slack + pages, HUGE_PAGE_BYTES - slack);
    return room + slack;
}

static int map_region(Region *region, int descriptor, bool writable) {
    int flags = MAP_FIXED | (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    int access = PROT_READ | (writable ? PROT_WRITE : 0);
    if (!(region->address = reserve_aligned(region->size)) ||
        mmap(region->address, region->size, access, flags, descriptor, 0) == MAP_FAILED)
        return errno;
    return writable ? make_resident(*region, descriptor) : 0;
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
