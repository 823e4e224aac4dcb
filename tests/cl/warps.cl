// The backend's `warps.cl` in plain OpenCL C, element by element, from the PTX ISA's formulas.
//
// Lanes exchange their operands through local memory. A copy spoils its target at once, and arrives
// only when it is waited for, so a kernel that reads too early or writes too soon goes wrong.

#define MAX_COPIES 64
typedef struct { local uint *posts; int started, arrived, committed, batches[MAX_COPIES]; local uint4 *targets[MAX_COPIES]; uint4 chunks[MAX_COPIES]; } Warp;

#define LANE (get_local_id(0) % 32)
#define POST(lane) (warp->posts + (get_local_id(0) / 32 * 32 + (lane)) * 6)
#define SYNC barrier(CLK_LOCAL_MEM_FENCE)

INLINE void queue_copy(Warp *warp, local uint4 *to, global const void *from, bool wanted) {
    const int at = warp->started++ % MAX_COPIES;
    const bool fine = (size_t)from % 16 == 0 && warp->started - warp->arrived <= MAX_COPIES;
    *to = UINT_MAX;
    warp->targets[at] = to, warp->batches[at] = warp->committed;
    warp->chunks[at] = !fine ? UINT_MAX : wanted ? *(global const uint4 *)from : 0;
}

INLINE void await_copies(Warp *warp, int left) {
    for (; warp->arrived < warp->started; warp->arrived++) {
        const int at = warp->arrived % MAX_COPIES;
        if (warp->batches[at] >= warp->committed - left) break;
        *warp->targets[at] = warp->chunks[at];
    }
}

INLINE uint4 matrices(Warp *warp, local const uint4 *row, bool transposed) {
    vstore4(*row, 0, POST(LANE));
    SYNC;
    uint words[4];
    for (int m = 0; m < 4; m++) {
        ushort pair[2];
        for (int i = 0; i < 2; i++) {
            const int down = LANE / 4, across = LANE % 4 * 2 + i;
            local const ushort *line = (local const ushort *)POST(m * 8 + (transposed ? across : down));
            pair[i] = line[transposed ? down : across];
        }
        words[m] = pair[0] | (uint)pair[1] << 16;
    }
    SYNC;
    return vload4(0, words);
}

// `each` is the terms in a register: 2 of float16, or 1 of tf32.
INLINE float term_of(local const uint *word, int k, int each) {
    return each == 2 ? vload_half(k % 2, (local const half *)word) : as_float(*word & 0xffffe000);
}

INLINE float4 mma(Warp *warp, float4 sums, uint4 a, uint2 b, int each) {
    vstore4(a, 0, POST(LANE));
    vstore2(b, 2, POST(LANE));
    SYNC;
    float results[4] = {sums.x, sums.y, sums.z, sums.w};
    for (int i = 0; i < 4; i++) {
        const int row = LANE / 4 + i / 2 * 8, column = LANE % 4 * 2 + i % 2;
        for (int k = 0; k < 8 * each; k++) {
            const int thread = k / each % 4, late = k / each / 4;
            results[i] += term_of(POST(row % 8 * 4 + thread) + late * 2 + row / 8, k, each)
                * term_of(POST(column * 4 + thread) + 4 + late, k, each);
        }
    }
    SYNC;
    return vload4(0, results);
}

INLINE float shuffled(Warp *warp, float value, int mask) {
    *POST(LANE) = as_uint(value);
    SYNC;
    const float other = as_float(*POST(LANE ^ mask));
    SYNC;
    return other;
}

INLINE uint to_tf32(uint bits) { return isfinite(as_float(bits)) ? bits + 0x1000 & ~0x1fff : bits; }

INLINE uint to_halves(float2 pair) {
    uint word;
    vstore_half2(pair, 0, (half *)&word);
    return word;
}

#define start_copy(to, from, wanted) queue_copy(own_warp, to, from, wanted)
#define COMMIT_COPIES() own_warp->committed++
#define AWAIT_COPIES(left) await_copies(own_warp, left)
#define load_matrices(row) matrices(own_warp, row, false)
#define load_transposed(row) matrices(own_warp, row, true)
#define multiply_halves(sums, a, b) mma(own_warp, sums, a, b, 2)
#define multiply_tf32(sums, a, b) mma(own_warp, sums, a, b, 1)
#define from_lane(value, mask) shuffled(own_warp, value, mask)
