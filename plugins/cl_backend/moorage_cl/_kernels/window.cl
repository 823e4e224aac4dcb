// A depthwise convolution or a pool, channels last. A work-item takes one vector of channels along
// `run` pixels of one line of the output.

#define WEIGHTED 0
#define MAX 1
#define MEAN 2
#define PADDED_MEAN 3

INLINE real window(
    const Task *t, global const input_element *image, index top, index left, index channel
) {
    const index count = t->channels - channel;
    real total = FUNCTION == MAX ? -INFINITY : 0;
    real high = 0;
    index counted = 0, run = 0;
    const bool carried = FUNCTION != MAX && t->taps_y * t->taps_x > RUN;
    for (index tap_y = 0; tap_y < t->taps_y; tap_y++)
        for (index tap_x = 0; tap_x < t->taps_x; tap_x++) {
            const index y = top + tap_y * t->dilation_y, x = left + tap_x * t->dilation_x;
            const bool inside = ((uindex)y < (uindex)t->height) & ((uindex)x < (uindex)t->width);
            // With no branch around them, the loads of many taps are in flight together.
            const index pixel = inside ? y * t->width + x : 0;
            const real loaded = load_some_input(image + pixel * t->channels, count, 0);
            const real value = inside ? loaded : (real)(FUNCTION == MAX ? -INFINITY : 0);
#if FUNCTION == WEIGHTED
            const index tap = tap_y * t->taps_x + tap_x;
            total += value * load_some_weights(t->weights + tap * t->channels + channel, count, 0);
#elif FUNCTION == MAX
            total = value > total || value != value ? value : total;
#else
            total += value;
            counted += FUNCTION == MEAN ? inside : y < t->padded_height && x < t->padded_width;
#endif
            if (carried && ++run % RUN == 0) CARRY(real, high, total)
        }
    if (carried) total += high;
    return FUNCTION >= MEAN ? total / (float)counted : total;
}

KERNEL {
    const Task task = TASK, *t = &task;
    const uindex vectors = (t->channels + WIDTH - 1) / WIDTH;
    const uindex runs = (t->out_width + t->run - 1) / t->run;
    const uindex item = get_global_id(0), line = item / vectors / runs;
    if (line >= t->lines) return;

    const index channel = item % vectors * WIDTH, first = item / vectors % runs * t->run;
    const index top = (index)(line % t->out_height) * t->stride_y - t->pad_y;
    const index start = line / t->out_height * t->height * t->width * t->channels + channel;
    for (index step = 0; step < t->run && first + step < t->out_width; step++) {
        const index x = first + step, at = (line * t->out_width + x) * t->output_x + channel;
        const real value = window(t, t->input + start, top, x * t->stride_x - t->pad_x, channel);
        const index count = t->channels - channel;
        store_some_output(t->output + at, count, epilogue(t, value, at, channel, count));
    }
}
