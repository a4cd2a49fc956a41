/* Follows one side of a job through memory, a contiguous piece at a time. */
#include "plan.h"

static Spot spot_on(const Track *track, uint64_t runs, uint64_t in_run) {
    uint64_t row = track->start % track->block_rows + runs * track->step + in_run * track->stride;
    return (Spot){row / track->block_rows, row % track->block_rows};
}

static void stand_at_row(Cursor *cursor, uint64_t row) {
    const Plan *plan = cursor->plan;
    cursor->row = row;
    cursor->in_run = row % plan->run;
    cursor->own = spot_on(&plan->own, row / plan->run, cursor->in_run);
    cursor->other = spot_on(&plan->other, row / plan->run, cursor->in_run);
}

/* This and `move_on` come with every segment, and so divide only when they must. */
static uint64_t rows_left_in_block(const Track *track, Spot spot) {
    uint64_t left = track->block_rows - spot.row;
    return track->stride == 1 ? left : (left - 1) / track->stride + 1;
}

static void move_on(Spot *spot, const Track *track, uint64_t rows, uint64_t ended_run) {
    spot->row += rows * track->stride + (ended_run ? track->step - ended_run * track->stride : 0);
    if (spot->row < track->block_rows) return;
    uint64_t blocks = spot->row < 2 * track->block_rows ? 1 : spot->row / track->block_rows;
    spot->block += blocks, spot->row -= blocks * track->block_rows;
}

/* Folds the segment's innermost axes into one piece for as long as they are contiguous. */
static void enter_segment(Cursor *cursor) {
    const Plan *plan = cursor->plan;
    const Layers *layers = plan->layers;
    const Layer *layer = &layers->rows[plan->views[cursor->view]];
    uint64_t in_blocks = least(rows_left_in_block(&plan->own, cursor->own), rows_left_in_block(&plan->other, cursor->other));
    cursor->rows = least(in_blocks, least(plan->run - cursor->in_run, plan->rows - cursor->row));
    const uint64_t sizes[AXIS_COUNT] = {1, layers->shape[KV_AXIS], plan->heads, cursor->rows, layers->shape[DIM_AXIS]};
    cursor->piece = layers->itemsize;
    cursor->depth = 0;
    for (int position = SEGMENT_AXES - 1; position >= 0; position--) {
        int axis = plan->axes[position];
        if (sizes[axis] == 1) continue;
        uint64_t stride = layer->strides[axis] * (axis == TOKEN_AXIS ? plan->own.stride : 1);
        if (cursor->depth == 0 && stride == cursor->piece) {
            cursor->piece *= sizes[axis];
        } else {
            cursor->sizes[cursor->depth] = sizes[axis];
            cursor->strides[cursor->depth] = stride;
            cursor->indexes[cursor->depth++] = 0;
        }
    }
    cursor->piece_address = layer->address + plan->blocks[cursor->own.block] * layer->strides[BLOCK_AXIS] +
                            plan->head * layer->strides[HEAD_AXIS] + cursor->own.row * layer->strides[TOKEN_AXIS];
}

static bool step_within_segment(Cursor *cursor) {
    for (int level = 0; level < cursor->depth; level++) {
        cursor->piece_address += cursor->strides[level];
        if (++cursor->indexes[level] < cursor->sizes[level]) return true;
        cursor->piece_address -= cursor->sizes[level] * cursor->strides[level];
        cursor->indexes[level] = 0;
    }
    return false;
}

static bool step_to_next_segment(Cursor *cursor) {
    const Plan *plan = cursor->plan;
    if ((cursor->row += cursor->rows) < plan->rows) {
        uint64_t ended_run = (cursor->in_run += cursor->rows) == plan->run ? plan->run : 0;
        cursor->in_run -= ended_run;
        move_on(&cursor->own, &plan->own, cursor->rows, ended_run);
        move_on(&cursor->other, &plan->other, cursor->rows, ended_run);
    } else {
        if (++cursor->view == plan->view_count) {
            if (plan == cursor->last_plan) return false;
            cursor->plan++;
            cursor->view = 0;
        }
        stand_at_row(cursor, 0);
    }
    enter_segment(cursor);
    return true;
}

void cursor_next_piece(Cursor *cursor) {
    if (step_within_segment(cursor) || step_to_next_segment(cursor)) {
        cursor->at = (char *)(uintptr_t)cursor->piece_address;
        cursor->left = cursor->piece;
    }
}

static const Plan *plan_holding(const Side *side, uint64_t offset) {
    size_t low = 0, high = side->count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        *(side->plans[middle].offset <= offset ? &low : &high) = middle;
    }
    return &side->plans[low];
}

void cursor_seek(Cursor *cursor, const Side *side, uint64_t offset) {
    const Plan *plan = cursor->plan = plan_holding(side, offset);
    cursor->last_plan = &side->plans[side->count - 1];
    offset -= plan->offset;

    uint64_t layer_bytes = plan->rows * plan->row_bytes;
    cursor->view = offset / layer_bytes;
    offset %= layer_bytes;

    /* Whatever its order inside, a segment takes as many bytes as its rows do. */
    stand_at_row(cursor, offset / plan->row_bytes);
    uint64_t in_blocks = least(cursor->own.row / plan->own.stride, cursor->other.row / plan->other.stride);
    stand_at_row(cursor, cursor->row - least(cursor->in_run, in_blocks));
    offset -= cursor->row * plan->row_bytes;
    enter_segment(cursor);

    uint64_t pieces = offset / cursor->piece;
    for (int level = 0; level < cursor->depth; level++) {
        cursor->indexes[level] = pieces % cursor->sizes[level];
        cursor->piece_address += cursor->indexes[level] * cursor->strides[level];
        pieces /= cursor->sizes[level];
    }
    cursor->at = (char *)(uintptr_t)(cursor->piece_address + offset % cursor->piece);
    cursor->left = cursor->piece - offset % cursor->piece;
}

uint64_t cursor_list(Cursor *cursor, uint64_t bytes, struct iovec *pieces, size_t *count) {
    uint64_t listed = 0;
    size_t used = 0;
    while (listed < bytes) {
        uint64_t length = least(cursor->left, bytes - listed);
        if (used && (uintptr_t)pieces[used - 1].iov_base + pieces[used - 1].iov_len == (uintptr_t)cursor->at)
            pieces[used - 1].iov_len += length;
        else if (used < *count)
            pieces[used++] = (struct iovec){cursor->at, length};
        else
            break;
        listed += length;
        cursor_advance(cursor, length);
    }
    *count = used;
    return listed;
}
