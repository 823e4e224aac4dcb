// What the kernels for attention share.

// The start of one line of one head in a buffer, for the kernel's own `batch`.
#define LINE(name, head, line) \
    (t->name + batch * t->name##_batch + (head) * t->name##_head + (line) * t->name##_line)
