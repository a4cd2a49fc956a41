/* Turns Python's plans into a side, and proves on the way that each stays inside its cache. */
#include "plan.h"

#include <endian.h>
#include <limits.h>

static const char NO_MEMORY[] = "there is no memory", OUTSIDE_THE_HEADS[] = "the heads are outside the cache";
static const uint64_t MAX_SPACING = 1ull << 50;

static bool parse_views(Plan *plan, PyObject *views) {
    plan->view_count = (uint64_t)PyTuple_Size(views);
    if (plan->view_count == 0) return raise_value("a plan needs a view");
    if (!(plan->views = malloc(plan->view_count * sizeof(uint32_t)))) return PyErr_NoMemory();
    for (uint64_t index = 0; index < plan->view_count; index++) {
        size_t view = PyLong_AsSize_t(PyTuple_GetItem(views, (Py_ssize_t)index));
        if (PyErr_Occurred()) return false;
        if (view >= plan->layers->count) return raise_value("a view is outside the cache");
        plan->views[index] = (uint32_t)view;
    }
    return true;
}

static const char *check_axes(Plan *plan, const int axes[SEGMENT_AXES]) {
    unsigned seen = 0;
    for (int index = 0; index < SEGMENT_AXES; index++) {
        if (axes[index] < 0 || axes[index] >= SEGMENT_AXES || seen & 1u << axes[index])
            return "the axes are not an order of 0, 1, 2 and 3";
        seen |= 1u << axes[index];
        plan->axes[index] = KV_AXIS + axes[index];
    }
    return NULL;
}

static const char *check_blocks(Plan *plan, const char *packed, size_t size) {
    uint64_t count = plan_blocks(plan);
    if (size % sizeof(uint32_t) || size / sizeof(uint32_t) != count) return "the blocks do not match the tokens";
    if (!(plan->blocks = malloc(size))) return NO_MEMORY;
    memcpy(plan->blocks, packed, size);
    for (uint64_t index = 0; index < count; index++) {
        plan->blocks[index] = le32toh(plan->blocks[index]);
        if (plan->blocks[index] >= plan->layers->shape[BLOCK_AXIS]) return "a block is outside the cache";
    }
    return NULL;
}

static bool ascends(const Track *track, uint64_t run) {
    bool is_in_range = track->stride - 1 < MAX_SPACING && track->step - 1 < MAX_SPACING;
    return is_in_range && (track->step - 1) / track->stride >= run - 1;
}

/* As `Spacing.is_sound` and `Spacing.rows_within`. Whatever the spacing, no row lies outside `start` and `end`. */
static const char *count_rows(Plan *plan) {
    Track *own = &plan->own, *other = &plan->other;
    uint64_t length = plan->end - own->start;
    if (!plan->is_spaced) {
        plan->rows = plan->run = own->step = other->step = length;
        own->stride = other->stride = 1;
        other->start = own->start;
        return NULL;
    }
    if (plan->run - 1 >= MAX_SPACING || other->start > MAX_SPACING || !ascends(own, plan->run) ||
        !ascends(other, plan->run) || (length - 1) / own->step > MAX_SPACING / other->step)
        return "the rows are not soundly spaced";
    plan->rows = (length - 1) / own->step * plan->run + least(plan->run, (length - 1) % own->step / own->stride + 1);
    return NULL;
}

static const char *measure(Plan *plan, uint64_t *side_bytes) {
    const Layers *layers = plan->layers;
    uint64_t bytes;
    plan->offset = *side_bytes;
    if (__builtin_mul_overflow(layers->shape[KV_AXIS], plan->heads, &bytes) ||
        __builtin_mul_overflow(bytes, layers->shape[DIM_AXIS], &bytes) ||
        __builtin_mul_overflow(bytes, layers->itemsize, &plan->row_bytes) ||
        __builtin_mul_overflow(plan->row_bytes, plan->rows, &bytes) ||
        __builtin_mul_overflow(bytes, plan->view_count, &bytes) ||
        __builtin_add_overflow(*side_bytes, bytes, side_bytes))
        return "the plans are too long";
    return NULL;
}

