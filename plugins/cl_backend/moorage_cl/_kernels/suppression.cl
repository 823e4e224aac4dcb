// NonMaxSuppression. Each class of each image has a work-group, and each work-item a list of its
// own candidates. A round strikes out those that the last winner covers, and finds the next winner.

#pragma OPENCL FP_CONTRACT OFF

// A box's lower corner, and then its upper one.
INLINE float4 box_at(global const float *boxes, int number) {
    const float4 given = vload4(number, boxes);
    if (CENTRED) return (float4)(given.lo - given.hi * 0.5f, given.lo + given.hi * 0.5f);
    return (float4)(fmin(given.lo, given.hi), fmax(given.lo, given.hi));
}

INLINE float area(float2 sides) { return sides.x * sides.y; }

// Intersection over union. It is NaN for two boxes with no area.
INLINE float overlap(float4 a, float4 b) {
    const float shared = area(fmax(fmin(a.hi, b.hi) - fmax(a.lo, b.lo), 0.0f));
    return shared / (area(a.hi - a.lo) + area(b.hi - b.lo) - shared);
}

// Of equal scores the earlier box wins. -1 is no box.
INLINE int better(global const float *scores, int a, int b) {
    if (a < 0 || b < 0) return max(a, b);
    return scores[b] > scores[a] || (scores[b] == scores[a] && b < a) ? b : a;
}

KERNEL {
    const Task task = TASK, *t = &task;
    local int bests[GROUP];
    const index group = get_group_id(0), item = get_local_id(0);
    global const float *scores = t->scores + group * t->length;
    global const float *boxes = t->boxes + group / t->classes * t->length * 4;
    global int *list = t->lists + group * t->length + item;  // its entries lie GROUP apart

    index left = 0, count = 0;
    for (index number = item; number < t->length; number += GROUP) {
#if THRESHOLDED
        if (scores[number] > *t->least) list[GROUP * left++] = number;
#else
        if (!isnan(scores[number])) list[GROUP * left++] = number;
#endif
    }
    for (int winner = -1; count < min(*t->most, (long)t->room); count++) {
        const float4 cover = box_at(boxes, max(winner, 0));
        const index before = left;
        int best = -1;
        left = 0;
        for (index at = 0; at < before; at++) {
            const int number = list[GROUP * at];
            if (number == winner) continue;
            if (winner >= 0 && overlap(cover, box_at(boxes, number)) > *t->limit) continue;
            list[GROUP * left++] = number;
            best = better(scores, best, number);
        }
        bests[item] = best;
        barrier(CLK_LOCAL_MEM_FENCE);
        winner = -1;
        for (int other = 0; other < GROUP; other++) winner = better(scores, winner, bests[other]);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (winner < 0) break;
        if (item == 0) t->picks[group * t->room + count] = winner;
    }
    if (item == 0) t->counts[group] = count;
}
