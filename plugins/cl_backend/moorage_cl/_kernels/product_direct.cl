// A product for CPUs. Each work-item keeps ROWS by PANEL sums in registers, and leans on the cache.

#define VECTORS (PANEL / WIDTH)

INLINE void add_tap(
    const Task *t, terms sums[ROWS][VECTORS], index batch, index column, index tap,
    const index starts[ROWS], const bool present[ROWS], index first, index stop, bool padded
) {
    global const weights_element *weights = weights_at(t, batch, column);
    const term padding = filler(t);
    for (index channel = first; channel < stop; channel++) {
        terms factors[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const index across = PACKED ? 0 : v * WIDTH * t->weights_column;
            factors[v] = factors_at(t, weights + across, tap, channel, column + v * WIDTH);
        }
        UNROLL for (int r = 0; r < ROWS; r++) {
            const term loaded = input_term(t, starts[r] + channel * t->input_depth);
            const term value = !padded || present[r] ? loaded : padding;
            UNROLL for (int v = 0; v < VECTORS; v++)
                sums[r][v] = multiply_add(sums[r][v], value, factors[v]);
        }
    }
}

KERNEL {
    const Task task = TASK, *t = &task;
    const uindex strips = (t->rows + ROWS - 1) / ROWS, panels = (t->columns + PANEL - 1) / PANEL;
    const uindex strip = get_group_id(0), panel = strip / strips;
    const index top = strip % strips * ROWS, left = panel % panels * PANEL, batch = panel / panels;

    Corner corners[ROWS];
    terms sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        corners[r] = corner(t, batch, top + r);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = 0;
    }

    // Volatile, to leave the registers to `sums`.
    volatile terms highs[ROWS * VECTORS];
    const bool carried = !INTEGERS && t->depth > PRODUCT_RUN;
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
        for (index first = 0; first < t->channels; first += PRODUCT_RUN) {
            const index stop = min(first + PRODUCT_RUN, t->channels);
#if !INTEGERS
            if ((run += stop - first) > PRODUCT_RUN) {
                UNROLL for (int i = 0; i < ROWS * VECTORS; i++)
                    CARRY(real, highs[i], sums[i / VECTORS][i % VECTORS])
                run = stop - first;
            }
#endif
            // Two copies of the loop, so that the usual one tests nothing.
            if (padded) add_tap(t, sums, batch, left, tap, starts, present, first, stop, true);
            else add_tap(t, sums, batch, left, tap, starts, present, first, stop, false);
        }
    }

    // Indexing `sums` by a variable would keep it out of the registers.
    terms results[ROWS * VECTORS];
    UNROLL for (int i = 0; i < ROWS * VECTORS; i++) results[i] = sums[i / VECTORS][i % VECTORS];
    const index count = min((index)ROWS, t->rows - top) * VECTORS;
    _Pragma("nounroll") for (index i = 0; i < count; i++) {
        const index row = top + i / VECTORS, column = left + i % VECTORS * WIDTH;
        if (carried) results[i] += highs[i];
        if (column < t->columns)
            store_result(t, finished(t, results[i], batch, row, column), batch, row, column);
    }
}
