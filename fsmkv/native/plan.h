/* Each side of a job is a run of bytes, laid over caches by one or more copy plans.
 * `layout/plan.py` defines the order. A cursor reaches any offset without visiting those before it,
 * which lets threads share a job and frames arrive in any order. */
#pragma once

#include "layers.h"

#include <sys/uio.h>

enum { SEGMENT_AXES = AXIS_COUNT - 1 };

/* Where one side has a plan's rows. Those of a run are `stride` apart, and runs begin `step` apart. */
typedef struct {
    uint64_t start, stride, step, block_rows;
} Track;

typedef struct {
    Layers *layers;
    uint32_t *views, *blocks;
    uint64_t view_count, head, heads, end;
    bool is_spaced; /* or else its rows are one run, with none between them */
    uint64_t run, rows;
    Track own, other;
    int axes[SEGMENT_AXES]; /* outermost first */
    uint64_t row_bytes;     /* in one layer */
    uint64_t offset;        /* of its first byte in the side */
} Plan;

/* A row on a track: a place in the plan's list of blocks, and one in that block. */
typedef struct {
    uint64_t block, row;
} Spot;

typedef struct {
    Plan *plans;
    size_t count;
    uint64_t bytes;
    bool is_borrowed; /* it holds no reference to its layers, and so needs no GIL */
} Side;

typedef struct {
    char *at;      /* the next byte */
    uint64_t left; /* how many are contiguous from there; 0 at the side's end */

    const Plan *plan, *last_plan;
    uint64_t view, row, in_run; /* where the segment starts, counting only the plan's rows */
    Spot own, other;
    uint64_t rows, piece, piece_address;
    int depth; /* how many of the segment's axes lie outside a piece */
    uint64_t sizes[SEGMENT_AXES], strides[SEGMENT_AXES], indexes[SEGMENT_AXES];
} Cursor;

/* These two need the GIL. After `side_parse`, successful or not, call `side_release`. */
bool side_parse(Side *side, PyObject *plans);
void side_release(Side *side);

/* Gives a plan its blocks and axes, and adds it to a side's length; or says what is wrong. It needs no GIL. The views
 * must be in the cache, the other fields below 2^63, and the heads, the length and the grain above 0. */
const char *plan_complete(Plan *plan, const char *blocks, size_t size, const int axes[SEGMENT_AXES],
                          uint64_t *side_bytes);

PyObject *list_pieces(PyObject *module, PyObject *arguments);

/* `offset` is less than the side's length. */
void cursor_seek(Cursor *cursor, const Side *side, uint64_t offset);
void cursor_next_piece(Cursor *cursor);

static inline void cursor_advance(Cursor *cursor, uint64_t bytes) {
    cursor->at = (char *)((uintptr_t)cursor->at + bytes);
    if ((cursor->left -= bytes) == 0) cursor_next_piece(cursor);
}

/* A cursor on a plain buffer, which never comes to an end. */
static inline Cursor cursor_on(char *buffer) { return (Cursor){.at = buffer, .left = UINT64_MAX}; }

/* Lists up to `bytes` in at most `*count` pieces, joining neighbours. Returns how many bytes it listed. */
uint64_t cursor_list(Cursor *cursor, uint64_t bytes, struct iovec *pieces, size_t *count);

static inline uint64_t plan_blocks(const Plan *plan) {
    return (plan->end - 1) / plan->own.block_rows - plan->own.start / plan->own.block_rows + 1;
}

static inline uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }
