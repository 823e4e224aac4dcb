// A product on tensor cores; `warps.cl` has their words. A work-group makes ROWS by COLUMNS
// results, and each of its warps WARP_ROWS by WARP_COLUMNS of them. As in `product_tiled.cl`,
// SLICES of the group may share the terms between them.
//
// The factors pass through a ring of STAGES in local memory, DEPTH terms in each, as float16 or as
// tf32. One that already has that type, in whole chunks, is copied there in the background.

#define HALVES (TERM_BYTES == 2)
#define CHUNK (16 / TERM_BYTES)
#define ACROSS (COLUMNS / WARP_COLUMNS)
#define DOWN (ROWS / WARP_ROWS)
#define SHARE (DEPTH / SLICES / (2 * CHUNK))
#define TALL (WARP_ROWS / 16)
#define WIDE (WARP_COLUMNS / 8)

// Local memory is counted in chunks. The weights lie there in strips of columns, as they do in
// their panels, so that a warp fetches them from neighbouring addresses.
#define STRIP (COLUMNS < 32 ? COLUMNS : 32)
#define INPUT_LINE (DEPTH / CHUNK)
#define WEIGHTS_LINE (STRIP / CHUNK)
#define INPUT_SIZE (ROWS * INPUT_LINE)
#define STAGE_SIZE (INPUT_SIZE + DEPTH * COLUMNS / CHUNK)
#define BAND (DOWN * 16)
#define SUMS_LINE (COLUMNS / 4 + 2)
#define SUMS_SIZE (SLICES * BAND * SUMS_LINE)
#define LOCAL_SIZE (STAGES * STAGE_SIZE > SUMS_SIZE ? STAGES * STAGE_SIZE : SUMS_SIZE)

// Each work-item fetches one chunk in every GROUP. It ends with some vectors of each band.
#define INPUT_FETCHES (INPUT_SIZE / GROUP)
#define WEIGHTS_FETCHES ((STAGE_SIZE - INPUT_SIZE) / GROUP)
#define RESULTS_STEP (GROUP / (COLUMNS / 4))
#define RESULTS ((BAND + RESULTS_STEP - 1) / RESULTS_STEP)

// Where chunk `at` is kept, among lines of `line` chunks. Lines have their chunks in different
// orders, so that the rows of a matrix lie in different banks. The orders repeat after 8 lines.
INLINE uint swizzled(uint at, uint line) { return at ^ at / max(line, 8u) % min(line, 8u); }

// Weights in tf32 are read as words, two chunks from each of four lines.
INLINE uint weights_slot(uint at) {
    return HALVES ? swizzled(at, WEIGHTS_LINE) : at ^ at / 8 % (WEIGHTS_LINE / 2) * 2;
}

INLINE uint2 four_halves(real four) { return (uint2)(to_halves(four.lo), to_halves(four.hi)); }

INLINE void stage_input(const Task *t, local uint4 *to, Corner from, index k) {
#if ALIGNED && CHUNKED_INPUT
    index at;
    const bool found = locate_input(t, from, k, &at);
    start_copy(to, t->input + (found ? at : 0), found);
#elif HALVES
    *to = (uint4)(four_halves(fetch_input(t, from, k)), four_halves(fetch_input(t, from, k + 4)));
#else
    *to = as_uint4(fetch_input(t, from, k));
#endif
}

// Columns past the end repeat the last ones, and their results are never stored.
INLINE real some_weights(const Task *t, index batch, index k, index column) {
    column = min(column, (t->columns - 1) & ~3);
    return fetch_weights(t, weights_at(t, batch, column), k, column);
}

INLINE void stage_weights(const Task *t, local uint4 *to, index batch, index k, index column) {
#if ALIGNED && CHUNKED_WEIGHTS
    column = min(column, (t->columns - 1) & -CHUNK);
    const bool found = within_depth(t, k);
    const index at = (found ? k : 0) * PANEL + (uindex)column % PANEL;
    start_copy(to, weights_at(t, batch, column) + at, found);
#elif HALVES
    const real first = some_weights(t, batch, k, column);
    *to = (uint4)(four_halves(first), four_halves(some_weights(t, batch, k, column + 4)));
#else
    *to = as_uint4(some_weights(t, batch, k, column));
#endif
}

