/* Turns Python's walks into a route, and proves on the way that each stays inside its pool. */
#include "route.h"

#include <endian.h>
#include <limits.h>

static bool parse_views(Walk *walk, PyObject *views) {
    walk->view_count = (uint64_t)PyTuple_Size(views);
    if (walk->view_count == 0) return raise_value("a walk needs a view");
    if (!(walk->views = malloc(walk->view_count * sizeof(uint32_t)))) return PyErr_NoMemory();
    for (uint64_t index = 0; index < walk->view_count; index++) {
        size_t view = PyLong_AsSize_t(PyTuple_GetItem(views, (Py_ssize_t)index));
        if (PyErr_Occurred()) return false;
        if (view >= walk->pool->layer_count) return raise_value("a view is outside the pool");
        walk->views[index] = (uint32_t)view;
    }
    return true;
}

static bool parse_blocks(Walk *walk, const char *packed, size_t size) {
    uint64_t block_tokens = walk->pool->shape[TOKEN_AXIS];
    uint64_t count = (walk->end - 1) / block_tokens - walk->start / block_tokens + 1;
    if (size % sizeof(uint32_t) || size / sizeof(uint32_t) != count)
        return raise_value("the blocks do not match the tokens");
    if (!(walk->blocks = malloc(size))) return PyErr_NoMemory();
    memcpy(walk->blocks, packed, size);
    for (uint64_t index = 0; index < count; index++) {
        walk->blocks[index] = le32toh(walk->blocks[index]);
        if (walk->blocks[index] >= walk->pool->shape[BLOCK_AXIS])
            return raise_value("a block is outside the pool");
    }
    return true;
}

static bool parse_axes(Walk *walk, const int axes[SEGMENT_AXES]) {
    unsigned seen = 0;
    for (int index = 0; index < SEGMENT_AXES; index++) {
        if (axes[index] < 0 || axes[index] >= SEGMENT_AXES || seen & 1u << axes[index])
            return raise_value("the axes are not an order of 0, 1, 2 and 3");
        seen |= 1u << axes[index];
        walk->axes[index] = KV_AXIS + axes[index];
    }
    return true;
}

static bool measure(Walk *walk, uint64_t *route_bytes) {
    const Pool *pool = walk->pool;
    uint64_t bytes;
    walk->offset = *route_bytes;
    if (__builtin_mul_overflow(pool->shape[KV_AXIS], walk->heads, &bytes) ||
        __builtin_mul_overflow(bytes, pool->shape[DIM_AXIS], &bytes) ||
        __builtin_mul_overflow(bytes, pool->itemsize, &walk->token_bytes) ||
        __builtin_mul_overflow(walk->token_bytes, walk->end - walk->start, &bytes) ||
        __builtin_mul_overflow(bytes, walk->view_count, &bytes) ||
        __builtin_add_overflow(*route_bytes, bytes, route_bytes))
        return raise_value("the walks are too long");
    return true;
}

static bool parse_walk(Walk *walk, PyObject *fields, uint64_t *route_bytes) {
    PyObject *pool, *views;
    const char *blocks;
    Py_ssize_t blocks_size;
    long long head, heads, start, end, grain;
    int axes[SEGMENT_AXES];
    if (!PyTuple_Check(fields)) return raise_value("a walk is a tuple");
    if (!PyArg_ParseTuple(fields, "O!O!y#LLLLL(iiii)", pool_type, &pool, &PyTuple_Type, &views, &blocks,
                          &blocks_size, &head, &heads, &start, &end, &grain, &axes[0], &axes[1], &axes[2],
                          &axes[3]))
        return false;
    walk->pool = (Pool *)Py_NewRef(pool);
    if (head < 0 || heads < 1 || (uint64_t)head + (uint64_t)heads > walk->pool->shape[HEAD_AXIS])
        return raise_value("the heads are outside the pool");
    if (start < 0 || end <= start || grain < 1) return raise_value("a walk needs tokens and a grain");
    walk->head = (uint64_t)head;
    walk->heads = (uint64_t)heads;
    walk->start = (uint64_t)start;
    walk->end = (uint64_t)end;
    walk->grain = (uint64_t)grain;
    return parse_views(walk, views) && parse_blocks(walk, blocks, (size_t)blocks_size) &&
           parse_axes(walk, axes) && measure(walk, route_bytes);
}

bool route_parse(Route *route, PyObject *walks) {
    PyObject *frozen = PySequence_Tuple(walks);
    if (!frozen) return false;
    size_t count = (size_t)PyTuple_Size(frozen);
    bool parsed = count ? true : (bool)raise_value("a route needs a walk");
    if (parsed && !(route->walks = calloc(count, sizeof(Walk)))) parsed = PyErr_NoMemory();
    while (parsed && route->count < count) {
        PyObject *fields = PyTuple_GetItem(frozen, (Py_ssize_t)route->count);
        parsed = parse_walk(&route->walks[route->count++], fields, &route->bytes);
    }
    Py_DECREF(frozen);
    return parsed;
}

void route_release(Route *route) {
    for (size_t index = 0; index < route->count; index++) {
        Py_XDECREF((PyObject *)route->walks[index].pool);
        free(route->walks[index].views);
        free(route->walks[index].blocks);
    }
    free(route->walks);
}

static PyObject *list_window(const Route *route, uint64_t offset, uint64_t length, size_t count) {
    struct iovec pieces[IOV_MAX];
    Cursor cursor;
    if (!length || offset > route->bytes || length > route->bytes - offset)
        return raise_value("the window is outside the walks");
    cursor_seek(&cursor, route, offset);
    if (cursor_list(&cursor, length, pieces, &count) < length) return Py_NewRef(Py_None);
    return PyBytes_FromStringAndSize((char *)pieces, (Py_ssize_t)(count * sizeof(struct iovec)));
}

PyObject *list_pieces(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *walks;
    unsigned long long offset, length, most;
    if (!PyArg_ParseTuple(arguments, "OKKK", &walks, &offset, &length, &most)) return NULL;
    Route route = {0};
    PyObject *listed = route_parse(&route, walks) ? list_window(&route, offset, length, least(most, IOV_MAX)) : NULL;
    route_release(&route);
    return listed;
}
