// What generated nests need beyond OpenCL C. A float16 is held as a float: few devices have half.

// Index arithmetic must round as the operator's definition does.
#pragma OPENCL FP_CONTRACT OFF

#define ROUND_TO_HALF(value)              \
    ushort bits;                          \
    vstore_half(value, 0, (half *)&bits); \
    return vload_half(0, (half *)&bits);

INLINE float half_from_float(float value) { ROUND_TO_HALF(value) }
#if DOUBLES
INLINE float half_from_double(double value) { ROUND_TO_HALF(value) }
#endif

// Combine `total` over the work-group, and give every work-item the result.
#define OVER_GROUP(type, total, other, combined)                       \
    {                                                                  \
        local type *parts = (local type *)shared;                      \
        parts[get_local_id(0)] = total;                                \
        barrier(CLK_LOCAL_MEM_FENCE);                                  \
        for (uint gap = GROUP / 2; gap > 0; gap /= 2) {                \
            if (get_local_id(0) < gap) {                               \
                const type other = parts[get_local_id(0) + gap];       \
                parts[get_local_id(0)] = total = combined;             \
            }                                                          \
            barrier(CLK_LOCAL_MEM_FENCE);                              \
        }                                                              \
        total = parts[0];                                              \
        barrier(CLK_LOCAL_MEM_FENCE);                                  \
    }
