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

// Local memory is counted in chunks. Lines are padded, so that a warp reads from every bank.
#define INPUT_CHUNKS (DEPTH / CHUNK)
#define INPUT_LINE (INPUT_CHUNKS + 1)
#define WEIGHTS_CHUNKS (COLUMNS / CHUNK)
#define WEIGHTS_LINE (WEIGHTS_CHUNKS + TERM_BYTES / 2)
#define STAGE_SIZE (ROWS * INPUT_LINE + DEPTH * WEIGHTS_LINE)
#define BAND (DOWN * 16)
#define SUMS_LINE (COLUMNS / 4 + 2)
#define SUMS_SIZE (SLICES * BAND * SUMS_LINE)
#define LOCAL_SIZE (STAGES * STAGE_SIZE > SUMS_SIZE ? STAGES * STAGE_SIZE : SUMS_SIZE)

// Each work-item fetches one chunk in every so many lines. It ends with some vectors of each band.
#define INPUT_STEP (GROUP / INPUT_CHUNKS)
#define INPUT_FETCHES (ROWS / INPUT_STEP)
#define WEIGHTS_STEP (GROUP / WEIGHTS_CHUNKS)
#define WEIGHTS_FETCHES (DEPTH / WEIGHTS_STEP)
#define RESULTS_STEP (GROUP / (COLUMNS / 4))
#define RESULTS ((BAND + RESULTS_STEP - 1) / RESULTS_STEP)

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

// The warps that lie above each other take turns of 16 rows, so that a band's rows are neighbours.
INLINE void multiply(local const uint4 *stage, float4 sums[TALL][WIDE], int slice, int y, int x) {
    const int lane = get_local_id(0) % 32;
    UNROLL for (int i = 0; i < SHARE; i++) {
        const int at = slice * SHARE + i;
        local const uint4 *input = stage + (y * 16 + lane % 16) * INPUT_LINE + at * 2 + lane / 16;
        local const uint4 *weights =
            stage + ROWS * INPUT_LINE + at * 2 * CHUNK * WEIGHTS_LINE + x * (WARP_COLUMNS / CHUNK);
        uint2 factors[WIDE];
#if HALVES
        UNROLL for (int c = 0; c < WIDE; c += 2) {
            const uint4 both = load_transposed(weights + lane % 16 * WEIGHTS_LINE + c + lane / 16);
            factors[c] = both.lo, factors[c + 1] = both.hi;
        }
#else
        local const uint *words = (local const uint *)(weights + lane % 4 * WEIGHTS_LINE);
        words += lane / 4;
        UNROLL for (int c = 0; c < WIDE; c++)
            factors[c] = (uint2)(to_tf32(words[c * 8]), to_tf32(words[c * 8 + 16 * WEIGHTS_LINE]));
#endif
        UNROLL for (int r = 0; r < TALL; r++) {
            uint4 a = load_matrices(input + r * BAND * INPUT_LINE);
            if (!HALVES) a = (uint4)(to_tf32(a.x), to_tf32(a.y), to_tf32(a.z), to_tf32(a.w));
            UNROLL for (int c = 0; c < WIDE; c++)
#if HALVES
                sums[r][c] = multiply_halves(sums[r][c], a, factors[c]);
#else
                sums[r][c] = multiply_tf32(sums[r][c], a, factors[c]);
#endif
        }
    }
}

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

    const int input_chunk = item % INPUT_CHUNKS, input_line = item / INPUT_CHUNKS;
    const int weights_chunk = item % WEIGHTS_CHUNKS, weights_line = item / WEIGHTS_CHUNKS;
    Corner corners[INPUT_FETCHES];
    UNROLL for (int i = 0; i < INPUT_FETCHES; i++)
        corners[i] = corner(t, place.batch, place.top + input_line + i * INPUT_STEP);

    float4 sums[TALL][WIDE];
    UNROLL for (int r = 0; r < TALL; r++)
        UNROLL for (int c = 0; c < WIDE; c++) sums[r][c] = 0;

    // Each round fills the stage that the last one used, and uses the one that was filled longest
    // ago. The first rounds only fill, and the last only use.
    int turn = 0;
    _Pragma("unroll 1") for (index k = 0; k < t->depth + (STAGES - 1) * DEPTH; k += DEPTH) {
        AWAIT_COPIES(STAGES - 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k < t->depth) {
            local uint4 *input = shared + turn * STAGE_SIZE, *weights = input + ROWS * INPUT_LINE;
            UNROLL for (int i = 0; i < INPUT_FETCHES; i++) {
                local uint4 *to = input + (input_line + i * INPUT_STEP) * INPUT_LINE + input_chunk;
                stage_input(t, to, corners[i], k + input_chunk * CHUNK);
            }
            UNROLL for (int i = 0; i < WEIGHTS_FETCHES; i++) {
                const int line = weights_line + i * WEIGHTS_STEP;
                local uint4 *to = weights + line * WEIGHTS_LINE + weights_chunk;
                stage_weights(t, to, place.batch, k + line, place.left + weights_chunk * CHUNK);
            }
        }
        COMMIT_COPIES();
        turn = turn + 1 == STAGES ? 0 : turn + 1;
        if (k >= (STAGES - 1) * DEPTH) multiply(shared + turn * STAGE_SIZE, sums, slice, y, x);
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
