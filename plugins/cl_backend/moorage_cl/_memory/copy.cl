typedef struct { long source_offset, target_offset, size; } Words;

// Each work-item moves 16 bytes, at any alignment; the last one moves what is left.
kernel void run(global const uchar *source, global uchar *target, const Words words)
{
    const long first = (long)get_global_id(0) * 16, size = words.size;
    source += words.source_offset;
    target += words.target_offset;
    if (first + 16 <= size) {
        vstore16(vload16(0, source + first), 0, target + first);
        return;
    }
    for (long at = first; at < size; at++)
        target[at] = source[at];
}
