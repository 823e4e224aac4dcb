// Commands on buffers, and launches.

static cl_int check_command(cl_mem handle)
{
    Memory *memory = find(handle, 0);
    if (!memory) return CL_SUCCESS;
    if (memory->kind == ARM_PROTECTED) return broken("only kernels may touch protected memory");
    if (memory->kind == ARM_IMPORT && traits & ARM_OLD) return broken("only kernels touch imports");
    if (memory->kind == EXTERNAL && !memory->acquired) return broken("memory was not acquired");
    return CL_SUCCESS;
}

static cl_int read_buffer(QUEUE, cl_mem from, cl_bool block, size_t at, size_t size,
                          void *to, EVENTS)
{
    return check_command(from)
        ?: driver->clEnqueueReadBuffer(queue, from, block, at, size, to, ORDER);
}

static cl_int write_buffer(QUEUE, cl_mem to, cl_bool block, size_t at, size_t size,
                           const void *from, EVENTS)
{
    return check_command(to)
        ?: driver->clEnqueueWriteBuffer(queue, to, block, at, size, from, ORDER);
}

static cl_int copy_buffer(QUEUE, cl_mem from, cl_mem to, size_t start, size_t at,
                          size_t size, EVENTS)
{
    return check_command(from) ?: check_command(to)
        ?: driver->clEnqueueCopyBuffer(queue, from, to, start, at, size, ORDER);
}

static cl_int fill_buffer(QUEUE, cl_mem to, const void *pattern, size_t width, size_t at,
                          size_t size, EVENTS)
{
    return check_command(to)
        ?: driver->clEnqueueFillBuffer(queue, to, pattern, width, at, size, ORDER);
}

static cl_mem sub_buffer(cl_mem whole, cl_mem_flags flags, cl_buffer_create_type type,
                         const void *part, cl_int *status)
{
    if (check_command(whole)) return fail(status, CL_INVALID_OPERATION);
    return driver->clCreateSubBuffer(whole, flags, type, part, status);
}

static void *map_buffer(QUEUE, cl_mem handle, cl_bool block, cl_map_flags flags, size_t at,
                        size_t size, EVENTS, cl_int *status)
{
    if (check_command(handle)) return fail(status, CL_INVALID_OPERATION);
    Memory *memory = find(handle, 0);
    if (!memory || memory->kind != SHADOWED)
        return driver->clEnqueueMapBuffer(queue, handle, block, flags, at, size, ORDER, status);
    memory->mapped_for_writing = flags != CL_MAP_READ;
    fail(status, flags == CL_MAP_WRITE_INVALIDATE_REGION
        ? driver->clEnqueueMarkerWithWaitList(queue, ORDER)
        : driver->clEnqueueReadBuffer(queue, handle, 1, at, size, memory->host + at, ORDER));
    return memory->host + at;
}

static cl_int unmap(QUEUE, cl_mem handle, void *mapped, EVENTS)
{
    Memory *memory = find(handle, 0);
    if (!memory || memory->kind != SHADOWED)
        return driver->clEnqueueUnmapMemObject(queue, handle, mapped, ORDER);
    if (!memory->mapped_for_writing) return driver->clEnqueueMarkerWithWaitList(queue, ORDER);
    return driver->clEnqueueWriteBuffer(queue, handle, 1, 0, memory->size, memory->host, ORDER);
}

// Kernels

typedef struct Arguments {
    struct Arguments *next;
    cl_kernel kernel;
    long serials[MAX_ARGUMENTS];
    unsigned short sizes[MAX_ARGUMENTS];
} Arguments;

static Arguments *kernels;

static Arguments *arguments_of(cl_kernel kernel)
{
    LOCKED;
    Arguments *found = kernels;
    while (found && found->kernel != kernel) found = found->next;
    if (!found) {
        found = calloc(1, sizeof *found);
        found->next = kernels, found->kernel = kernel, kernels = found;
    }
    return found;
}

