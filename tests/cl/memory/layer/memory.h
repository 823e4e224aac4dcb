// Memory objects, and buffers over host pointers.

static Memory *find(cl_mem handle, long serial)
{
    LOCKED;
    Memory *memory = memories;
    while (memory && memory->handle != handle && memory->serial != serial) memory = memory->next;
    return memory;
}

static void forget(cl_mem handle, void *record)
{
    LOCKED;
    Memory *memory = record, **link = &memories;
    while (*link != memory) link = &(*link)->next;
    *link = memory->next;
    if (memory->mapped_from_fd) munmap(memory->host, memory->size);
    if (memory->owned_fd && close(memory->owned_fd)) broken("the driver's fd was closed");
    if (memory->acquired) broken("external memory was destroyed while acquired");
    live_imports -= memory->kind >= ARM_IMPORT;
    (void)handle, free(memory);
}

static cl_mem create(cl_context context, cl_mem_flags flags, Memory about, cl_int *status)
{
    if (about.size > limit(CL_DEVICE_MAX_MEM_ALLOC_SIZE))
        return fail(status, CL_INVALID_BUFFER_SIZE);
    about.handle = driver->clCreateBuffer(context, flags, about.size, about.host, status);
    if (!about.handle) return NULL;
    Memory *memory = malloc(sizeof about);
    driver->clSetMemObjectDestructorCallback(about.handle, forget, memory);
    LOCKED;
    about.next = memories, about.serial = ++serials;
    *memory = about, memories = memory;
    live_imports += about.kind >= ARM_IMPORT;
    return about.handle;
}

static ino_t inode_of(int fd)
{
    struct stat status;
    return fstat(fd, &status) ? 0 : status.st_ino;
}

static cl_mem create_from_fd(cl_context context, cl_mem_flags flags, int fd, Memory about,
                             cl_int *status)
{
    if (lseek(fd, 0, SEEK_END) < (off_t)about.size)
        return fail(status, broken("the import is larger than its fd"));
    int access = PROT_READ | (flags & CL_MEM_READ_ONLY ? 0 : PROT_WRITE);
    about.host = mmap(NULL, about.size, access, MAP_SHARED, fd, 0), about.mapped_from_fd = 1;
    if (about.host == MAP_FAILED) return fail(status, broken("the fd forbids the import's flags"));
    about.inode = inode_of(fd);
    int copied = about.stale || traits & COPIES_DMA_BUFS;
    cl_mem_flags pointer = copied ? CL_MEM_COPY_HOST_PTR : CL_MEM_USE_HOST_PTR;
    return create(context, (flags & CL_MEM_READ_ONLY) | pointer, about, status);
}

static int is_mapped_dma_buf(const void *pointer)
{
    char line[4352];
    uintptr_t start, end, address = (uintptr_t)pointer;
    int found = 0;
    FILE *mappings = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, mappings))
        if (sscanf(line, "%lx-%lx", &start, &end) == 2 && start <= address && address < end)
            found = strstr(line, "dmabuf") != NULL;
    fclose(mappings);
    return found;
}

static cl_mem create_buffer(cl_context context, cl_mem_flags flags, size_t size, void *host,
                            cl_int *status)
{
    Memory about = {.kind = PLAIN, .host = host, .size = size};
    if (!(flags & CL_MEM_USE_HOST_PTR)) return create(context, flags, about, status);
    if (traits & (INTEGRATED | DISCRETE | LINES) && is_mapped_dma_buf(host))
        return fail(status, broken("a GPU was given the CPU mapping of a dma-buf"));
    uintptr_t bits = (uintptr_t)host | size;
    if (traits & (SHADOW | DISCRETE) || (traits & LINES && bits % LINE) ||
        (traits & INTEGRATED && (bits % page_size || size > CACHE)))
        about.kind = SHADOWED, flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    return create(context, flags, about, status);
}
