// A product for GPUs. A work-group makes ROWS by COLUMNS results, DEPTH terms at a time, through
// local memory. A work-item holds ITEM_ROWS by ITEM_COLUMNS sums.
//
// A small product has too few results to fill a GPU. The group is then cut into SLICES, which
// share the terms between them and add up their sums at the end.

#define ACROSS (COLUMNS / ITEM_COLUMNS)
#define DOWN (ROWS / ITEM_ROWS)
#define QUADS (ITEM_COLUMNS / 4)
#define SHARE (DEPTH / SLICES)

// Local memory is counted in vectors. The input's lines are one longer, to spread them over banks.
#if TRANSPOSED
#define INPUT_LINE (ROWS / 4 + 1)
#define INPUT_SIZE (DEPTH * INPUT_LINE)
#else
#define INPUT_LINE (DEPTH / 4 + 1)
#define INPUT_SIZE (ROWS * INPUT_LINE)
#endif
#define WEIGHTS_LINE (COLUMNS / 4)
#define STAGE_SIZE (INPUT_SIZE + DEPTH * WEIGHTS_LINE)
#define SUMS_SIZE (SLICES > 1 ? SLICES * ROWS * WEIGHTS_LINE : 0)
#define LOCAL_SIZE (STAGES * STAGE_SIZE > SUMS_SIZE ? STAGES * STAGE_SIZE : SUMS_SIZE)

// Each work-item fetches one place in every so many lines.
#define INPUT_STEP (GROUP / (DEPTH / 4))
#define INPUT_FETCHES ((ROWS + INPUT_STEP - 1) / INPUT_STEP)
#define WEIGHTS_STEP (GROUP / WEIGHTS_LINE)
#define WEIGHTS_FETCHES ((DEPTH + WEIGHTS_STEP - 1) / WEIGHTS_STEP)
#define FITS(line, step, lines) ((lines) % (step) == 0 || (line) < (lines))

INLINE void stash_input(local terms *stage, int row, int four, terms value) {
#if TRANSPOSED
    const TermLanes lanes = {value};
    UNROLL for (int i = 0; i < 4; i++)
        ((local term *)(stage + (four * 4 + i) * INPUT_LINE))[row] = lanes.lane[i];
#else
    stage[row * INPUT_LINE + four] = value;
#endif
}

// A work-item's rows and columns interleave with its neighbours', so that they read side by side.
INLINE int item_row(int y, int r) {
    return TRANSPOSED ? (r / 4 * DOWN + y) * 4 + r % 4 : r * DOWN + y;
}

INLINE void multiply(
    local const terms *stage, terms sums[ITEM_ROWS][QUADS], int slice, int y, int x
) {
    local const terms *weights = stage + INPUT_SIZE + slice * SHARE * WEIGHTS_LINE + x;
#if TRANSPOSED
    local const terms *input = stage + slice * SHARE * INPUT_LINE + y;
    UNROLL for (int k = 0; k < SHARE; k++) {
        TermLanes values[ITEM_ROWS / 4];
        UNROLL for (int r = 0; r < ITEM_ROWS / 4; r++)
            values[r].all = input[k * INPUT_LINE + r * DOWN];
        UNROLL for (int q = 0; q < QUADS; q++) {
            const terms factors = weights[k * WEIGHTS_LINE + q * ACROSS];
            UNROLL for (int r = 0; r < ITEM_ROWS; r++)
                sums[r][q] = multiply_add(sums[r][q], values[r / 4].lane[r % 4], factors);
        }
    }
#else
    local const terms *input = stage + y * INPUT_LINE + slice * (SHARE / 4);
    UNROLL for (int four = 0; four < SHARE / 4; four++) {
        TermLanes values[ITEM_ROWS];
        UNROLL for (int r = 0; r < ITEM_ROWS; r++)
            values[r].all = input[r * DOWN * INPUT_LINE + four];
        UNROLL for (int k = 0; k < 4; k++)
            UNROLL for (int q = 0; q < QUADS; q++) {
                const terms factors = weights[(four * 4 + k) * WEIGHTS_LINE + q * ACROSS];
                UNROLL for (int r = 0; r < ITEM_ROWS; r++)
                    sums[r][q] = multiply_add(sums[r][q], values[r].lane[k], factors);
            }
    }
#endif
}

