// Vectors of WIDTH values. ALIGNED promises that every whole one starts at a multiple of its size.
//
// Whatever its type in memory, a float is held in a `real`, and an integer or a truth in a `whole`.

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define VECTOR(name) JOIN(name, WIDTH)
#define UNROLL _Pragma("unroll")

typedef VECTOR(float) real;
typedef VECTOR(int) whole;
typedef union { real all; float lane[WIDTH]; } Lanes;
typedef union { whole all; int lane[WIDTH]; } WholeLanes;

#if NATIVE_HALVES
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif

INLINE real rounded_to_half(real value) {
#if NATIVE_HALVES
    return VECTOR(convert_float)(VECTOR(convert_half)(value));
#else
    VECTOR(ushort) bits;
    VECTOR(vstorea_half)(value, 0, (half *)&bits);
    return VECTOR(vloada_half)(0, (half *)&bits);
#endif
}
