// The sum of the products of the four signed bytes in each of two ints.
//
// The host names the extension, as a compiler may define the macro of one that its device lacks.

#if ARM_DOT
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

INLINE int dot_of_bytes(int left, int right) {
#if KHRONOS_DOT && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
    return dot_4x8packed_ss_int(as_uint(left), as_uint(right));
#elif ARM_DOT
    return arm_dot(as_char4(left), as_char4(right));
#else
    const int4 products = convert_int4(as_char4(left)) * convert_int4(as_char4(right));
    return products.x + products.y + products.z + products.w;
#endif
}
