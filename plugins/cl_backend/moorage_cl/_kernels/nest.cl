// The frame of a generated loop nest. `point` does one point of the outer loops, given the counter
// of the last of them and a `row` that numbers the combinations of the others.

KERNEL {
    const Task task = TASK, *t = &task;
    local ulong shared[GROUP];
#if WALK == 0  // a work-item for each point
    const uindex at = get_global_id(0), columns = t->columns;
    if (at < t->rows * t->columns) point(t, shared, at / columns, at % columns);
#elif WALK == 1  // a work-group for each point
    const uindex at = get_group_id(0), columns = t->columns;
    point(t, shared, at / columns, at % columns);
#else  // a work-item for each block of points, in row-major order
    const uindex across = (t->columns + t->block_columns - 1) / t->block_columns;
    const uindex block = get_group_id(0);
    const index left = block % across * t->block_columns, top = block / across * t->block_rows;
    const index right = min(left + t->block_columns, t->columns);
    const index bottom = min(top + t->block_rows, t->rows);
    for (index row = top; row < bottom; row++)
        for (index column = left; column < right; column++) point(t, shared, row, column);
#endif
}
