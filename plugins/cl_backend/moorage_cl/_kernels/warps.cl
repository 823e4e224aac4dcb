// NVIDIA's tensor cores, as inline PTX for compute capability 8.0 and later.
//
// A *warp* is 32 neighbouring work-items, its *lanes*. They make each call here together, except
// for the copies. A *chunk* is 16 aligned bytes, and a *matrix* is 8 rows of one chunk each.
// A *fragment* is one lane's part of a factor or of the sums. The PTX ISA draws which part that is,
// under "Warp Level Matrix Multiply-Accumulate Instructions".

#define SHARED_ADDRESS(pointer) ((uint)(size_t)(pointer))

// Start to copy a chunk, or else to write zeros. Copies are committed, and waited for, in batches.
// They pass through the first-level cache, where a window's taps find each other's pixels.
INLINE void start_copy(local uint4 *to, global const void *from, bool wanted) {
    __asm__ volatile(
        "cp.async.ca.shared.global [%0], [%1], 16, %2;"
        :: "r"(SHARED_ADDRESS(to)), "l"((ulong)from), "r"(wanted ? 16 : 0) : "memory"
    );
}

#define COMMIT_COPIES() __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(left) __asm__ volatile("cp.async.wait_group %0;" :: "n"(left) : "memory")

#define LOAD_MATRICES(how, row)                                                      \
    uint x, y, z, w;                                                                 \
    __asm__ volatile(                                                                \
        "ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];"    \
        : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(SHARED_ADDRESS(row)) : "memory"   \
    );                                                                               \
    return (uint4)(x, y, z, w);

// Each lane points to one row of four matrices. Of each, it gets word `lane % 4` of row `lane / 4`.
INLINE uint4 load_matrices(local const uint4 *row) { LOAD_MATRICES("", row) }
INLINE uint4 load_transposed(local const uint4 *row) { LOAD_MATRICES(".trans", row) }

#define MULTIPLY_ADD(shape, type)                                                    \
    float x = sums.x, y = sums.y, z = sums.z, w = sums.w;                            \
    __asm__ volatile(                                                                \
        "mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "              \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
        : "+f"(x), "+f"(y), "+f"(z), "+f"(w)                                         \
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y)                 \
    );                                                                               \
    return (float4)(x, y, z, w);

// Add [16, K] by [K, 8] to the sums, where K terms fill two chunks. A lane's sums are columns
// `lane % 4 * 2` and the next, of row `lane / 4` and then of the row 8 below.
INLINE float4 multiply_halves(float4 sums, uint4 a, uint2 b) { MULTIPLY_ADD("m16n8k16", "f16") }
INLINE float4 multiply_tf32(float4 sums, uint4 a, uint2 b) { MULTIPLY_ADD("m16n8k8", "tf32") }

// The bits of a float, rounded to the ten places that `multiply_tf32` reads.
INLINE uint to_tf32(uint bits) {
    uint rounded;
    __asm__("cvt.rna.tf32.f32 %0, %1;" : "=r"(rounded) : "f"(as_float(bits)));
    return rounded;
}

INLINE uint to_halves(float2 pair) {
    uint word;
    __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(pair.y), "f"(pair.x));
    return word;
}

// The `value` of the lane whose number differs from this one's in the bits of `mask`.
INLINE float from_lane(float value, int mask) {
    float other;
    __asm__ volatile(
        "shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;" : "=f"(other) : "f"(value), "r"(mask)
    );
    return other;
}
