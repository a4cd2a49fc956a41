/* A number for each of some blocks. A call may list thousands, for which a dictionary would take milliseconds. */
#include "glue.h"

#include "table.h"

#include <endian.h>
#include <stdbool.h>
#include <string.h>

typedef struct {
    uint32_t block;
    int64_t count; /* 0 if the slot is free */
} Slot;

/* Open addressing, at most half full. */
typedef struct {
    PyObject_HEAD
    Slot *slots;
    size_t size, used;
} Counts;

static size_t home_of(const Counts *counts, uint32_t block) { return mix(block) & (counts->size - 1); }

static Slot *slot_of(const Counts *counts, uint32_t block) {
    size_t at = home_of(counts, block);
    while (counts->slots[at].count && counts->slots[at].block != block) at = (at + 1) & (counts->size - 1);
    return &counts->slots[at];
}

static bool make_room(Counts *counts, size_t more) {
    Counts grown = {.size = 16};
    if (2 * (counts->used + more) < counts->size) return true;
    while (grown.size <= 2 * (counts->used + more)) grown.size *= 2;
    if (!(grown.slots = calloc(grown.size, sizeof(Slot)))) return PyErr_NoMemory();
    for (const Slot *slot = counts->slots; slot != counts->slots + counts->size; slot++)
        if (slot->count) *slot_of(&grown, slot->block) = *slot;
    free(counts->slots);
    counts->slots = grown.slots, counts->size = grown.size;
    return true;
}

/* Those behind it move up, so that no search stops short of them. */
static void close_gap(Counts *counts, size_t gap) {
    size_t mask = counts->size - 1;
    for (size_t at = (gap + 1) & mask; counts->slots[at].count; at = (at + 1) & mask)
        if (((at - home_of(counts, counts->slots[at].block)) & mask) >= ((at - gap) & mask)) {
            counts->slots[gap] = counts->slots[at];
            counts->slots[gap = at].count = 0;
        }
    counts->used--;
}

static uint32_t block_at(const char *packed, Py_ssize_t offset) {
    uint32_t block;
    memcpy(&block, packed + offset, sizeof block);
    return le32toh(block);
}

static PyObject *counts_add(PyObject *self, PyObject *arguments) {
    Counts *counts = (Counts *)self;
    const char *packed;
    Py_ssize_t size;
    long long amount;
    if (!PyArg_ParseTuple(arguments, "y#L", &packed, &size, &amount)) return NULL;
    if (amount > 0 && !make_room(counts, (size_t)size / 4)) return NULL;
    for (Py_ssize_t offset = 0; counts->size && offset + 4 <= size; offset += 4) {
        Slot *slot = slot_of(counts, block_at(packed, offset));
        if (!slot->count && amount <= 0) continue;
        counts->used += !slot->count;
        *slot = (Slot){block_at(packed, offset), (int64_t)((uint64_t)slot->count + (uint64_t)amount)};
        if (!slot->count) close_gap(counts, (size_t)(slot - counts->slots));
    }
    return Py_NewRef(Py_None);
}

static PyObject *counts_among(PyObject *self, PyObject *arguments) {
    const Counts *counts = (Counts *)self;
    const char *packed;
    Py_ssize_t size;
    PyObject *found = PyArg_ParseTuple(arguments, "y#", &packed, &size) ? PyList_New(0) : NULL;
    for (Py_ssize_t offset = 0; found && counts->used && offset + 4 <= size; offset += 4) {
        if (!slot_of(counts, block_at(packed, offset))->count) continue;
        PyObject *block = PyLong_FromUnsignedLong(block_at(packed, offset));
        if (!block || PyList_Append(found, block)) Py_CLEAR(found);
        Py_XDECREF(block);
    }
    return found;
}

static PyObject *counts_item(PyObject *self, PyObject *key) {
    const Counts *counts = (Counts *)self;
    long long block = PyLong_AsLongLong(key);
    if (PyErr_Occurred()) return NULL;
    return PyLong_FromLongLong(counts->used && block == (uint32_t)block ? slot_of(counts, (uint32_t)block)->count : 0);
}

static void counts_dealloc(PyObject *self) {
    free(((Counts *)self)->slots);
    free_object(self);
}

static PyMethodDef methods[] = {
    {"add", counts_add, METH_VARARGS, NULL},
    {"among", counts_among, METH_VARARGS, NULL},
    {0},
};

PyType_Spec block_counts_spec = {
    .name = "fsmkv.native.BlockCounts",
    .basicsize = sizeof(Counts),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, counts_dealloc}, {Py_tp_methods, methods}, {Py_mp_subscript, counts_item}, {0}},
};