// Start to bring the round whose first term is `k` into a stage, if there is such a round.
INLINE void fill(const Task *t, local uint4 *stage, Place place, const Corner *corners, index k) {
    if (k >= t->depth) return;
    const uint item = get_local_id(0) % GROUP;  // the compiler does not know its range
    UNROLL for (int i = 0; i < INPUT_FETCHES; i++) {
        local uint4 *to = stage + swizzled(item + i * GROUP, INPUT_LINE);
        stage_input(t, to, corners[i], k + item % INPUT_LINE * CHUNK);
    }
    UNROLL for (int i = 0; i < WEIGHTS_FETCHES; i++) {
        const uint at = item + i * GROUP, line = at / WEIGHTS_LINE;
        const index column = place.left + line / DEPTH * STRIP + at % WEIGHTS_LINE * CHUNK;
        local uint4 *to = stage + INPUT_SIZE + weights_slot(at);
        stage_weights(t, to, place.batch, k + line % DEPTH, column);
    }
}

typedef struct { uint4 input[TALL]; uint2 weights[WIDE]; } Fragments;

// A warp's factors for one step of a stage. The warps that lie above each other take turns of 16
// rows, so that a band's rows are neighbours.
INLINE Fragments load_fragments(local const uint4 *stage, uint step, uint y, uint x) {
    const uint lane = get_local_id(0) % 32;
    Fragments own;
    UNROLL for (int c = 0; c < WIDE; c += HALVES ? 2 : 1) {
        const uint column = x * WARP_COLUMNS + c * 8, chunk = column % STRIP / CHUNK;
        local const uint4 *lines =
            stage + INPUT_SIZE + (column / STRIP * DEPTH + step * 2 * CHUNK) * WEIGHTS_LINE;
#if HALVES
        const uint4 both =
            load_transposed(lines + weights_slot(lane % 16 * WEIGHTS_LINE + chunk + lane / 16));
        own.weights[c] = both.lo, own.weights[c + 1] = both.hi;
#else
        lines += weights_slot(lane % 4 * WEIGHTS_LINE + chunk + lane / 16);
        local const uint *word = (local const uint *)lines + lane / 4 % 4;
        own.weights[c] = (uint2)(to_tf32(word[0]), to_tf32(word[16 * WEIGHTS_LINE]));
#endif
    }
    const uint at = swizzled((y * 16 + lane % 16) * INPUT_LINE + step * 2 + lane / 16, INPUT_LINE);
    UNROLL for (int r = 0; r < TALL; r++) {
        const uint4 a = load_matrices(stage + at + r * BAND * INPUT_LINE);
        own.input[r] = HALVES ? a : (uint4)(to_tf32(a.x), to_tf32(a.y), to_tf32(a.z), to_tf32(a.w));
    }
    return own;
}

INLINE void multiply(float4 sums[TALL][WIDE], const Fragments *own) {
    UNROLL for (int r = 0; r < TALL; r++)
        UNROLL for (int c = 0; c < WIDE; c++)
#if HALVES
            sums[r][c] = multiply_halves(sums[r][c], own->input[r], own->weights[c]);
#else
            sums[r][c] = multiply_tf32(sums[r][c], own->input[r], own->weights[c]);
#endif
}

// Four neighbouring results of one line of a band, added up over the slices.
INLINE real summed(local const float4 *band, int line, int four) {
    real sum = band[line * SUMS_LINE + four];
    UNROLL for (int s = 1; s < SLICES; s++) sum += band[(s * BAND + line) * SUMS_LINE + four];
    return sum;
}

