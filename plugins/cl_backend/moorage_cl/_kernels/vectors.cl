// Vectors of WIDTH floats. ALIGNED promises that every whole one starts at a multiple of its size.

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define UNROLL _Pragma("unroll")

typedef JOIN(float, WIDTH) real;
typedef JOIN(int, WIDTH) mask;
typedef union { real whole; float lane[WIDTH]; } Lanes;

// The first `count` lanes from memory, `stride` apart, and `filler` in the others.
INLINE real gather(global const float *from, index stride, index count, float filler) {
    Lanes lanes;
#if WIDTH == 4
    UNROLL
#endif
    for (int i = 0; i < WIDTH; i++) lanes.lane[i] = i < count ? from[i * stride] : filler;
    return lanes.whole;
}

INLINE real load(global const float *from) {
#if ALIGNED
    return *(global const real *)from;
#else
    return JOIN(vload, WIDTH)(0, from);
#endif
}

INLINE real load_some(global const float *from, index count, float filler) {
    return ALIGNED || count >= WIDTH ? load(from) : gather(from, 1, count, filler);
}

INLINE void store_some(global float *to, index count, real value) {
#if ALIGNED
    *(global real *)to = value;
#else
    if (count >= WIDTH) {
        JOIN(vstore, WIDTH)(value, 0, to);
        return;
    }
    const Lanes lanes = {value};
#if WIDTH == 4
    UNROLL
#endif
    for (int i = 0; i < WIDTH; i++)
        if (i < count) to[i] = lanes.lane[i];
#endif
}
