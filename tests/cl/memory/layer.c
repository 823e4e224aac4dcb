// An OpenCL layer that makes a CPU driver act like other hardware, and holds its caller to the
// specifications of cl_arm_import_memory and cl_khr_external_memory. It proves the calling
// convention, not the hardware. `imitate` sets what it pretends to be.
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum Trait {
    ARM = 1,         // imports host memory and dma-bufs
    ARM_OLD = 2,     // before 1.1.0: only kernels touch imports; no consistency property
    PROTECTED = 4,
    KHRONOS = 8,
    SHADOW = 16,     // copies every host pointer
    INTEGRATED = 32, // a GPU that shares whole pages, and needs a map to see those past its cache
    DISCRETE = 64,
};
enum Kind { PLAIN, SHADOWED, ARM_IMPORT, ARM_PROTECTED, EXTERNAL };
enum { PAGE = 4096, LINE = 64, CACHE = 4 * PAGE, MOST_ARGUMENTS = 64 };

typedef struct Memory {
    struct Memory *next;
    cl_mem handle;
    long serial;
    enum Kind kind;
    char *host;
    size_t size;
    int mapped_from_fd, owned_fd, acquired, mapped_for_writing;
} Memory;

typedef struct Arguments {
    struct Arguments *next;
    cl_kernel kernel;
    long serials[MOST_ARGUMENTS];
} Arguments;

static const cl_icd_dispatch *driver;
static cl_icd_dispatch layer;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Memory *memories;
static Arguments *kernels;
static long serials;
static int traits;

// What the tests read.
const char *violation;
int live_imports, acquires;

void imitate(int wanted) { traits = wanted, violation = NULL, acquires = 0; }

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

static cl_int broken(const char *rule) { return violation = rule, CL_INVALID_OPERATION; }

static void *fail(cl_int *status, cl_int code)
{
    if (status) *status = code;
    return NULL;
}

// Memory objects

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
    if (memory->kind == EXTERNAL && close(memory->owned_fd)) broken("the driver's fd was closed");
    if (memory->acquired) broken("external memory was destroyed while acquired");
    live_imports -= memory->kind >= ARM_IMPORT;
    (void)handle, free(memory);
}

