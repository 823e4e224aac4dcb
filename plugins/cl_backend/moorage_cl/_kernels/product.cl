// What the kernels for matrix products share.
//
// A convolution is a product too: a row is an output pixel, a column an output channel, and the
// depth runs over the taps of the window and, within each tap, over the input channels.
// A convolution's groups are the entries of the batch.

#define PRODUCT_RUN 256  // the terms between two carries, which cost more here than elsewhere

#if INTEGERS
// A term is four 8-bit channels in an int, and the depth is counted in those. The dot product is
// signed, so an unsigned input and its zero point are both moved down by 128.
#define term int
#define terms whole
#define TermLanes WholeLanes
#define FLIP (UNSIGNED_INPUT ? 0x80808080 : 0)

// What a term of padding holds.
INLINE int filler(const Task *t) {
#if HAS_ZERO
    return as_int(as_uchar(*t->zero) * 0x01010101u ^ FLIP);
#else
    return FLIP;
#endif
}

INLINE int input_term(const Task *t, index at) {
    return as_int(vload4(0, t->input + at)) ^ FLIP;
}

INLINE whole multiply_add(whole sums, int value, whole factors) {
    WholeLanes lanes = {sums}, others = {factors};
    UNROLL for (int i = 0; i < WIDTH; i++)
        lanes.lane[i] = add_dot_of_bytes(lanes.lane[i], value, others.lane[i]);
    return lanes.all;
}
#else
#define term float
#define terms real
#define TermLanes Lanes

INLINE float filler(const Task *t) { return 0; }

INLINE float input_term(const Task *t, index at) { return read_input(t->input + at); }

INLINE real multiply_add(real sums, float value, real factors) { return sums + value * factors; }
#endif

typedef struct { index start, y, x; } Corner;  // of one row's window in the input

INLINE Corner corner(const Task *t, index batch, index row) {
    row = min(row, t->rows - 1);  // rows past the end repeat the last, and are never stored
#if WINDOWED
    const index line = row / t->out_width, image = line / t->out_height;
    const index y = (line - image * t->out_height) * t->stride_y - t->pad_y;
    const index x = (row - line * t->out_width) * t->stride_x - t->pad_x;
    const index start = image * t->input_image + y * t->input_y + x * t->input_x;
    return (Corner){batch * t->input_batch + start, y, x};
#else
    return (Corner){batch * t->input_batch + row * t->input_row, 0, 0};
#endif
}

// How far a tap lies from its window's corner.
INLINE Corner reach(const Task *t, index tap) {
#if WINDOWED
    const index y = tap / t->taps_x * t->dilation_y, x = tap % t->taps_x * t->dilation_x;
    return (Corner){y * t->input_y + x * t->input_x, y, x};
#else
    return (Corner){0, 0, 0};
#endif
}

INLINE bool inside(const Task *t, Corner from, Corner by) {
#if WINDOWED
    return ((uindex)(from.y + by.y) < (uindex)t->height)
         & ((uindex)(from.x + by.x) < (uindex)t->width);
#else
    return true;
#endif
}

// Packed weights lie in panels of PANEL columns, and the last panel is padded.
INLINE global const weights_element *weights_at(const Task *t, index batch, index column) {
    const index within = PACKED ? 0 : column % PANEL * t->weights_column;
    return t->weights + batch * t->weights_batch + column / PANEL * t->weights_panel + within;
}

// A vector of columns of the weights. `start` is what `weights_at` gave for the first of them.
INLINE terms factors_at(
    const Task *t, global const weights_element *start, index tap, index channel, index column
) {
#if INTEGERS
    return load_weights(start + (tap * t->channels + channel) * PANEL + (uindex)column % PANEL);
#elif PACKED
    return from_panel(start, tap * t->channels + channel, (uindex)column % PANEL);
#else
#if WINDOWED
    start += tap / t->taps_x * t->weights_y + tap % t->taps_x * t->weights_x;
#endif
    start += channel * t->weights_depth;
    if (DENSE_WEIGHTS) return load_weights(start);
    return gather_weights(start, t->weights_column, t->columns - column, 0);
#endif
}

INLINE index output_at(const Task *t, index batch, index row, index column) {
    return batch * t->output_batch + row * t->output_row + column;
}

INLINE outcome finished(const Task *t, terms sum, index batch, index row, index column) {
#if INTEGERS  // a panel ends with the sum of each of its columns
    sum -= as_char4(filler(t)).x * factors_at(t, weights_at(t, batch, column), 0, t->depth, column);
#endif
    const index channel = batch * t->channel_batch + column;
    return epilogue(t, sum, output_at(t, batch, row, column), channel, t->columns - column);
}

INLINE void store_result(const Task *t, outcome value, index batch, index row, index column) {
    store_some_output(t->output + output_at(t, batch, row, column), t->columns - column, value);
}
