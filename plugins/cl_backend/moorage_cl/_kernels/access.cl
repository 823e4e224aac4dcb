// Loads and stores of $element. A kernel has this text once for each type among its buffers, and
// calls these functions by a buffer's name: `load_input` may stand for `load_$element`.

INLINE $scalar read_$element(global const $element *from) {
#if $is_half && !NATIVE_HALVES
    return vload_half(0, from);
#else
    return *from;
#endif
}

// The first `count` lanes from memory, `stride` apart, and `filler` in the others.
INLINE $vector gather_$element(global const $element *from, index stride, index count, $scalar filler) {
    $lanes lanes;
#if WIDTH == 4
    UNROLL
#endif
    for (int i = 0; i < WIDTH; i++)
        lanes.lane[i] = i < count ? read_$element(from + i * stride) : filler;
    return lanes.all;
}

INLINE $vector load_$element(global const $element *from) {
#if $is_half && !NATIVE_HALVES && ALIGNED
    // As bits, because NVIDIA's `vloada_half` and `vstorea_half` go to memory a lane at a time.
    const VECTOR(ushort) bits = *(global const VECTOR(ushort) *)from;
    return VECTOR(vloada_half)(0, (const half *)&bits);
#elif $is_half && !NATIVE_HALVES
    return VECTOR(vload_half)(0, from);
#elif ALIGNED
    return VECTOR(convert_$scalar)(*(global const VECTOR($element) *)from);
#else
    return VECTOR(convert_$scalar)(VECTOR(vload)(0, from));
#endif
}

INLINE $vector load_some_$element(global const $element *from, index count, $scalar filler) {
    return ALIGNED || count >= WIDTH ? load_$element(from) : gather_$element(from, 1, count, filler);
}

INLINE void store_some_$element(global $element *to, index count, $vector value) {
    if (ALIGNED || count >= WIDTH) {
#if $is_half && !NATIVE_HALVES && ALIGNED
        VECTOR(ushort) bits;
        VECTOR(vstorea_half)(value, 0, (half *)&bits);
        *(global VECTOR(ushort) *)to = bits;
#elif $is_half && !NATIVE_HALVES
        VECTOR(vstore_half)(value, 0, to);
#elif ALIGNED
        *(global VECTOR($element) *)to = VECTOR(convert_$element)(value);
#else
        VECTOR(vstore)(VECTOR(convert_$element)(value), 0, to);
#endif
        return;
    }
    const $lanes lanes = {value};
#if WIDTH == 4
    UNROLL
#endif
    for (int i = 0; i < WIDTH; i++)
#if $is_half && !NATIVE_HALVES
        if (i < count) vstore_half(lanes.lane[i], i, to);
#else
        if (i < count) to[i] = lanes.lane[i];
#endif
}