static cl_mem create(cl_context context, cl_mem_flags flags, Memory about, cl_int *status)
{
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

static cl_mem create_from_fd(cl_context context, cl_mem_flags flags, int fd, Memory about,
                             cl_int *status)
{
    if (lseek(fd, 0, SEEK_END) < (off_t)about.size)
        return fail(status, broken("the import is larger than its fd"));
    int access = PROT_READ | (flags & CL_MEM_READ_ONLY ? 0 : PROT_WRITE);
    about.host = mmap(NULL, about.size, access, MAP_SHARED, fd, 0), about.mapped_from_fd = 1;
    if (about.host == MAP_FAILED) return fail(status, broken("the fd forbids the import's flags"));
    return create(context, (flags & CL_MEM_READ_ONLY) | CL_MEM_USE_HOST_PTR, about, status);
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
    if (traits & (INTEGRATED | DISCRETE) && is_mapped_dma_buf(host))
        return fail(status, broken("a GPU was given the CPU mapping of a dma-buf"));
    int shared_by_gpu = ((uintptr_t)host | size) % PAGE == 0 && size <= CACHE;
    if (traits & (SHADOW | DISCRETE) || (traits & INTEGRATED && !shared_by_gpu))
        about.kind = SHADOWED, flags ^= CL_MEM_USE_HOST_PTR | CL_MEM_COPY_HOST_PTR;
    return create(context, flags, about, status);
}

// cl_arm_import_memory

static int shares_a_page(uintptr_t start, size_t size)
{
    LOCKED;
    for (Memory *other = memories; other; other = other->next) {
        uintptr_t first = (uintptr_t)other->host, last = first + other->size - 1;
        if (other->kind == ARM_IMPORT && first % PAGE && start % PAGE &&
            first / PAGE <= (start + size - 1) / PAGE && start / PAGE <= last / PAGE)
            return 1;
    }
    return 0;
}

static cl_mem import_arm(cl_context context, cl_mem_flags flags, const intptr_t *properties,
                         void *memory, size_t size, cl_int *status)
{
    intptr_t type = CL_IMPORT_TYPE_HOST_ARM;
    Memory about = {.kind = ARM_IMPORT, .size = size};
    if (!(traits & ARM)) return fail(status, broken("cl_arm_import_memory is not on offer"));
    for (; properties && *properties; properties += 2) {
        if (*properties == CL_IMPORT_TYPE_ARM)
            type = properties[1];
        else if (*properties == CL_IMPORT_TYPE_PROTECTED_ARM && traits & PROTECTED)
            about.kind = properties[1] ? ARM_PROTECTED : ARM_IMPORT;
        else if (*properties != CL_IMPORT_DMA_BUF_DATA_CONSISTENCY_WITH_HOST_ARM ||
                 traits & ARM_OLD)
            return fail(status, CL_INVALID_PROPERTY);
    }
    if (!memory || !size || flags & (CL_MEM_ALLOC_HOST_PTR | CL_MEM_COPY_HOST_PTR))
        return fail(status, broken("an import is null or empty, or has flags that it may not"));
    if (type == CL_IMPORT_TYPE_DMA_BUF_ARM)
        return create_from_fd(context, flags, *(int *)memory, about, status);
    if (type != CL_IMPORT_TYPE_HOST_ARM || about.kind == ARM_PROTECTED)
        return fail(status, broken("an import has the wrong type"));
    if ((uintptr_t)memory % LINE) return fail(status, broken("an import is off a cache line"));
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
    Memory about = {.kind = EXTERNAL, .size = size, .owned_fd = properties[1]};
    return create_from_fd(context, flags, about.owned_fd, about, status);
}

static cl_int hand_over(cl_uint count, const cl_mem *handles, int acquired)
{
    LOCKED;
    for (cl_uint at = 0; at < count; at++) {
        Memory *memory = find(handles[at], 0);
        if (!memory || memory->kind != EXTERNAL) return broken("the memory is not external");
        if (memory->acquired == acquired) return broken("acquire and release must alternate");
        memory->acquired = acquired, acquires += acquired;
    }
    return CL_SUCCESS;
}

#define QUEUE cl_command_queue queue
#define EVENTS cl_uint waits, const cl_event *awaited, cl_event *event
#define ORDER waits, awaited, event

static cl_int acquire(QUEUE, cl_uint count, const cl_mem *handles, EVENTS)
{
    return hand_over(count, handles, 1) ?: driver->clEnqueueMarkerWithWaitList(queue, ORDER);
}

static cl_int release(QUEUE, cl_uint count, const cl_mem *handles, EVENTS)
{
    return hand_over(count, handles, 0) ?: driver->clEnqueueMarkerWithWaitList(queue, ORDER);
}

// Commands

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

static long *arguments_of(cl_kernel kernel)
{
    LOCKED;
    Arguments *found = kernels;
    while (found && found->kernel != kernel) found = found->next;
    if (!found) {
        found = calloc(1, sizeof *found);
        found->next = kernels, found->kernel = kernel, kernels = found;
    }
    return found->serials;
}

static cl_kernel create_kernel(cl_program program, const char *name, cl_int *status)
{
    cl_kernel kernel = driver->clCreateKernel(program, name, status);
    memset(arguments_of(kernel), 0, sizeof kernels->serials); // the address may be a dead kernel's
    return kernel;
}

static cl_int set_argument(cl_kernel kernel, cl_uint index, size_t size, const void *value)
{
    Memory *memory = value && size == sizeof(cl_mem) ? find(*(cl_mem *)value, 0) : NULL;
    if (index < MOST_ARGUMENTS) arguments_of(kernel)[index] = memory ? memory->serial : 0;
    return driver->clSetKernelArg(kernel, index, size, value);
}

static uint64_t digest_unprotected(QUEUE, const long *arguments)
{
    uint64_t digest = 0;
    for (int index = 0; index < MOST_ARGUMENTS; index++) {
        Memory *memory = arguments[index] ? find(NULL, arguments[index]) : NULL;
        if (!memory || memory->kind == ARM_PROTECTED) continue;
        unsigned char *bytes = malloc(memory->size);
        driver->clEnqueueReadBuffer(queue, memory->handle, 1, 0, memory->size, bytes, 0, 0, 0);
        for (size_t at = 0; at < memory->size; at++) digest = digest * 1099511628211 + bytes[at];
        free(bytes);
    }
    return digest;
}

static cl_int launch(QUEUE, cl_kernel kernel, cl_uint rank, const size_t *offset,
                     const size_t *items, const size_t *group, EVENTS)
{
    const long *arguments = arguments_of(kernel);
    int secret = 0;
    for (int index = 0; index < MOST_ARGUMENTS; index++) {
        if (!arguments[index]) continue;
        Memory *memory = find(NULL, arguments[index]);
        if (!memory) return broken("a kernel uses a buffer that was released");
        if (memory->kind == EXTERNAL && !memory->acquired) return broken("memory was not acquired");
        secret |= memory->kind == ARM_PROTECTED;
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
    return status;
}

// Queries

static cl_int answer(const void *value, size_t size, size_t room, void *out, size_t *needed)
{
    if (out && room < size) return CL_INVALID_VALUE;
    if (out) memcpy(out, value, size);
    if (needed) *needed = size;
    return CL_SUCCESS;
}

static cl_int device_info(cl_device_id device, cl_device_info what, size_t room, void *out,
                          size_t *needed)
{
    cl_device_type gpu = CL_DEVICE_TYPE_GPU;
    if (what == CL_DEVICE_TYPE && traits & (INTEGRATED | DISCRETE))
        return answer(&gpu, sizeof gpu, room, out, needed);
    if (what == CL_DEVICE_HOST_UNIFIED_MEMORY)
        return answer(&(cl_bool){!(traits & DISCRETE)}, sizeof(cl_bool), room, out, needed);
    if (what != CL_DEVICE_EXTENSIONS)
        return driver->clGetDeviceInfo(device, what, room, out, needed);
    char names[8192] = "";
    driver->clGetDeviceInfo(device, what, sizeof names / 2, names, NULL);
    if (traits & ARM)
        strcat(names, " cl_arm_import_memory cl_arm_import_memory_host"
                      " cl_arm_import_memory_dma_buf");
    if (traits & PROTECTED) strcat(names, " cl_arm_import_memory_protected");
    if (traits & KHRONOS)
        strcat(names, " cl_khr_external_memory cl_khr_external_memory_dma_buf"
                      " cl_khr_external_memory_opaque_fd");
    return answer(names, strlen(names) + 1, room, out, needed);
}

static void *extension_function(cl_platform_id platform, const char *name)
{
    if (!strcmp(name, "clImportMemoryARM")) return import_arm;
    if (!strcmp(name, "clEnqueueAcquireExternalMemObjectsKHR")) return acquire;
    if (!strcmp(name, "clEnqueueReleaseExternalMemObjectsKHR")) return release;
    return driver->clGetExtensionFunctionAddressForPlatform(platform, name);
}

// What the ICD loader calls

cl_int clGetLayerInfo(cl_layer_info what, size_t room, void *out, size_t *needed)
{
    cl_layer_api_version version = CL_LAYER_API_VERSION_100;
    if (what != CL_LAYER_API_VERSION) return CL_INVALID_VALUE;
    return answer(&version, sizeof version, room, out, needed);
}

cl_int clInitLayer(cl_uint entries, const cl_icd_dispatch *target, cl_uint *entries_out,
                   const cl_icd_dispatch **dispatch)
{
    (void)entries;
    driver = target;
    layer = (cl_icd_dispatch){
        .clCreateBuffer = create_buffer,
        .clCreateBufferWithProperties = import_khronos,
        .clCreateKernel = create_kernel,
        .clCreateSubBuffer = sub_buffer,
        .clEnqueueCopyBuffer = copy_buffer,
        .clEnqueueFillBuffer = fill_buffer,
        .clEnqueueMapBuffer = map_buffer,
        .clEnqueueNDRangeKernel = launch,
        .clEnqueueReadBuffer = read_buffer,
        .clEnqueueUnmapMemObject = unmap,
        .clEnqueueWriteBuffer = write_buffer,
        .clGetDeviceInfo = device_info,
        .clGetExtensionFunctionAddressForPlatform = extension_function,
        .clSetKernelArg = set_argument,
    };
    *entries_out = sizeof layer / sizeof(void *);
    *dispatch = &layer;
    return CL_SUCCESS;
}

cl_int clInitLayerWithProperties(cl_uint entries, const cl_icd_dispatch *target,
                                 cl_uint *entries_out, const cl_icd_dispatch **dispatch,
                                 const void *properties)
{
    return (void)properties, clInitLayer(entries, target, entries_out, dispatch);
}

cl_int clDeinitLayer(void) { return CL_SUCCESS; }
