// What every kernel starts with, after the generated Task, TASK, PARAMETERS and GROUP.

#define INLINE static inline __attribute__((always_inline))
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void run(PARAMETERS)
