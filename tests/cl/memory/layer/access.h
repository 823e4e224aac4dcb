// Simultaneous access to one dma-buf. Nobody may write a part of an import while somebody else
// uses any part, and the host may not touch one at all while it is acquired.

// The host between two DMA_BUF_IOCTL_SYNCs, or a queue from a launch to the next clFinish.
typedef struct Access {
    struct Access *next;
    ino_t inode;
    cl_command_queue queue;
    int host_writes, overlapped;
    long serial;
    uint64_t digest;
} Access;

static Access *accesses;

static uint64_t digest_of(const unsigned char *bytes, size_t size, uint64_t digest)
{
    for (size_t at = 0; at < size; at++) digest = digest * 1099511628211 + bytes[at];
    return digest;
}

static int is_acquired(ino_t inode)
{
    LOCKED;
    for (Memory *memory = memories; memory; memory = memory->next)
        if (memory->inode == inode && memory->acquired) return 1;
    return 0;
}

static int is_on_the_host(ino_t inode)
{
    LOCKED;
    for (Access *other = accesses; other; other = other->next)
        if (other->inode == inode && !other->queue) return 1;
    return 0;
}

static void begin_access(Access about)
{
    LOCKED;
    for (Access *other = accesses; other; other = other->next) {
        if (other->inode != about.inode || other->queue == about.queue) continue;
        if (other->host_writes || about.host_writes)
            broken("the host wrote to a dma-buf while the device used it");
        other->overlapped = about.overlapped = 1;
    }
    about.next = accesses;
    *(accesses = malloc(sizeof about)) = about;
}

// The tests call it for each DMA_BUF_IOCTL_SYNC.
void host_access(int fd, int writes, int end)
{
    LOCKED;
    ino_t inode = inode_of(fd);
    if (!end) {
        if (is_acquired(inode)) broken("the host touched a dma-buf while it was acquired");
        return begin_access((Access){.inode = inode, .host_writes = writes});
    }
    for (Access **link = &accesses, *access; (access = *link); link = &access->next)
        if (access->inode == inode && !access->queue && access->host_writes == writes)
            return *link = access->next, free(access);
}

static void device_access(QUEUE, const Memory *memory)
{
    LOCKED;
    for (Access *other = accesses; other; other = other->next)
        if (other->queue == queue && other->serial == memory->serial) return;
    Access about = {.inode = memory->inode, .queue = queue, .serial = memory->serial};
    about.digest = digest_of((unsigned char *)memory->host, memory->size, 0);
    begin_access(about);
}

// Only the bytes tell whether a kernel wrote.
static cl_int finish(QUEUE)
{
    cl_int status = driver->clFinish(queue);
    LOCKED;
    for (Access **link = &accesses, *access; (access = *link);) {
        if (access->queue != queue) {
            link = &access->next;
            continue;
        }
        Memory *memory = access->overlapped ? find(NULL, access->serial) : NULL;
        if (memory && digest_of((unsigned char *)memory->host, memory->size, 0) != access->digest)
            broken("the device wrote to a dma-buf while somebody else used it");
        *link = access->next, free(access);
    }
    return status;
}
