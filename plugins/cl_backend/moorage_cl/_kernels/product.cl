// What the two kernels for matrix products share.
//
// A convolution is a product too: a row is an output pixel, a column an output channel, and the
// depth runs over the taps of the window and, within each tap, over the input channels.
// A convolution's groups are the entries of the batch.

#define PRODUCT_RUN 256  // the terms between two carries, which cost more here than elsewhere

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
INLINE global const float *weights_at(const Task *t, index batch, index column) {
    const index within = column / PANEL * t->weights_panel + column % PANEL * t->weights_column;
    return t->weights + batch * t->weights_batch + within;
}

INLINE index tap_weights(const Task *t, index tap) {
#if WINDOWED
    return tap / t->taps_x * t->weights_y + tap % t->taps_x * t->weights_x;
#else
    return 0;
#endif
}

INLINE real load_weights(const Task *t, global const float *from, index column) {
    return DENSE_WEIGHTS ? load(from) : gather(from, t->weights_column, t->columns - column, 0);
}

INLINE index output_at(const Task *t, index batch, index row, index column) {
    return batch * t->output_batch + row * t->output_row + column;
}

INLINE real finished(const Task *t, real sum, index batch, index row, index column) {
    const index channel = batch * t->channel_batch + column;
    return epilogue(t, sum, output_at(t, batch, row, column), channel, t->columns - column);
}

INLINE void store_result(const Task *t, real value, index batch, index row, index column) {
    store_some(t->output + output_at(t, batch, row, column), t->columns - column, value);
}
