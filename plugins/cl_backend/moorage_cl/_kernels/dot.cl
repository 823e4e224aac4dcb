// Adds to a sum the products of the four signed bytes in each of two ints.
//
// The host names the extension, as a compiler may define the macro of one that its device lacks.

#if ARM_DOT
#pragma OPENCL EXTENSION cl_arm_integer_dot_product_int8 : enable
#endif

INLINE int add_dot_of_bytes(int sum, int left, int right) {
#if KHRONOS_DOT && defined(__opencl_c_integer_dot_product_input_4x8bit_packed)
    return sum + dot_4x8packed_ss_int(as_uint(left), as_uint(right));
#elif ARM_DOT
    return sum + arm_dot(as_char4(left), as_char4(right));
#elif NVIDIA_DOT
    __asm__("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(left), "r"(right));
    return sum;
#else
    const int4 products = convert_int4(as_char4(left)) * convert_int4(as_char4(right));
    return sum + products.x + products.y + products.z + products.w;
#endif
}
