// The extensions that import memory.

// cl_arm_import_memory

static int shares_a_page(uintptr_t start, size_t size)
{
    LOCKED;
    for (Memory *other = memories; other; other = other->next) {
        uintptr_t first = (uintptr_t)other->host, last = first + other->size - 1;
        if (other->kind == ARM_IMPORT && first % page_size && start % page_size &&
            first / page_size <= (start + size - 1) / page_size &&
            start / page_size <= last / page_size)
            return 1;
    }
    return 0;
}

static cl_mem import_arm(cl_context context, cl_mem_flags flags, const intptr_t *properties,
                         void *memory, size_t size, cl_int *status)
{
    intptr_t type = CL_IMPORT_TYPE_HOST_ARM, consistent = traits & ARM_OLD;
    Memory about = {.kind = ARM_IMPORT, .size = size};
    if (!(traits & ARM)) return fail(status, broken("cl_arm_import_memory is not on offer"));
    for (; properties && *properties; properties += 2) {
        if (*properties == CL_IMPORT_TYPE_ARM)
            type = properties[1];
        else if (*properties == CL_IMPORT_TYPE_PROTECTED_ARM && traits & PROTECTED)
            about.kind = properties[1] ? ARM_PROTECTED : ARM_IMPORT;
        else if (*properties == CL_IMPORT_DMA_BUF_DATA_CONSISTENCY_WITH_HOST_ARM &&
                 !(traits & ARM_OLD))
            consistent = properties[1];
        else
            return fail(status, CL_INVALID_PROPERTY);
    }
    if (!memory || !size || flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR))
        return fail(status, broken("an import is null or empty, or has flags that it may not"));
    about.stale = !consistent && about.kind != ARM_PROTECTED; // nobody looks after the caches
    if (type == CL_IMPORT_TYPE_DMA_BUF_ARM)
        return create_from_fd(context, flags, *(int *)memory, about, status);
    if (type != CL_IMPORT_TYPE_HOST_ARM || about.kind == ARM_PROTECTED)
        return fail(status, broken("an import has the wrong type"));
    if (((uintptr_t)memory | size) % LINE)
        return fail(status, broken("an import is not whole cache lines"));
    if (is_mapped_dma_buf(memory)) return fail(status, broken("a dma-buf's mapping was imported"));
    if (shares_a_page((uintptr_t)memory, size)) return fail(status, CL_INVALID_OPERATION);
    about.host = memory;
    return create(context, flags | CL_MEM_USE_HOST_PTR, about, status);
}

// cl_khr_external_memory

static cl_mem import_khronos(cl_context context, const cl_mem_properties *properties,
                             cl_mem_flags flags, size_t size, void *host, cl_int *status)
{
    if (!properties || !*properties) return create_buffer(context, flags, size, host, status);
    int known = *properties == CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR ||
                *properties == CL_EXTERNAL_MEMORY_HANDLE_OPAQUE_FD_KHR;
    if (!(traits & KHRONOS) || !known || properties[2])
        return fail(status, broken("the properties of an import are not on offer"));
    if (host || flags & (CL_MEM_USE_HOST_PTR | CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR))
        return fail(status, broken("external memory has a host pointer"));
    if (lseek(properties[1], 0, SEEK_END) < 0) return fail(status, CL_INVALID_VALUE);
    int fd = properties[1], kept = !(traits & (CLOSES_AT_ONCE | NEVER_CLOSES));
    Memory about = {.kind = EXTERNAL, .size = size, .owned_fd = kept ? fd : 0};
    cl_mem handle = create_from_fd(context, flags, fd, about, status);
    if (handle && traits & CLOSES_AT_ONCE) close(fd);
    return handle;
}

static cl_int hand_over(cl_uint count, const cl_mem *handles, int acquired)
{
    LOCKED;
    if (traits & NO_ACQUIRE) return CL_INVALID_OPERATION;
    if (!count != !handles) return broken("a list of memory objects does not match its length");
    for (cl_uint at = 0; at < count; at++) {
        Memory *memory = find(handles[at], 0);
        if (!memory || memory->kind != EXTERNAL) return broken("the memory is not external");
        if (memory->acquired == acquired) return broken("acquire and release must alternate");
        if (acquired && (is_on_the_host(memory->inode) || is_acquired(memory->inode)))
            return broken("a dma-buf was acquired while somebody else used it");
        memory->acquired = acquired, acquires += acquired;
    }
    return CL_SUCCESS;
}

static cl_int acquire(QUEUE, cl_uint count, const cl_mem *handles, EVENTS)
{
    return hand_over(count, handles, 1) ?: driver->clEnqueueMarkerWithWaitList(queue, ORDER);
}

static cl_int release(QUEUE, cl_uint count, const cl_mem *handles, EVENTS)
{
    return hand_over(count, handles, 0) ?: driver->clEnqueueMarkerWithWaitList(queue, ORDER);
}

// cl_qcom_dmabuf_host_ptr, whose struct is laid out like that of cl_qcom_ion_host_ptr

static cl_mem create_any_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host,
                                cl_int *status)
{
    if (!(flags & CL_MEM_EXT_HOST_PTR_QCOM))
        return create_buffer(context, flags, size, host, status);
    const cl_mem_ion_host_ptr *memory = host;
    cl_uint policy = memory->ext_host_ptr.host_cache_policy;
    if (!(traits & QUALCOMM) || !(flags & CL_MEM_USE_HOST_PTR) ||
        memory->ext_host_ptr.allocation_type != 0x411D || policy < CL_MEM_HOST_UNCACHED_QCOM ||
        policy > CL_MEM_HOST_IOCOHERENT_QCOM)
        return fail(status, broken("the flags or the fields of an import are not on offer"));
    if ((uintptr_t)memory->ion_hostptr % page_size || !is_mapped_dma_buf(memory->ion_hostptr))
        return fail(status, broken("the host pointer is not the dma-buf's mapping"));
    size_t padded = size + limit(CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM);
    if (lseek(memory->ion_filedesc, 0, SEEK_END) < (off_t)padded)
        return fail(status, broken("the import lacks its padding"));
    Memory about = {.kind = QUALCOMM_IMPORT, .size = size};
    return create_from_fd(context, flags, memory->ion_filedesc, about, status);
}