static cl_kernel create_kernel(cl_program program, const char *name, cl_int *status)
{
    cl_kernel kernel = driver->clCreateKernel(program, name, status);
    Arguments *arguments = arguments_of(kernel); // the address may be a dead kernel's
    *arguments = (Arguments){.next = arguments->next, .kernel = kernel};
    return kernel;
}

static cl_int set_argument(cl_kernel kernel, cl_uint index, size_t size, const void *value)
{
    Memory *memory = value && size == sizeof(cl_mem) ? find(*(cl_mem *)value, 0) : NULL;
    if (index >= MAX_ARGUMENTS) return broken("a kernel's arguments are too large");
    arguments_of(kernel)->serials[index] = memory ? memory->serial : 0;
    arguments_of(kernel)->sizes[index] = size;
    return driver->clSetKernelArg(kernel, index, size, value);
}

static uint64_t digest_unprotected(QUEUE, const long *arguments)
{
    uint64_t digest = 0;
    for (int index = 0; index < MAX_ARGUMENTS; index++) {
        Memory *memory = arguments[index] ? find(NULL, arguments[index]) : NULL;
        if (!memory || memory->kind == ARM_PROTECTED) continue;
        unsigned char *bytes = malloc(memory->size);
        driver->clEnqueueReadBuffer(queue, memory->handle, 1, 0, memory->size, bytes, 0, 0, 0);
        digest = digest_of(bytes, memory->size, digest);
        free(bytes);
    }
    return digest;
}

static cl_int check_limits(QUEUE, cl_kernel kernel, cl_uint rank, const size_t *group)
{
    const unsigned short *sizes = arguments_of(kernel)->sizes;
    size_t argument_bytes = 0, items = 1;
    cl_ulong local_bytes;
    cl_device_id device;
    for (int index = 0; index < MAX_ARGUMENTS; index++) argument_bytes += sizes[index];
    for (cl_uint axis = 0; group && axis < rank; axis++) items *= group[axis];
    driver->clGetCommandQueueInfo(queue, CL_QUEUE_DEVICE, sizeof device, &device, NULL);
    driver->clGetKernelWorkGroupInfo(kernel, device, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local_bytes,
                                     &local_bytes, NULL);
    if (argument_bytes > limit(CL_DEVICE_MAX_PARAMETER_SIZE))
        return broken("a kernel's arguments are too large");
    if (items > limit(CL_DEVICE_MAX_WORK_GROUP_SIZE)) return broken("a work-group is too large");
    if (local_bytes > limit(CL_DEVICE_LOCAL_MEM_SIZE)) return broken("local memory is too small");
    return CL_SUCCESS;
}

static cl_int launch(QUEUE, cl_kernel kernel, cl_uint rank, const size_t *offset,
                     const size_t *items, const size_t *group, EVENTS)
{
    if (check_limits(queue, kernel, rank, group)) return CL_OUT_OF_RESOURCES;
    const long *arguments = arguments_of(kernel)->serials;
    int secret = 0;
    for (int index = 0; index < MAX_ARGUMENTS; index++) {
        if (!arguments[index]) continue;
        Memory *memory = find(NULL, arguments[index]);
        if (!memory) return broken("a kernel uses a buffer that was released");
        if (memory->kind == EXTERNAL && !memory->acquired) return broken("memory was not acquired");
        secret |= memory->kind == ARM_PROTECTED;
        if (memory->inode) device_access(queue, memory);
    }
    cl_command_queue_properties properties;
    driver->clGetCommandQueueInfo(queue, CL_QUEUE_PROPERTIES, sizeof properties, &properties, NULL);
    if (secret && properties & CL_QUEUE_PROFILING_ENABLE)
        return broken("protected memory is on a profiling queue");
    uint64_t before = secret ? digest_unprotected(queue, arguments) : 0;
    cl_int status =
        driver->clEnqueueNDRangeKernel(queue, kernel, rank, offset, items, group, ORDER);
    if (secret && digest_unprotected(queue, arguments) != before)
        return broken("a kernel that sees protected memory wrote to unprotected memory");
    if (after_launch) after_launch();
    return status;
}
