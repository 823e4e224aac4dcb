// Each work-item moves 16 bytes, at any alignment; the last one moves what is left.
kernel void run(global const uchar *source, long source_offset,
                global uchar *target, long target_offset, long size)
{
    const long first = (long)get_global_id(0) * 16;
    source += source_offset;
    target += target_offset;
    if (first + 16 <= size) {
        vstore16(vload16(0, source + first), 0, target + first);
        return;
    }
    for (long at = first; at < size; at++)
        target[at] = source[at];
}
