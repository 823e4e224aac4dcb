// The three transforms of Winograd's F(4x4, 3x3), on the points 0, ±1, ±2 and infinity.
// Between them lie 36 products, of [tiles, channels] by [channels, columns].

#define WEIGHTS 0
#define INPUT 1
#define OUTPUT 2

// Each transform works in place, on values that lie `s` apart: first down, then across.

INLINE void spread_weights(float4 *v, int s) {
    const float4 a = v[0], b = v[s], c = v[2 * s];
    const float4 near = (a + c) * (-1.0f / 6), far = a * (1.0f / 24) + c * (1.0f / 6);
    v[0] = a * 0.25f;
    v[s] = near - b * (1.0f / 6);
    v[2 * s] = near + b * (1.0f / 6);
    v[3 * s] = far + b * (1.0f / 12);
    v[4 * s] = far - b * (1.0f / 12);
    v[5 * s] = c;
}

INLINE void spread_input(float4 *v, int s) {
    const float4 a = v[0], b = v[s], c = v[2 * s], d = v[3 * s], e = v[4 * s], f = v[5 * s];
    v[0] = 4 * a - 5 * c + e;
    v[s] = (e - 4 * c) + (d - 4 * b);
    v[2 * s] = (e - 4 * c) - (d - 4 * b);
    v[3 * s] = (e - c) + 2 * (d - b);
    v[4 * s] = (e - c) - 2 * (d - b);
    v[5 * s] = 4 * b - 5 * d + f;
}

INLINE void collect_output(float4 *v, int s) {
    const float4 near_sum = v[s] + v[2 * s], near_gap = v[s] - v[2 * s];
    const float4 far_sum = v[3 * s] + v[4 * s], far_gap = v[3 * s] - v[4 * s];
    v[0] += near_sum + far_sum;
    v[s] = near_gap + 2 * far_gap;
    v[2 * s] = near_sum + 4 * far_sum;
    v[3 * s] = near_gap + 8 * far_gap + v[5 * s];
}

// The transformed side is 36 planes of `plane` floats. A work-item has one float4 of each.
KERNEL {
    const Task task = TASK, *t = &task;
    const uindex at = get_global_id(0) * 4;
    if (at >= t->plane) return;
    float4 v[36];

#if STAGE == WEIGHTS
    // The planes keep the panels of the packed weights.
    const uindex line = at / PANEL, channel = line % t->channels;
    global const weights_element *panel = t->weights + line / t->channels * t->weights_panel;
    UNROLL for (int i = 0; i < 9; i++)
        v[i / 3 * 6 + i % 3] = from_panel(panel, i * t->channels + channel, at % PANEL);
    UNROLL for (int i = 0; i < 3; i++) spread_weights(v + i, 6);
    UNROLL for (int i = 0; i < 6; i++) spread_weights(v + i * 6, 1);
#else
    const uindex across = t->tiles_across, down = t->tiles_down, tile = at / t->channels;
    const index channel = at % t->channels, image = tile / across / down;
    const index top = tile / across % down * 4, left = tile % across * 4;
#define Y(i, side) (top + (i) / (side) - t->pad_y)
#define X(i, side) (left + (i) % (side) - t->pad_x)
#define INSIDE(i, side) \
    (((uindex)Y(i, side) < (uindex)t->height) & ((uindex)X(i, side) < (uindex)t->width))
#define PIXEL(i, side) \
    (((image * t->height + Y(i, side)) * t->width + X(i, side)) * t->pixel + channel)
#endif

#if STAGE == INPUT
    UNROLL for (int i = 0; i < 36; i++)
        v[i] = INSIDE(i, 6) ? load_input(t->input + PIXEL(i, 6)) : 0;
    UNROLL for (int i = 0; i < 6; i++) spread_input(v + i, 6);
    UNROLL for (int i = 0; i < 6; i++) spread_input(v + i * 6, 1);
#endif

#if STAGE == OUTPUT
    UNROLL for (int i = 0; i < 36; i++) v[i] = load_input(t->input + i * t->plane + at);
    UNROLL for (int i = 0; i < 6; i++) collect_output(v + i, 6);
    UNROLL for (int i = 0; i < 4; i++) collect_output(v + i * 6, 1);
    UNROLL for (int i = 0; i < 16; i++) {
        float4 *value = v + i / 4 * 6 + i % 4;
        if (INSIDE(i, 4)) *value = epilogue(t, *value, PIXEL(i, 4), channel, 4);
    }
    UNROLL for (int i = 0; i < 16; i++)
        if (INSIDE(i, 4)) store_some_output(t->output + PIXEL(i, 4), 4, v[i / 4 * 6 + i % 4]);
#else
    UNROLL for (int i = 0; i < 36; i++) store_some_output(t->output + i * t->plane + at, 4, v[i]);
#endif
}
