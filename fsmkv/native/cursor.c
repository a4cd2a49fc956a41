/* Follows one side of a job through memory, a contiguous run at a time. */
#include "plan.h"

static void stand_at_token(Cursor *cursor, uint64_t token) {
    const Plan *plan = cursor->plan;
    uint64_t block_tokens = plan->layers->shape[TOKEN_AXIS];
    cursor->token = token;
    cursor->block = token / block_tokens - plan->start / block_tokens;
    cursor->in_block = token % block_tokens;
    cursor->in_grain = token % plan->grain;
}

/* Folds the segment's innermost axes into one run for as long as they are contiguous. */
static void enter_segment(Cursor *cursor) {
    const Plan *plan = cursor->plan;
    const Layers *layers = plan->layers;
    const Layer *layer = &layers->rows[plan->views[cursor->view]];
    uint64_t to_a_boundary = least(layers->shape[TOKEN_AXIS] - cursor->in_block, plan->grain - cursor->in_grain);
    cursor->tokens = least(to_a_boundary, plan->end - cursor->token);
    const uint64_t sizes[AXIS_COUNT] = {1, layers->shape[KV_AXIS], plan->heads, cursor->tokens,
                                        layers->shape[DIM_AXIS]};
    cursor->run = layers->itemsize;
    cursor->depth = 0;
    for (int position = SEGMENT_AXES - 1; position >= 0; position--) {
        int axis = plan->axes[position];
        if (sizes[axis] == 1) continue;
        if (cursor->depth == 0 && layer->strides[axis] == cursor->run) {
            cursor->run *= sizes[axis];
        } else {
            cursor->sizes[cursor->depth] = sizes[axis];
            cursor->strides[cursor->depth] = layer->strides[axis];
            cursor->indexes[cursor->depth++] = 0;
        }
    }
    cursor->run_address = layer->address + plan->blocks[cursor->block] * layer->strides[BLOCK_AXIS] +
                          plan->head * layer->strides[HEAD_AXIS] + cursor->in_block * layer->strides[TOKEN_AXIS];
}

static bool step_within_segment(Cursor *cursor) {
    for (int level = 0; level < cursor->depth; level++) {
        cursor->run_address += cursor->strides[level];
        if (++cursor->indexes[level] < cursor->sizes[level]) return true;
        cursor->run_address -= cursor->sizes[level] * cursor->strides[level];
        cursor->indexes[level] = 0;
    }
    return false;
}

static bool step_to_next_segment(Cursor *cursor) {
    const Plan *plan = cursor->plan;
    if ((cursor->token += cursor->tokens) < plan->end) {
        if ((cursor->in_grain += cursor->tokens) == plan->grain) cursor->in_grain = 0;
        if ((cursor->in_block += cursor->tokens) == plan->layers->shape[TOKEN_AXIS]) {
            cursor->in_block = 0;
            cursor->block++;
        }
    } else {
        if (++cursor->view == plan->view_count) {
            if (plan == cursor->last_plan) return false;
            cursor->plan++;
            cursor->view = 0;
        }
        stand_at_token(cursor, cursor->plan->start);
    }
    enter_segment(cursor);
    return true;
}

void cursor_next_run(Cursor *cursor) {
    if (step_within_segment(cursor) || step_to_next_segment(cursor)) {
        cursor->at = (char *)(uintptr_t)cursor->run_address;
        cursor->left = cursor->run;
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

    uint64_t layer_bytes = (plan->end - plan->start) * plan->token_bytes;
    cursor->view = offset / layer_bytes;
    offset %= layer_bytes;

    /* Whatever its order inside, a segment takes as many bytes as its tokens do. */
    uint64_t token = plan->start + offset / plan->token_bytes;
    token -= least(token - plan->start, least(token % plan->layers->shape[TOKEN_AXIS], token % plan->grain));
    offset -= (token - plan->start) * plan->token_bytes;
    stand_at_token(cursor, token);
    enter_segment(cursor);

    uint64_t runs = offset / cursor->run;
    for (int level = 0; level < cursor->depth; level++) {
        cursor->indexes[level] = runs % cursor->sizes[level];
        cursor->run_address += cursor->indexes[level] * cursor->strides[level];
        runs /= cursor->sizes[level];
    }
    cursor->at = (char *)(uintptr_t)(cursor->run_address + offset % cursor->run);
    cursor->left = cursor->run - offset % cursor->run;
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
