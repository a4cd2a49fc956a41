/* Copies any number of moves in one launch. A move is a window on the bytes of two copy plans, which
 * `layout/plan.py` defines, or of one plan and a flat buffer. `kernel.py` writes these structures.
 *
 * The window is cut into tiles. Each row of a thread block takes a tile, and finds its own addresses, as
 * the C cursor does. There is no barrier and no shared memory, so any grid and any block give the same result. */

typedef unsigned long long u64;
typedef unsigned u32;

enum { ARGUMENT_BYTES = 4096 }; /* the most that every CUDA lets a kernel take */
enum { TILE_BYTES = 8192, LOADS_IN_FLIGHT = 8, AXES = 4, HEAD_AXIS = 1, TOKEN_AXIS = 2 };

/* A GPU has no instruction that divides, and finding addresses would otherwise take longer than copying. */
template <typename Word> struct Divisor {
    Word value, reciprocal; /* the largest word, divided by the value */
};

/* Unsigned, so that a negative stride wraps around to the right address. */
struct Strides {
    u64 block, within[AXES];
};

struct Side {
    u64 addresses, strides, blocks; /* where these lists lie in the table; 0 for a flat buffer */
    u64 strides_differ;             /* or else the layers share one entry */
    Divisor<u64> block_rows;
    Divisor<u64> stride; /* between the rows of a run */
    u64 step;            /* from one run to the next */
    u64 skipped;         /* the first block's rows that come before the plan's */
    u64 head;
    u64 origin; /* of a flat buffer: where the plan's first byte would lie */
};

struct Move {
    u64 first_tile; /* of the launch */
    u64 from, to;   /* the window */
    Divisor<u64> rows, run, row_bytes;
    u64 itemsize;
    u64 axes[AXES], sizes[AXES]; /* outermost first */
    Side source, target;
};

/* One side of a segment. */
struct Place {
    u64 address, strides[AXES];
};

/* Rows of one run that lie in one block on each side: a nest of pieces, each contiguous on both. */
struct Segment {
    u64 offset, bytes; /* in the plan */
    u64 piece, sizes[AXES];
    Place source, target;
};

#define INLINE __device__ __forceinline__

INLINE u64 least(u64 a, u64 b) { return a < b ? a : b; }
INLINE u64 most(u64 a, u64 b) { return a > b ? a : b; }
INLINE u32 high_product(u32 a, u32 b) { return __umulhi(a, b); }
INLINE u64 high_product(u64 a, u64 b) { return __umul64hi(a, b); }

/* Leaves the quotient in `number`, and returns the remainder. The first estimate is at most one too low. */
template <typename Word> INLINE Word divide(Word &number, const Divisor<Word> &by) {
    Word quotient = high_product(number, by.reciprocal), rest = number - quotient * by.value;
    bool is_low = rest >= by.value;
    number = quotient + is_low;
    return is_low ? rest - by.value : rest;
}

INLINE const Move &move_holding(const Move *moves, u32 count, u64 tile) {
    u32 low = 0, high = count;
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if (moves[middle].first_tile <= tile)
            low = middle;
        else
            high = middle;
    }
    return moves[low];
}

INLINE Place place_of(const char *table, const Move &move, const Side &side, const Segment &segment, u64 view,
                      u64 listed, u64 in_block) {
    Place place;
    if (side.addresses) {
        const Strides &strides = ((const Strides *)(table + side.strides))[side.strides_differ ? view : 0];
        place.address = ((const u64 *)(table + side.addresses))[view] + ((const u32 *)(table + side.blocks))[listed] * strides.block +
                        side.head * strides.within[HEAD_AXIS] + in_block * strides.within[TOKEN_AXIS];
#pragma unroll
        for (int level = 0; level < AXES; level++)
            place.strides[level] = strides.within[move.axes[level]] * (move.axes[level] == TOKEN_AXIS ? side.stride.value : 1);
    } else {
        u64 stride = move.itemsize;
        place.address = side.origin + segment.offset;
#pragma unroll
        for (int level = AXES - 1; level >= 0; level--) {
            place.strides[level] = stride;
            stride *= segment.sizes[level];
        }
    }
    return place;
}

/* The innermost axes join the piece for as long as they are contiguous on both sides. */
INLINE void fold(Segment &segment) {
    bool folding = true;
#pragma unroll
    for (int level = AXES - 1; level >= 0; level--) {
        if (segment.sizes[level] == 1) continue;
        folding &= segment.source.strides[level] == segment.piece && segment.target.strides[level] == segment.piece;
        if (folding) {
            segment.piece *= segment.sizes[level];
            segment.sizes[level] = 1;
        }
    }
}

/* Where a row lies on one side, and how many of its run's rows that block could hold before it and from it on. */
struct Spot {
    u64 block, row, behind, ahead;
};

INLINE Spot spot_on(const Side &side, u64 runs, u64 in_run) {
    Spot spot;
    spot.block = side.skipped + runs * side.step + in_run * side.stride.value;
    spot.behind = spot.row = divide(spot.block, side.block_rows);
    spot.ahead = side.block_rows.value - spot.row + side.stride.value - 1;
    divide(spot.behind, side.stride), divide(spot.ahead, side.stride);
    return spot;
}

