// Attention for one query of each head, as a decoder has for each token. A work-group takes that
// query past all keys, GROUP at a time. Each work-item scores one key. Then the group works as
// STRANDS of LANES: a strand sums every so many values, and its lanes share their columns.

#define LANES (GROUP < 16 ? GROUP : 16)
#define STRANDS (GROUP / LANES)
#define OWN_QUADS ((VALUE_QUADS + LANES - 1) / LANES)

// What scores are measured from. All keys so far may be masked.
INLINE float centre_of(float peak) { return peak == -INFINITY ? 0 : peak; }

KERNEL {
    const Task task = TASK, *t = &task;
    local float scores[GROUP], peaks[STRANDS], totals[STRANDS];
    local float4 parts[GROUP];

    const int item = get_local_id(0), lane = item % LANES, strand = item / LANES;
    const uindex group = get_group_id(0);
    const index head = group % t->heads, batch = group / t->heads;
    const index shared = head / t->members;  // the head of the key and of the value

    float peak = -INFINITY, total = 0;
    float4 sums[OWN_QUADS];
    UNROLL for (int q = 0; q < OWN_QUADS; q++) sums[q] = 0;

    for (index first = 0; first < t->keys; first += GROUP) {
        const index key = min(first + item, t->keys - 1);
        float4 products = 0;
        UNROLL for (int q = 0; q < KEY_QUADS; q++)
            products += load_query(LINE(query, head, 0) + q * 4)
                      * load_key(LINE(key, shared, key) + q * 4);
        float score = (products.x + products.y) + (products.z + products.w);
        score *= as_float((int)t->scale_bits);
#if MASKED
        score += read_mask(LINE(mask, head, 0) + key);
#endif
        scores[item] = first + item < t->keys ? score : -INFINITY;
        barrier(CLK_LOCAL_MEM_FENCE);

        const float old_peak = peak;
        UNROLL for (int k = 0; k < LANES; k++) peak = fmax(peak, scores[k * STRANDS + strand]);
        const float centre = centre_of(peak), fade = exp(old_peak - centre);

        // Each round is summed apart, so that a long cache loses little to rounding.
        float round_total = 0;
        float4 round_sums[OWN_QUADS];
        UNROLL for (int q = 0; q < OWN_QUADS; q++) round_sums[q] = 0;
        UNROLL for (int k = 0; k < LANES; k++) {
            const index line = first + k * STRANDS + strand, found = min(line, t->keys - 1);
            const float share = exp(scores[k * STRANDS + strand] - centre);
            round_total += share;
            UNROLL for (int q = 0; q < OWN_QUADS; q++) {
                const int four = min(q * LANES + lane, VALUE_QUADS - 1);
                const real value = load_value(LINE(value, shared, found) + four * 4);
                round_sums[q] += line < t->keys ? share * value : (real)0;
            }
        }
        total = total * fade + round_total;
        UNROLL for (int q = 0; q < OWN_QUADS; q++) sums[q] = sums[q] * fade + round_sums[q];
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    // Each strand has measured its scores from a peak of its own.
    if (lane == 0) peaks[strand] = peak;
    barrier(CLK_LOCAL_MEM_FENCE);
    float highest = peak;
    for (int s = 0; s < STRANDS; s++) highest = fmax(highest, peaks[s]);
    const float fade = exp(peak - centre_of(highest));
    if (lane == 0) totals[strand] = total * fade;
    UNROLL for (int q = 0; q < OWN_QUADS; q++) {
        parts[item] = sums[q] * fade;
        barrier(CLK_LOCAL_MEM_FENCE);
        const int four = q * LANES + lane;
        if (strand == 0 && four < VALUE_QUADS) {
            float4 sum = 0;
            float divisor = 0;
            for (int s = 0; s < STRANDS; s++) sum += parts[s * LANES + lane], divisor += totals[s];
            const float4 result = ZERO_FOR_NAN && !(divisor > 0) ? (float4)0 : sum / divisor;
            store_some_output(LINE(output, head, 0) + four * 4, 4, result);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}
