// Attention on a CPU. One work-item takes one query past all keys, WIDTH at a time, and rescales
// what it has summed whenever a larger score turns up.

#define KEY_VECTORS ((KEY_WIDTH + WIDTH - 1) / WIDTH)
#define VALUE_VECTORS ((VALUE_WIDTH + WIDTH - 1) / WIDTH)
#define HIDDEN -1e29f  // A mask of this or less leaves a key no weight, beside one that it shows.

INLINE float add_lanes(real vector) {
    const Lanes lanes = {vector};
    float total = 0;
    for (int i = 0; i < WIDTH; i++) total += lanes.lane[i];
    return total;
}

KERNEL {
    const Task task = TASK, *t = &task;
    const uindex item = get_group_id(0);
    const index row = item % t->queries, head = item / t->queries % t->heads;
    const index batch = item / t->queries / t->heads, shared = head / t->members;

    real query[KEY_VECTORS], sums[VALUE_VECTORS], highs[VALUE_VECTORS], totals = 0, high_totals = 0;
    for (int v = 0; v < KEY_VECTORS; v++)
        query[v] = load_some_query(LINE(query, head, row) + v * WIDTH, KEY_WIDTH - v * WIDTH, 0);
    for (int v = 0; v < VALUE_VECTORS; v++) sums[v] = highs[v] = 0;
    float peak = -INFINITY;

    for (index first = 0; first < t->keys; first += WIDTH) {
        const int count = min(t->keys - first, (index)WIDTH);
        Lanes scores;
        for (int k = 0; k < WIDTH; k++) scores.lane[k] = k < count ? 0 : -INFINITY;
#if MASKED
        scores.all = load_some_mask(LINE(mask, head, row) + first, count, -INFINITY);
        if (peak > HIDDEN / 4 && all(scores.all <= HIDDEN)) continue;
#endif
        const float old_peak = peak;
        for (int k = 0; k < count; k++) {
            global const key_element *key = LINE(key, shared, first + k);
            real products = 0;
            for (int v = 0; v < KEY_VECTORS; v++)
                products += query[v] * load_some_key(key + v * WIDTH, KEY_WIDTH - v * WIDTH, 0);
            scores.lane[k] += add_lanes(products) * as_float((int)t->scale_bits);
            peak = fmax(peak, scores.lane[k]);
        }
        const float centre = peak == -INFINITY ? 0 : peak;  // all keys so far may be masked
        if (peak > old_peak) {
            const float fade = exp(old_peak - centre);
            totals *= fade, high_totals *= fade;
            for (int v = 0; v < VALUE_VECTORS; v++) sums[v] *= fade, highs[v] *= fade;
        }
        const Lanes shares = {exp(scores.all - centre)};
        totals += shares.all;
        for (int k = 0; k < count; k++) {
            global const value_element *value = LINE(value, shared, first + k);
            for (int v = 0; v < VALUE_VECTORS; v++)
                sums[v] += shares.lane[k]
                    * load_some_value(value + v * WIDTH, VALUE_WIDTH - v * WIDTH, 0);
        }
        if (first % RUN == 0) {
            CARRY(real, high_totals, totals)
            for (int v = 0; v < VALUE_VECTORS; v++) CARRY(real, highs[v], sums[v])
        }
    }

    const float total = add_lanes(high_totals + totals);
    for (int v = 0; v < VALUE_VECTORS; v++) {
        const real result = ZERO_FOR_NAN && !(total > 0) ? (real)0 : (highs[v] + sums[v]) / total;
        store_some_output(LINE(output, head, row) + v * WIDTH, VALUE_WIDTH - v * WIDTH, result);
    }
}