INLINE Segment segment_holding(const char *table, const Move &move, u64 offset) {
    u64 view = offset, in_row = divide(view, move.row_bytes), row = divide(view, move.rows);
    u64 runs = row, in_run = divide(runs, move.run);
    Spot source = spot_on(move.source, runs, in_run), target = spot_on(move.target, runs, in_run);
    u64 behind = least(in_run, least(source.behind, target.behind));
    u64 ahead = least(least(move.rows.value - row, move.run.value - in_run), least(source.ahead, target.ahead));
    Segment segment;
    segment.offset = offset - in_row - behind * move.row_bytes.value;
    segment.bytes = (behind + ahead) * move.row_bytes.value;
    segment.piece = move.itemsize;
#pragma unroll
    for (int level = 0; level < AXES; level++)
        segment.sizes[level] = move.axes[level] == TOKEN_AXIS ? behind + ahead : move.sizes[level];
    segment.source = place_of(table, move, move.source, segment, view, source.block, source.row - behind * move.source.stride.value);
    segment.target = place_of(table, move, move.target, segment, view, target.block, target.row - behind * move.target.stride.value);
    fold(segment);
    return segment;
}

/* A width is safe if it divides this. */
INLINE u32 alignment_of(const Segment &segment) {
    u64 bits = segment.piece | segment.source.address | segment.target.address;
#pragma unroll
    for (int level = 0; level < AXES; level++)
        if (segment.sizes[level] > 1) bits |= segment.source.strides[level] | segment.target.strides[level];
    return (u32)bits;
}

/* Turns offsets in a segment into addresses. Its words must hold the segment's length. */
template <typename Word> struct Nest {
    Divisor<Word> piece, sizes[AXES];

    INLINE Nest(const Segment &segment) : piece(divisor(segment.piece)) {
#pragma unroll
        for (int level = 0; level < AXES; level++) sizes[level] = divisor(segment.sizes[level]);
    }

    static INLINE Divisor<Word> divisor(u64 value) { return {(Word)value, value > 1 ? ~(Word)0 / (Word)value : ~(Word)0}; }

    INLINE u64 address(const Place &place, Word offset) const {
        u64 found = place.address + divide(offset, piece);
#pragma unroll
        for (int level = AXES - 1; level >= 0; level--)
            if (sizes[level].value > 1) found += divide(offset, sizes[level]) * place.strides[level];
        return found;
    }
};

/* For a segment that is one piece. */
struct Line {
    INLINE u64 address(const Place &place, u32 offset) const { return place.address + offset; }
};

/* A thread issues several loads before its first store, since only that hides the memory's latency. The
 * accesses bypass L1, which keeps the table. Marking them as streaming was 6% slower on an H200. */
template <typename Unit, int LOADS, typename Word, typename Shape>
INLINE void copy_units(const Segment &segment, const Shape &shape, Word from, Word to) {
    const u32 step = blockDim.x * sizeof(Unit);
#pragma unroll 1
    for (Word offset = from + threadIdx.x * sizeof(Unit); offset < to; offset += LOADS * step) {
        Unit held[LOADS] = {};
#pragma unroll
        for (u32 index = 0; index < LOADS; index++)
            if (offset + index * step < to)
                held[index] = __ldcg((const Unit *)shape.address(segment.source, offset + index * step));
#pragma unroll
        for (u32 index = 0; index < LOADS; index++)
            if (offset + index * step < to)
                __stcg((Unit *)shape.address(segment.target, offset + index * step), held[index]);
    }
}

INLINE void copy_part(const Segment &segment, u64 from, u64 to) {
    u32 alignment = alignment_of(segment) | (u32)from | (u32)to;
    if (alignment % 16 == 0 && segment.bytes < 1u << 31) {
        if (segment.piece == segment.bytes)
            copy_units<uint4, LOADS_IN_FLIGHT, u32>(segment, Line(), from, to);
        else
            copy_units<uint4, LOADS_IN_FLIGHT / 2, u32>(segment, Nest<u32>(segment), from, to);
        return;
    }
    Nest<u64> nest(segment);
    if (alignment % 16 == 0)
        copy_units<uint4, 1>(segment, nest, from, to);
    else if (alignment % 4 == 0)
        copy_units<u32, 1>(segment, nest, from, to);
    else if (alignment % 2 == 0)
        copy_units<unsigned short, 1>(segment, nest, from, to);
    else
        copy_units<unsigned char, 1>(segment, nest, from, to);
}

INLINE void copy_moves(const char *table, u64 moves, u64 tiles) {
    u64 rows = (u64)gridDim.x * blockDim.y;
    for (u64 tile = (u64)blockIdx.x * blockDim.y + threadIdx.y; tile < tiles; tile += rows) {
        const Move &move = move_holding((const Move *)table, moves, tile);
        u64 edge = (move.from / TILE_BYTES + tile - move.first_tile) * TILE_BYTES;
        for (u64 at = most(edge, move.from), stop = least(edge + TILE_BYTES, move.to); at < stop;) {
            Segment segment = segment_holding(table, move, at);
            u64 until = least(stop, segment.offset + segment.bytes);
            copy_part(segment, at - segment.offset, until - segment.offset);
            at = until;
        }
    }
}

/* Most tables travel in the launch itself. An upload would queue behind the model's, whatever its stream's priority. */
struct Carried {
    u64 moves, tiles;
    u64 table[ARGUMENT_BYTES / sizeof(u64) - 2];
};

struct Uploaded {
    u64 moves, tiles;
    const char *table;
};

/* Without this, to take the argument's address gives each thread a copy of it. */
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

extern "C" __global__ void copy_carried(const IN_PLACE Carried work) { copy_moves((const char *)work.table, work.moves, work.tiles); }
extern "C" __global__ void copy_uploaded(const Uploaded work) { copy_moves(work.table, work.moves, work.tiles); }
