// RoiAlign. A work-item does one channel of one bin, and neighbours have neighbouring channels.

#define MAX_SAMPLES 16777216.0f  // no more are a pixel apart in a float

// One bin along one axis. Only the samples from `first` to `last` can be near the image.
typedef struct { float origin, step; int samples, first, last; } Side;
typedef struct { index low, high; float past; bool near; } Taps;

INLINE int whole(float number) { return number > 0 ? (int)fmin(number, MAX_SAMPLES) : 0; }

INLINE Side side_of(const Task *t, global const float *corners, index bin, index bins, float edge) {
    const float scale = as_float((int)t->scale_bits), shift = CENTRED ? 0.5f : 0.0f;
    const float start = corners[0] * scale - shift, span = corners[2] * scale - shift - start;
    const float step = (CENTRED ? span : fmax(span, 1.0f)) / bins, origin = start + bin * step;
    if (t->samples) return (Side){origin, step, t->samples, 0, t->samples};
    const int samples = whole(ceil(step));
    const int first = whole((-2 - origin) * samples / step);
    const int last = min(whole((edge + 2 - origin) * samples / step), samples);
    return (Side){origin, step, samples, first, last};
}

INLINE Taps taps_of(Side side, int sample, index pixels, index stride) {
    const float point = side.origin + (sample + 0.5f) * side.step / side.samples;
    const float within = fmin(fmax(point, 0.0f), pixels - 1.0f);
    const index low = min((index)within, pixels - 1), high = min(low + 1, pixels - 1);
    return (Taps){low * stride, high * stride, within - low, point >= -1 && point <= pixels};
}

INLINE float joined(float a, float b) { return LARGEST ? (b > a || isnan(b) ? b : a) : a + b; }

KERNEL {
    const Task task = TASK, *t = &task;
    const index at = get_global_id(0), bin = at / t->channels, bins = t->rows * t->columns;
    if (at >= t->points) return;
    long owner = t->owners[bin / bins];
    if (owner < 0 || owner >= t->images) *t->status = t->fault, owner = 0;
    global const float *box = t->boxes + bin / bins * 4;
    global const float *image = t->input + owner * t->image_stride;
    global const float *plane = image + at % t->channels * t->channel_stride;
    const Side down = side_of(t, box + 1, bin % bins / t->columns, t->rows, t->height);
    const Side across = side_of(t, box, bin % t->columns, t->columns, t->width);

    const long count = max((long)down.samples * across.samples, 1L);
    float total = LARGEST ? -INFINITY : 0;
    long near = 0;
    for (int row = down.first; row < down.last; row++) {
        const Taps y = taps_of(down, row, t->height, t->row_stride);
        for (int column = across.first; y.near && column < across.last; column++) {
            const Taps x = taps_of(across, column, t->width, t->pixel_stride);
            if (!x.near) continue;
            total = joined(total, plane[y.low + x.low] * ((1 - y.past) * (1 - x.past)));
            total = joined(total, plane[y.low + x.high] * ((1 - y.past) * x.past));
            total = joined(total, plane[y.high + x.low] * (y.past * (1 - x.past)));
            total = joined(total, plane[y.high + x.high] * (y.past * x.past));
            near++;
        }
    }
    t->output[at] = !LARGEST ? total / count : near < count ? joined(total, 0) : total;
}