const char *plan_complete(Plan *plan, const char *blocks, size_t size, const int axes[SEGMENT_AXES],
                          uint64_t *side_bytes) {
    if (plan->head + plan->heads > plan->layers->shape[HEAD_AXIS]) return OUTSIDE_THE_HEADS;
    plan->own.block_rows = plan->layers->shape[TOKEN_AXIS];
    const char *problem = check_blocks(plan, blocks, size);
    if (!problem) problem = count_rows(plan);
    if (!problem) problem = check_axes(plan, axes);
    return problem ? problem : measure(plan, side_bytes);
}

static bool parse_spacing(Plan *plan, PyObject *spacing) {
    if (!PyTuple_Check(spacing)) return raise_value("a spacing is a tuple");
    return plan->is_spaced = PyArg_ParseTuple(spacing, "kkkkkk", &plan->run, &plan->own.stride, &plan->own.step,
                                              &plan->other.start, &plan->other.stride, &plan->other.step);
}

static bool parse_plan(Plan *plan, PyObject *fields, uint64_t *side_bytes) {
    PyObject *layers, *views, *spacing = Py_None;
    const char *blocks;
    Py_ssize_t blocks_size;
    long long head, heads, start, end, grain;
    int axes[SEGMENT_AXES];
    if (!PyTuple_Check(fields)) return raise_value("a plan is a tuple");
    if (!PyArg_ParseTuple(fields, "O!O!y#LLLLL(iiii)|O", layers_type, &layers, &PyTuple_Type, &views, &blocks,
                          &blocks_size, &head, &heads, &start, &end, &grain, &axes[0], &axes[1], &axes[2],
                          &axes[3], &spacing))
        return false;
    plan->layers = (Layers *)Py_NewRef(layers);
    if (head < 0 || heads < 1) return raise_value(OUTSIDE_THE_HEADS);
    if (start < 0 || end <= start || grain < 1) return raise_value("a plan needs tokens and a grain");
    plan->head = (uint64_t)head;
    plan->heads = (uint64_t)heads;
    plan->own.start = (uint64_t)start;
    plan->end = (uint64_t)end;
    plan->other.block_rows = (uint64_t)grain;
    if (!parse_views(plan, views) || (spacing != Py_None && !parse_spacing(plan, spacing))) return false;
    const char *problem = plan_complete(plan, blocks, (size_t)blocks_size, axes, side_bytes);
    return !problem || (problem == NO_MEMORY ? PyErr_NoMemory() : raise_value(problem));
}

bool side_parse(Side *side, PyObject *plans) {
    PyObject *frozen = PySequence_Tuple(plans);
    if (!frozen) return false;
    size_t count = (size_t)PyTuple_Size(frozen);
    bool parsed = count ? true : (bool)raise_value("a side needs a plan");
    if (parsed && !(side->plans = calloc(count, sizeof(Plan)))) parsed = PyErr_NoMemory();
    while (parsed && side->count < count) {
        PyObject *fields = PyTuple_GetItem(frozen, (Py_ssize_t)side->count);
        parsed = parse_plan(&side->plans[side->count++], fields, &side->bytes);
    }
    Py_DECREF(frozen);
    return parsed;
}

void side_release(Side *side) {
    for (size_t index = 0; index < side->count; index++) {
        if (!side->is_borrowed) Py_XDECREF((PyObject *)side->plans[index].layers);
        free(side->plans[index].views);
        free(side->plans[index].blocks);
    }
    free(side->plans);
}

static PyObject *list_window(const Side *side, uint64_t offset, uint64_t length, size_t count) {
    struct iovec pieces[IOV_MAX];
    Cursor cursor;
    if (!length || offset > side->bytes || length > side->bytes - offset)
        return raise_value("the window is outside the plans");
    cursor_seek(&cursor, side, offset);
    if (cursor_list(&cursor, length, pieces, &count) < length) return Py_NewRef(Py_None);
    return PyBytes_FromStringAndSize((char *)pieces, (Py_ssize_t)(count * sizeof(struct iovec)));
}

PyObject *list_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *plans;
    unsigned long long offset, length, most;
    if (!PyArg_ParseTuple(arguments, "OKKK", &plans, &offset, &length, &most)) return NULL;
    Side side = {0};
    PyObject *listed = side_parse(&side, plans) ? list_window(&side, offset, length, least(most, IOV_MAX)) : NULL;
    side_release(&side);
    return listed;
}
