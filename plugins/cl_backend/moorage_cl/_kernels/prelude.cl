// What every kernel starts with, after the generated Task, TASK, PARAMETERS, GROUP and ENTRY.
//
// Several kernels share a program. So that `_bundles.py` finds their names, each function starts a
// line with INLINE, and each typedef is one line.

#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void ENTRY(PARAMETERS)

// A running float sum rounds every term to the last place of the total, so it is only good for a
// short run of terms. After each run it is carried: `high` takes what it can hold of the sum, and
// the next run starts from the remainder in `low`. The result is `high + low`.
#define RUN 64
#define CARRY(type, high, low)                                                  \
    {                                                                           \
        const type before = high, after = before + low;                         \
        low = fabs(after) < INFINITY ? low - (after - before) : (type)0;        \
        high = after;                                                           \
    }

// Cuts a loop from `start` to `stop` into runs, each from `run_start` to `run_stop`.
#define EACH_RUN(start, stop, step)                                                           \
    for (index run_start = (start), run_stop;                                                 \
         run_stop = min(run_start + RUN * (step), (index)(stop)), run_start < (stop);         \
         run_start += RUN * (step))
