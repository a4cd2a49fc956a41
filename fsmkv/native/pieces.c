/* A job as a list of contiguous pieces, for a library that moves the bytes itself. No address here is followed. */
#include "pieces.h"
#include "plan.h"

typedef struct {
    uint64_t source, target, length;
} Piece;

/* So many pieces of one length lie side by side from `start`, and are numbered from `first`. */
typedef struct {
    uint64_t start, count, first;
} Run;

static PyObject *pair_window(const Side sides[2], uint64_t offset, uint64_t length, size_t most) {
    if (sides[0].bytes != sides[1].bytes) return raise_value("the two sides differ in length");
    if (!length || !most || offset >= sides[0].bytes) return raise_value("the window is outside the plans");
    Piece *pieces = malloc(most * sizeof *pieces);
    if (!pieces) return PyErr_NoMemory();
    Cursor source, target;
    cursor_seek(&source, &sides[0], offset);
    cursor_seek(&target, &sides[1], offset);
    size_t count = 0;
    unsigned long long listed = 0, longest = 0;
    while (count < most && listed < length && source.left) {
        uint64_t bytes = least(least(source.left, target.left), length - listed);
        pieces[count++] = (Piece){(uintptr_t)source.at, (uintptr_t)target.at, bytes};
        listed += bytes;
        if (bytes > longest) longest = bytes;
        cursor_advance(&source, bytes);
        cursor_advance(&target, bytes);
    }
    PyObject *window = Py_BuildValue("y#KK", pieces, (Py_ssize_t)(count * sizeof *pieces), listed, longest);
    free(pieces);
    return window;
}

PyObject *pair_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sources, *targets;
    unsigned long long offset, length;
    unsigned short most;
    if (!PyArg_ParseTuple(arguments, "OOKKH", &sources, &targets, &offset, &length, &most)) return NULL;
    Side sides[2] = {0};
    bool is_parsed = side_parse(&sides[0], sources) && side_parse(&sides[1], targets);
    PyObject *window = is_parsed ? pair_window(sides, offset, length, most) : NULL;
    side_release(&sides[0]);
    side_release(&sides[1]);
    return window;
}

/* The number of the piece that starts at an address, or -1. The runs ascend. */
static int32_t number_at(const char *runs, Py_ssize_t size, uint64_t length, uint64_t address) {
    Run found = {0}, run;
    for (size_t low = 0, high = (size_t)size / sizeof run; low < high;) {
        size_t middle = (low + high) / 2;
        memcpy(&run, runs + middle * sizeof run, sizeof run);
        if (run.start <= address)
            found = run, low = middle + 1;
        else
            high = middle;
    }
    uint64_t place = (address - found.start) / length, number = found.first + place;
    bool is_one = (address - found.start) % length == 0 && place < found.count && number <= INT32_MAX;
    return is_one ? (int32_t)number : -1;
}

PyObject *number_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *listed, *source_runs, *target_runs;
    Py_ssize_t size, source_size, target_size;
    unsigned long long length;
    if (!PyArg_ParseTuple(arguments, "y#Ky#y#", &listed, &size, &length, &source_runs, &source_size, &target_runs,
                          &target_size))
        return NULL;
    size_t count = (size_t)size / sizeof(Piece);
    if (!length || !count) return raise_value("there must be pieces, of some length");
    Piece *rest = malloc(count * (sizeof(Piece) + 2 * sizeof(int32_t)));
    if (!rest) return PyErr_NoMemory();
    int32_t *sources = (int32_t *)(rest + count), *targets = sources + count;
    size_t numbered = 0;
    for (size_t index = 0; index < count; index++) {
        Piece piece;
        memcpy(&piece, listed + index * sizeof piece, sizeof piece);
        sources[numbered] = number_at(source_runs, source_size, length, piece.source);
        targets[numbered] = number_at(target_runs, target_size, length, piece.target);
        if (piece.length == length && sources[numbered] >= 0 && targets[numbered] >= 0)
            numbered++;
        else
            rest[index - numbered] = piece;
    }
    Py_ssize_t numbers_size = (Py_ssize_t)(numbered * sizeof(int32_t));
    PyObject *sorted = Py_BuildValue("y#y#y#", sources, numbers_size, targets, numbers_size, rest,
                                     (Py_ssize_t)((count - numbered) * sizeof(Piece)));
    free(rest);
    return sorted;
}
