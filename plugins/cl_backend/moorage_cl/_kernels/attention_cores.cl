// `attention.cl` for float16, on tensor cores; `warps.cl` has their words. Each warp takes 16
// queries past all keys, LINES at a time. Its scores never leave their registers: the sums of one
// product lie just as the left factor of the next must. A lane works on two queries, as `x` and `y`
// of a float2, and shares them with three other lanes.

#define LINES (GROUP / 2)
#define KEY_LINE (KEY_WIDTH / 8 + 1)  // in chunks, and padded so that a warp reads from every bank
#define VALUE_LINE (VALUE_WIDTH / 8 + 1)

// Bring lines of a buffer into local memory. Those from `end` on become zero.
INLINE void stash(
    local uint4 *to, global const half *from, index pitch, int width, index start, index end
) {
    UNROLL for (int done = 0; done < LINES * width / 8; done += GROUP) {
        const uint at = done + get_local_id(0), line = at / (width / 8), chunk = at % (width / 8);
        const bool found = start + (index)line < end;
        global const half *source = from + (found ? start + (index)line : 0) * pitch + chunk * 8;
#if ALIGNED
        start_copy(to + at + line, source, found);
#else
        to[at + line] = found ? as_uint4(vload8(0, (global const ushort *)source)) : 0;
#endif
    }
}

INLINE float2 from_lanes(float2 pair, int mask) {
    const float x = from_lane(pair.x, mask);
    return (float2)(x, from_lane(pair.y, mask));
}

KERNEL {
    const Task task = TASK, *t = &task;
    local uint4 keys[LINES * KEY_LINE], values[LINES * VALUE_LINE];

    const int lane = get_local_id(0) % 32, warp = get_local_id(0) / 32;
    const uindex blocks = (t->queries + LINES - 1) / LINES, group = get_group_id(0);
    const index top = group % blocks * LINES, row = top + warp * 16 + lane / 4;
    const index head = group / blocks % t->heads, batch = group / blocks / t->heads;
    const index shared = head / t->members;  // the head of the key and of the value
    local const uint4 *key_row = keys + lane % 16 * KEY_LINE + lane / 16;
    local const uint4 *value_row = values + lane % 16 * VALUE_LINE + lane / 16;

    stash(keys, LINE(query, head, 0), t->query_line, KEY_WIDTH, top, t->queries);
    COMMIT_COPIES();
    AWAIT_COPIES(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    uint4 queries[KEY_WIDTH / 16];
    UNROLL for (int k = 0; k < KEY_WIDTH / 16; k++)
        queries[k] = load_matrices(key_row + warp * 16 * KEY_LINE + k * 2);

    float2 peak = -INFINITY, total = 0;
    float4 sums[VALUE_WIDTH / 8];
    UNROLL for (int c = 0; c < VALUE_WIDTH / 8; c++) sums[c] = 0;

    _Pragma("unroll 1") for (index first = 0; first < t->keys; first += LINES) {
        barrier(CLK_LOCAL_MEM_FENCE);
        stash(keys, LINE(key, shared, 0), t->key_line, KEY_WIDTH, first, t->keys);
        COMMIT_COPIES();
        stash(values, LINE(value, shared, 0), t->value_line, VALUE_WIDTH, first, t->keys);
        COMMIT_COPIES();
        AWAIT_COPIES(1);
        barrier(CLK_LOCAL_MEM_FENCE);

        float4 scores[LINES / 8];
        UNROLL for (int c = 0; c < LINES / 8; c += 2) {
            scores[c] = scores[c + 1] = 0;
            UNROLL for (int k = 0; k < KEY_WIDTH / 16; k++) {
                const uint4 both = load_matrices(key_row + c * 8 * KEY_LINE + k * 2);
                scores[c] = multiply_halves(scores[c], queries[k], both.even);
                scores[c + 1] = multiply_halves(scores[c + 1], queries[k], both.odd);
            }
        }

        const float2 old_peak = peak;
        UNROLL for (int c = 0; c < LINES / 8; c++) {
            Lanes four = {scores[c] * as_float((int)t->scale_bits)};
            UNROLL for (int i = 0; i < 4; i++) {
                const index key = first + c * 8 + lane % 4 * 2 + i % 2;
                if (key >= t->keys) four.lane[i] = -INFINITY;
#if MASKED
                else four.lane[i] +=
                    read_mask(LINE(mask, head, min(row + i / 2 * 8, t->queries - 1)) + key);
#endif
            }
            scores[c] = four.all;
            peak = fmax(peak, fmax(four.all.even, four.all.odd));
        }
        UNROLL for (int mask = 1; mask < 4; mask *= 2) peak = fmax(peak, from_lanes(peak, mask));
        const float2 centre = peak == -INFINITY ? 0 : peak;  // all keys so far may be masked
        const float2 fade = native_exp(old_peak - centre);
        total *= fade;
        UNROLL for (int c = 0; c < VALUE_WIDTH / 8; c++) sums[c] *= fade.xxyy;

        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLL for (int k = 0; k < LINES / 16; k++) {
            const float4 early = native_exp(scores[2 * k] - centre.xxyy);
            const float4 late = native_exp(scores[2 * k + 1] - centre.xxyy);
            total += early.even + early.odd + late.even + late.odd;
            const uint4 shares = {
                to_halves(early.lo), to_halves(early.hi), to_halves(late.lo), to_halves(late.hi)
            };
            UNROLL for (int c = 0; c < VALUE_WIDTH / 8; c += 2) {
                const uint4 both = load_transposed(value_row + k * 16 * VALUE_LINE + c);
                sums[c] = multiply_halves(sums[c], shares, both.lo);
                sums[c + 1] = multiply_halves(sums[c + 1], shares, both.hi);
            }
        }
    }

    // Two lanes swap halves, so that each has four neighbouring results of one query.
    UNROLL for (int mask = 1; mask < 4; mask *= 2) total += from_lanes(total, mask);
    const bool second = lane % 2;
    const index own = row + second * 8;
    const float divisor = second ? total.y : total.x;
    UNROLL for (int c = 0; c < VALUE_WIDTH / 8; c++) {
        const float2 other = from_lanes(second ? sums[c].lo : sums[c].hi, 1);
        float4 result = second ? (float4)(other, sums[c].hi) : (float4)(sums[c].lo, other);
        result = ZERO_FOR_NAN && !(divisor > 0) ? 0 : result / divisor;
        if (own < t->queries)
            store_some_output(LINE(output, head, own) + c * 8 + lane % 4 / 2 * 4, 4, result);
    }
}