// Add up the slices of the band whose first row is `top`, and store its results.
INLINE void finish_band(const Task *t, local const float4 *band, Place place, index top) {
    const int four = get_local_id(0) % (COLUMNS / 4), first = get_local_id(0) / (COLUMNS / 4);
    const index column = place.left + four * 4, end = min(t->rows - top, (index)BAND);
    if (column >= t->columns) return;
    if (RESULTS > 1 && end == BAND) {
        // With no branch or store between them, the epilogue's loads are all in flight together.
        outcome results[RESULTS];
        UNROLL for (int i = 0; i < RESULTS; i++) {
            const int line = first + i * RESULTS_STEP;
            results[i] = finished(t, summed(band, line, four), place.batch, top + line, column);
        }
        UNROLL for (int i = 0; i < RESULTS; i++)
            store_result(t, results[i], place.batch, top + first + i * RESULTS_STEP, column);
        return;
    }
    _Pragma("unroll 1") for (int line = first; line < end; line += RESULTS_STEP) {
        const real sum = summed(band, line, four);
        const index row = top + line;
        store_result(t, finished(t, sum, place.batch, row, column), place.batch, row, column);
    }
}

KERNEL {
    const Task task = TASK, *t = &task;
    local uint4 shared[LOCAL_SIZE];
    const uint item = get_local_id(0), lane = item % 32, warp = item / 32;
    const int x = warp % ACROSS, y = warp / ACROSS % DOWN, slice = warp / (ACROSS * DOWN);
    const Place place = place_of_group(t);

    Corner corners[INPUT_FETCHES];
    UNROLL for (int i = 0; i < INPUT_FETCHES; i++)
        corners[i] = corner(t, place.batch, place.top + (item + i * GROUP) / INPUT_LINE);

    float4 sums[TALL][WIDE];
    UNROLL for (int r = 0; r < TALL; r++)
        UNROLL for (int c = 0; c < WIDE; c++) sums[r][c] = 0;

    _Pragma("unroll 1") for (int turn = 0; turn < STAGES; turn++) {
        fill(t, shared + turn * STAGE_SIZE, place, corners, turn * DEPTH);
        COMMIT_COPIES();
    }
    AWAIT_COPIES(STAGES - 1);
    barrier(CLK_LOCAL_MEM_FENCE);

    // Fragments are loaded a step ahead. So a stage is spent before its last step is multiplied,
    // and the tensor cores have work while the next stage's first fragments arrive.
    local uint4 *stage = shared;
    Fragments next = load_fragments(stage, slice * SHARE, y, x);
    _Pragma("unroll 1") for (index k = 0; k < t->depth; k += DEPTH) {
        UNROLL for (int step = 1; step < SHARE; step++) {
            const Fragments now = next;
            next = load_fragments(stage, slice * SHARE + step, y, x);
            multiply(sums, &now);
        }
        AWAIT_COPIES(STAGES - 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        const Fragments now = next;
        local uint4 *const spent = stage;
        stage = stage == shared + (STAGES - 1) * STAGE_SIZE ? shared : stage + STAGE_SIZE;
        next = load_fragments(stage, slice * SHARE, y, x);
        multiply(sums, &now);
        fill(t, spent, place, corners, k + STAGES * DEPTH);
        COMMIT_COPIES();
    }

    // A lane's sums are scattered, so they go through local memory, a band of rows at a time.
    const int line = slice * BAND + y * 16 + lane / 4;
    local float2 *pairs = (local float2 *)(shared + line * SUMS_LINE) + x * WIDE * 4 + lane % 4;
    _Pragma("unroll 1") for (int band = 0; band < TALL; band++) {
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int c = 0; c < WIDE; c++) {
            pairs[c * 4] = sums[0][c].lo, pairs[c * 4 + 16 * SUMS_LINE] = sums[0][c].hi;
            // The other bands move up: to pick one by `band` would take the sums out of registers.
            UNROLL for (int r = 1; r < TALL; r++) sums[r - 1][c] = sums[r][c];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        finish_band(t, (local const float4 *)shared, place, place.top + band * BAND);
    }
}