KERNEL {
    const Task task = TASK, *t = &task;
    local terms shared[LOCAL_SIZE];
    const uint item = get_local_id(0);
    const int x = item % ACROSS, y = item / ACROSS % DOWN, slice = item / (ACROSS * DOWN);
    const Place place = place_of_group(t);
    const index batch = place.batch, top = place.top, left = place.left;

    const int input_quad = item % (DEPTH / 4), input_line = item / (DEPTH / 4);
    Corner corners[INPUT_FETCHES];
    UNROLL for (int i = 0; i < INPUT_FETCHES; i++)
        corners[i] = corner(t, batch, top + input_line + i * INPUT_STEP);

    const int weights_quad = item % WEIGHTS_LINE, weights_line = item / WEIGHTS_LINE;
    const index fetched_column = min(left + weights_quad * 4, (t->columns - 1) & ~3);
    global const weights_element *weights = weights_at(t, batch, fetched_column);

    terms sums[ITEM_ROWS][QUADS];
    UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++) sums[i / QUADS][i % QUADS] = 0;

    // A carry goes through memory, since a GPU has no registers to spare. So it is left to
    // products that are deeper than a network's usual layers. DEEP is 0 where no shape's is.
    volatile terms highs[ITEM_ROWS * QUADS];
    const bool carried = DEEP && t->depth > DEEP;
    if (carried) UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++) highs[i] = 0;

    // The next terms travel from global memory into registers while the present ones are used.
    terms next_input[INPUT_FETCHES], next_weights[WEIGHTS_FETCHES];
#define FETCH(k)                                                                                \
    UNROLL for (int i = 0; i < INPUT_FETCHES; i++)                                              \
        if (FITS(input_line + i * INPUT_STEP, INPUT_STEP, ROWS))                                \
            next_input[i] = fetch_input(t, corners[i], (k) + input_quad * 4);                   \
    UNROLL for (int i = 0; i < WEIGHTS_FETCHES; i++) {                                          \
        const int line = weights_line + i * WEIGHTS_STEP;                                       \
        if (FITS(line, WEIGHTS_STEP, DEPTH))                                                    \
            next_weights[i] = fetch_weights(t, weights, (k) + line, fetched_column);            \
    }

    FETCH(0)
    int turn = 0;
    _Pragma("unroll 1") for (index k = 0; k < t->depth; k += DEPTH) {
        local terms *stage = shared + turn * STAGE_SIZE;
        UNROLL for (int i = 0; i < INPUT_FETCHES; i++)
            if (FITS(input_line + i * INPUT_STEP, INPUT_STEP, ROWS))
                stash_input(stage, input_line + i * INPUT_STEP, input_quad, next_input[i]);
        UNROLL for (int i = 0; i < WEIGHTS_FETCHES; i++)
            if (FITS(weights_line + i * WEIGHTS_STEP, WEIGHTS_STEP, DEPTH))
                stage[INPUT_SIZE + i * GROUP + item] = next_weights[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (k + DEPTH < t->depth) { FETCH(k + DEPTH) }
        multiply(stage, sums, slice, y, x);
#if DEEP
        if (carried && (k + DEPTH) % (PRODUCT_RUN * SLICES) == 0)
            UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++)
                CARRY(terms, highs[i], sums[i / QUADS][i % QUADS])
#endif
#if STAGES == 1
        barrier(CLK_LOCAL_MEM_FENCE);
#else
        turn ^= 1;
#endif
    }
    if (carried)
        UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++) sums[i / QUADS][i % QUADS] += highs[i];

#if SLICES == 1
    // All loads of the epilogue come before any store, so that they can be in flight together.
    outcome results[ITEM_ROWS * QUADS];
    UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++) {
        const index row = top + item_row(y, i / QUADS);
        const index column = left + (i % QUADS * ACROSS + x) * 4;
        if (row < t->rows && column < t->columns)
            results[i] = finished(t, sums[i / QUADS][i % QUADS], batch, row, column);
    }
    UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++) {
        const index row = top + item_row(y, i / QUADS);
        const index column = left + (i % QUADS * ACROSS + x) * 4;
        if (row < t->rows && column < t->columns)
            store_result(t, results[i], batch, row, column);
    }
#else
#if STAGES > 1
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    UNROLL for (int i = 0; i < ITEM_ROWS * QUADS; i++) {
        const int line = slice * ROWS + item_row(y, i / QUADS);
        shared[line * WEIGHTS_LINE + i % QUADS * ACROSS + x] = sums[i / QUADS][i % QUADS];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int at = item; at < ROWS * WEIGHTS_LINE; at += GROUP) {
        terms sum = 0;
        // Unrolled further, this takes more registers than there are.
        _Pragma("unroll 16") for (int s = 0; s < SLICES; s++)
            sum += shared[s * ROWS * WEIGHTS_LINE + at];
        const index row = top + at / WEIGHTS_LINE, column = left + at % WEIGHTS_LINE * 4;
        if (row < t->rows && column < t->columns)
            store_result(t, finished(t, sum, batch, row, column), batch, row, column);
    }
#endif
}
