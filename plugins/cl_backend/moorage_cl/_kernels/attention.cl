// Attention without its matrix of scores. A work-group takes QUERIES queries of one head past all
// keys, KEYS at a time, and rescales what it has summed whenever a larger score turns up.
// Each query has LANES work-items. They share first the keys, and then the output's columns.

#define LANES (GROUP < MAX_LANES ? GROUP : MAX_LANES)
#define QUERIES (GROUP / LANES)
#define OWN_KEYS (KEYS / LANES)
#define OWN_QUADS ((VALUE_QUADS + LANES - 1) / LANES)

// Lines that are read side by side are one float4 longer, to spread them over the banks.
#define KEY_PITCH (KEY_QUADS + 1)
#define SHARE_PITCH (KEYS / 4 + 1)

// Copy `count` lines of a buffer into local memory. Those from `end` on become zero.
#define STASH(to, pitch, count, quads, name, head, start, end)                              \
    UNROLL for (int done = 0; done < count * quads; done += GROUP) {                        \
        const uint at = done + get_local_id(0);                                             \
        const int line = at / quads, four = at % quads;                                     \
        if (line < count)                                                                   \
            to[line * pitch + four] = start + line < end                                    \
                ? load_##name(LINE(name, head, start + line) + four * 4) : 0;               \
    }

INLINE float add_lanes(float4 v) { return (v.x + v.y) + (v.z + v.w); }

KERNEL {
    const Task task = TASK, *t = &task;
    local float4 queries[QUERIES * KEY_PITCH], keys[KEYS * KEY_PITCH];
    local float4 values[KEYS * VALUE_QUADS], all_shares[QUERIES * SHARE_PITCH];
    local float peaks[QUERIES][LANES];

    const int lane = get_local_id(0) % LANES, own = get_local_id(0) / LANES;
    const uindex blocks = (t->queries + QUERIES - 1) / QUERIES, group = get_group_id(0);
    const index top = group % blocks * QUERIES, row = min(top + own, t->queries - 1);
    const index head = group / blocks % t->heads, batch = group / blocks / t->heads;
    const index shared = head / t->members;  // the head of the key and of the value

    local float4 *query = queries + own * KEY_PITCH, *shares = all_shares + own * SHARE_PITCH;
    STASH(queries, KEY_PITCH, QUERIES, KEY_QUADS, query, head, top, t->queries)
    float peak = -INFINITY, total = 0, high_total = 0;
    float4 sums[OWN_QUADS], highs[OWN_QUADS];
    UNROLL for (int q = 0; q < OWN_QUADS; q++) sums[q] = highs[q] = 0;

    for (index first = 0; first < t->keys; first += KEYS) {
        const index left = t->keys - first;
        STASH(keys, KEY_PITCH, KEYS, KEY_QUADS, key, shared, first, t->keys)
        STASH(values, VALUE_QUADS, KEYS, VALUE_QUADS, value, shared, first, t->keys)
        barrier(CLK_LOCAL_MEM_FENCE);

        float scores[OWN_KEYS], own_peak = peak;
        UNROLL for (int k = 0; k < OWN_KEYS; k++) {
            const int key = k * LANES + lane;
            float4 products = 0;
            UNROLL for (int q = 0; q < KEY_QUADS; q++)
                products += query[q] * keys[key * KEY_PITCH + q];
            scores[k] = add_lanes(products) * as_float((int)t->scale_bits);
#if MASKED
            if (key < left) scores[k] += read_mask(LINE(mask, head, row) + first + key);
#endif
            if (key >= left) scores[k] = -INFINITY;
            own_peak = fmax(own_peak, scores[k]);
        }
        peaks[own][lane] = own_peak;
        barrier(CLK_LOCAL_MEM_FENCE);

        const float old_peak = peak;
        UNROLL for (int i = 0; i < LANES; i++) peak = fmax(peak, peaks[own][i]);
        const float centre = peak == -INFINITY ? 0 : peak;  // all keys so far may be masked
        UNROLL for (int k = 0; k < OWN_KEYS; k++)
            ((local float *)shares)[k * LANES + lane] = exp(scores[k] - centre);
        barrier(CLK_LOCAL_MEM_FENCE);

        const float fade = exp(old_peak - centre);
        total *= fade;
        UNROLL for (int q = 0; q < OWN_QUADS; q++) sums[q] *= fade;
#if CARRY_EVERY
        high_total *= fade;
        UNROLL for (int q = 0; q < OWN_QUADS; q++) highs[q] *= fade;
        if (first > 0 && first % CARRY_EVERY == 0) {
            CARRY(float, high_total, total)
            UNROLL for (int q = 0; q < OWN_QUADS; q++) CARRY(float4, highs[q], sums[q])
        }
#endif
        _Pragma("unroll 4") for (int k = 0; k < KEYS; k += 4) {
            const Lanes share = {shares[k / 4]};
            total += add_lanes(share.all);
            UNROLL for (int q = 0; q < OWN_QUADS; q++) {
                const int four = min(q * LANES + lane, VALUE_QUADS - 1);
                UNROLL for (int i = 0; i < 4; i++)
                    sums[q] += share.lane[i] * values[(k + i) * VALUE_QUADS + four];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLL for (int q = 0; q < OWN_QUADS; q++) {
        const int four = q * LANES + lane;
        float4 result = (highs[q] + sums[q]) / (high_total + total);
        if (ZERO_FOR_NAN && !(high_total + total > 0)) result = 0;
        if (top + own < t->queries && four < VALUE_QUADS)
            store_some_output(LINE(output, head, row) + four * 4, 4, result);
    }
}
