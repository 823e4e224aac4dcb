// Reads weights that lie in a `PanelLayout`, PANEL columns wide, as float32.
//
// BITS is 0 for floats. For levels it is 4 or 8, and BLOCK is 0 where a column is one block.

#if BITS
#define STEPS (32 / BITS)

INLINE real stored_scales(global const uchar *record, index column) {
#if BFLOAT_SCALES
    return VECTOR(as_float)(load_ushort((global const ushort *)record + column) << 16);
#elif HALF_SCALES
    return load_half((global const half *)record + column);
#else
    return load_float((global const float *)record + column);
#endif
}

// A vector of columns, which are counted within the panel, at step `k` of the depth.
INLINE real dequantised(global const uchar *panel, uindex k, index column) {
#if BLOCK
    panel += k / BLOCK * RECORD_BYTES;
    k %= BLOCK;
#endif
    global const int *words = (global const int *)(panel + WORDS_OFFSET) + k / STEPS * PANEL;
    const whole levels = load_int(words + column) >> (int)(k % STEPS * BITS) & (1 << BITS) - 1;
#if ZEROS
    const whole zeros = load_uchar(panel + ZEROS_OFFSET + column);
#else
    const whole zeros = 1 << BITS - 1;
#endif
    return VECTOR(convert_float)(levels - zeros) * stored_scales(panel, column);
}
#endif

// The same for weights of any type.
INLINE real from_panel(global const weights_element *panel, index k, index column) {
#if BITS
    return dequantised(panel, k, column);
#elif BFLOAT
    return VECTOR(as_float)(load_weights(panel + k * PANEL + column) << 16);
#else
    return load_weights(panel + k * PANEL + column);
#endif
}
