// Built when a device opens. It has what the other kernels need of a compiler: `static`, 64-bit
// integers, stored halves and local memory.

static inline __attribute__((always_inline)) float first(global half *x, long at) {
    return vload_half(at, x);
}
kernel __attribute__((reqd_work_group_size(1, 1, 1))) void run(global half *x, long at) {
    local float shared[1];
    shared[get_local_id(0)] = first(x, at);
    barrier(CLK_LOCAL_MEM_FENCE);
    vstore_half(shared[0], 0, x);
}
