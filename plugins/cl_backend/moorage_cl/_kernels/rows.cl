// Softmax, or layer or RMS normalisation. Each row has a work-group: on a CPU, one work-item.

#define EACH(column) \
    for (index column = get_local_id(0) * WIDTH; column < t->columns; column += GROUP * WIDTH)

// Add a term for each of this work-item's columns to `total`.
#define SUM(total, column, term)                                                            \
    {                                                                                       \
        real high = 0;                                                                      \
        EACH_RUN(get_local_id(0) * WIDTH, t->columns, GROUP * WIDTH) {                      \
            for (index column = run_start; column < run_stop; column += GROUP * WIDTH)      \
                total += term;                                                              \
            if (run_stop < t->columns) CARRY(real, high, total)                             \
        }                                                                                   \
        total += high;                                                                      \
    }

INLINE real squared(real value) { return value * value; }

INLINE float join(float a, float b, bool largest) { return largest ? fmax(a, b) : a + b; }

// The sum or the maximum of all lanes of all work-items. Each call needs its own `shared`.
INLINE float over_row(real part, local float *shared, bool largest) {
    const Lanes lanes = {part};
    float total = lanes.lane[0];
    UNROLL for (int i = 1; i < WIDTH; i++) total = join(total, lanes.lane[i], largest);
#if GROUP > 1
    // Two rounds with many terms each are quicker than a tree with a barrier at every level.
    const int item = get_local_id(0), gatherers = GROUP < 8 ? GROUP : 8;
    shared[item] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (item < gatherers) {
        for (int i = gatherers; i < GROUP; i += gatherers)
            total = join(total, shared[item + i], largest);
        shared[item] = total;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    total = shared[0];
    for (int i = 1; i < gatherers; i++) total = join(total, shared[i], largest);
#endif
    return total;
}

INLINE real piece(const Task *t, index start, index column, float filler) {
    return load_some_input(t->input + start + column, t->columns - column, filler);
}

KERNEL {
    const Task task = TASK, *t = &task;
    local float first[GROUP], second[GROUP];
    const index start = get_group_id(0) * t->columns;

#if SOFTMAX
    real peaks = -INFINITY, sums = 0;
    EACH(column) peaks = fmax(peaks, piece(t, start, column, -INFINITY));
    const float centre = over_row(peaks, first, true);
    SUM(sums, column, exp(piece(t, start, column, -INFINITY) - centre))
    const float scale = 1 / over_row(sums, second, false);
#else
    real sums = 0, squares = 0;
#if CENTRED
    SUM(sums, column, piece(t, start, column, 0))
    const float centre = over_row(sums, first, false) / t->columns;
#else
    const float centre = 0;
#endif
    SUM(squares, column, squared(piece(t, start, column, centre) - centre))
    const float variance = over_row(squares, second, false) / t->columns;
    const float scale = 1 / sqrt(variance + as_float((int)t->epsilon_bits));
#endif

    EACH(column) {
        const index at = start + column, count = t->columns - column;
        const real centred = piece(t, start, column, 0) - centre;
        const real value = (SOFTMAX ? exp(centred) : centred) * scale;
        store_some_output(t->output + at, count, epilogue(t, value, at, column, count));
    }
}
