// A product for CPUs. Each work-item keeps ROWS by PANEL sums in registers, and leans on the cache.

#define VECTORS (PANEL / WIDTH)

INLINE void add_tap(
    const Task *t, real sums[ROWS][VECTORS], global const float *weights, index column,
    const index starts[ROWS], const bool present[ROWS], index first, index stop, bool padded
) {
    for (index channel = first; channel < stop; channel++) {
        real factors[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const index at = channel * t->weights_depth + v * WIDTH * t->weights_column;
            factors[v] = load_weights(t, weights + at, column + v * WIDTH);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            const float value = t->input[starts[r] + channel * t->input_depth];
            const real spread = !padded || present[r] ? (real)value : (real)0;
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += spread * factors[v];
        }
    }
}

KERNEL {
    const Task task = TASK, *t = &task;
    const uindex strips = (t->rows + ROWS - 1) / ROWS, panels = (t->columns + PANEL - 1) / PANEL;
    const uindex strip = get_group_id(0), panel = strip / strips;
    const index top = strip % strips * ROWS, left = panel % panels * PANEL, batch = panel / panels;

    Corner corners[ROWS];
    real sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        corners[r] = corner(t, batch, top + r);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = 0;
    }

    // Volatile, to leave the registers to `sums`.
    volatile real highs[ROWS * VECTORS];
    const bool carried = t->depth > PRODUCT_RUN;
    if (carried) UNROLL for (int i = 0; i < ROWS * VECTORS; i++) highs[i] = 0;
    index run = 0;

    for (index tap = 0; tap * t->channels < t->depth; tap++) {
        const Corner by = reach(t, tap);
        index starts[ROWS];
        bool present[ROWS], padded = false;
        UNROLL for (int r = 0; r < ROWS; r++) {
            present[r] = inside(t, corners[r], by);
            starts[r] = present[r] ? corners[r].start + by.start : 0;
            padded |= !present[r];
        }
        global const float *weights = weights_at(t, batch, left) + tap_weights(t, tap);
        for (index first = 0; first < t->channels; first += PRODUCT_RUN) {
            const index stop = min(first + PRODUCT_RUN, t->channels);
            if ((run += stop - first) > PRODUCT_RUN) {
                UNROLL for (int i = 0; i < ROWS * VECTORS; i++)
                    CARRY(real, highs[i], sums[i / VECTORS][i % VECTORS])
                run = stop - first;
            }
            // Two copies of the loop, so that the usual one tests nothing.
            if (padded) add_tap(t, sums, weights, left, starts, present, first, stop, true);
            else add_tap(t, sums, weights, left, starts, present, first, stop, false);
        }
    }

    // Indexing `sums` by a variable would keep it out of the registers.
    real results[ROWS * VECTORS];
    UNROLL for (int i = 0; i < ROWS * VECTORS; i++) results[i] = sums[i / VECTORS][i % VECTORS];
    const index count = min((index)ROWS, t->rows - top) * VECTORS;
    _Pragma("nounroll") for (index i = 0; i < count; i++) {
        const index row = top + i / VECTORS, column = left + i % VECTORS * WIDTH;
        if (carried) results[i] += highs[i];
        if (column < t->columns)
            store_result(t, finished(t, results[i], batch, row, column), batch, row, column);
    }
}
