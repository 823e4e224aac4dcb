// How a GPU's kernels for products fetch four terms of a factor. Those past the depth are padding.

INLINE bool within_depth(const Task *t, index k) {
    return WHOLE_ROUNDS || k < t->depth;
}

// The tap that a term belongs to. A window of one tap is spared the division.
INLINE uindex tap_of(const Task *t, uindex k) {
#if WINDOWED
    return t->taps_y * t->taps_x == 1 ? 0 : k / t->channels;
#else
    return 0;
#endif
}

INLINE bool locate_input(const Task *t, Corner from, uindex k, index *at) {
    const uindex tap = tap_of(t, k);
    const Corner by = reach(t, tap);
    *at = from.start + by.start + (index)(k - tap * t->channels) * t->input_depth;
    return within_depth(t, k) & inside(t, from, by);
}

INLINE terms fetch_input(const Task *t, Corner from, index k) {
    index at;
#if DENSE_INPUT && INTEGERS
    if (!locate_input(t, from, k, &at)) return filler(t);
    global const uchar *bytes = (global const uchar *)t->input + at;
    return (ALIGNED ? *(global const int4 *)bytes : as_int4(vload16(0, bytes))) ^ (int)FLIP;
#elif DENSE_INPUT
    return locate_input(t, from, k, &at) ? load_input(t->input + at) : (terms)0;
#else
    TermLanes lanes;
    UNROLL for (int i = 0; i < 4; i++)
        lanes.lane[i] = locate_input(t, from, k + i, &at) ? input_term(t, at) : filler(t);
    return lanes.all;
#endif
}

INLINE terms fetch_weights(
    const Task *t, global const weights_element *weights, uindex k, index column
) {
    const uindex tap = PACKED ? 0 : tap_of(t, k);  // in a panel, one tap follows another
    const index channel = k - tap * t->channels;
    return within_depth(t, k) ? factors_at(t, weights, tap, channel, column) : (terms)0;
}

typedef struct { index batch, top, left; } Place;  // of a work-group's results

// Neighbouring groups share their rows, so that the input is read from memory only once.
INLINE Place place_of_group(const Task *t) {
    const uindex tiles_across = (t->columns + COLUMNS - 1) / COLUMNS, tile = get_group_id(0);
    const uindex tiles_down = (t->rows + ROWS - 1) / ROWS, band = tile / tiles_across;
    return (Place){band / tiles_down, band % tiles_down * ROWS, tile % tiles_across * COLUMNS};
}
