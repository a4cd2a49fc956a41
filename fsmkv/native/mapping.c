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

enum { HUGE_PAGE_BYTES = 2 << 20, SLICE_BYTES = 64 << 20, SLOW_TO_UNMAP_BYTES = 64 << 20 };

typedef struct {
    void *address;
    size_t size;
} Region;

typedef struct {
    PyObject_HEAD
    Region region;
    bool writable;
    pid_t owner;
} Mapping;

/* Scattered pieces miss the TLB at every small page. Shared memory is seldom given huge ones unasked, but
 * a stretch that has one small page can be collapsed into one. Any refusal just leaves the pages small. */
static void ask_for_huge_pages(Region slice, int descriptor, off_t offset) {
    madvise(slice.address, slice.size, MADV_HUGEPAGE);
    for (size_t at = 0; descriptor >= 0 && at + HUGE_PAGE_BYTES <= slice.size; at += HUGE_PAGE_BYTES)
        if (fallocate(descriptor, 0, offset + (off_t)at, 1) ||
            madvise((char *)slice.address + at, HUGE_PAGE_BYTES, MADV_COLLAPSE))
            return;
}

/* Pays for the pages now, so that no transfer does, and a shortage is an error and not a SIGBUS. */
static int make_resident(Region slice, int descriptor, off_t offset) {
    if (descriptor >= 0 && fallocate(descriptor, 0, offset + (off_t)slice.size - 1, 1) && errno != EINTR) return errno;
    ask_for_huge_pages(slice, descriptor, offset);
    int error = 0;
    while (descriptor >= 0 && (error = posix_fallocate(descriptor, offset, (off_t)slice.size)) == EINTR) {}
    if (error) return error;
    /* A kernel too old for this pays on first use. */
    return madvise(slice.address, slice.size, MADV_POPULATE_WRITE) && errno != EINVAL ? errno : 0;
}

/* Linux answers a lack of memory by killing a process, so `check` has a chance to stop before each slice. */
static bool fill(Region region, int descriptor, PyObject *check) {
    for (size_t at = 0; at < region.size; at += SLICE_BYTES) {
        size_t left = region.size - at;
        PyObject *answer = check ? PyObject_CallFunction(check, "n", (Py_ssize_t)left) : Py_NewRef(Py_None);
        if (!answer) return false;
        Py_DECREF(answer);
        int error;
        Py_BEGIN_ALLOW_THREADS
        error = make_resident((Region){(char *)region.address + at, least(left, SLICE_BYTES)}, descriptor, (off_t)at);
        Py_END_ALLOW_THREADS
        if (error) return raise_errno(error);
    }
    return true;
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

/* What is read-only is a peer's, and a forked child would keep it in memory after the peer's death.
 * This keeps the GIL, so that no fork comes between the mapping and the advice. */
static bool map_region(Region *region, int descriptor, bool writable) {
    int flags = MAP_FIXED | (descriptor < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED);
    int access = PROT_READ | (writable ? PROT_WRITE : 0);
    if (!(region->address = reserve_aligned(region->size)) ||
        mmap(region->address, region->size, access, flags, descriptor, 0) == MAP_FAILED)
        return raise_errno(errno);
    if (!writable) madvise(region->address, region->size, MADV_DONTFORK);
    return true;
}

static PyObject *mapping_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    int descriptor, writable;
    Py_ssize_t size;
    PyObject *check = NULL;
    if (!PyArg_ParseTuple(arguments, "inp|O", &descriptor, &size, &writable, &check)) return NULL;
    if (size < 1) return raise_value("a mapping cannot be empty");
    Mapping *mapping = (Mapping *)PyType_GenericAlloc(type, 0);
    if (!mapping) return NULL;
    mapping->region.size = (size_t)size;
    mapping->writable = writable;
    mapping->owner = getpid();
    if (!map_region(&mapping->region, descriptor, writable) || (writable && !fill(mapping->region, descriptor, check)))
        Py_CLEAR(mapping);
    return (PyObject *)mapping;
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

/* Whoever unmaps a dead peer's cache last frees its pages, and outcomes should not wait for that. */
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
    /* In a forked child, the addresses of what it did not inherit may be in use for something else. */
    bool is_mapped = region.address && (mapping->writable || mapping->owner == getpid());
    if (is_mapped && !(slow && unmap_in_background(region))) munmap(region.address, region.size);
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
