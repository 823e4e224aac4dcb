// An OpenCL layer that makes a CPU driver act like other hardware, and holds its caller to that
// hardware's limits and to the specifications of its imports. It proves the calling convention,
// not the hardware. `imitate` sets its habits, and `report` what it says of itself.
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_layer.h>
#include <pthread.h>
#include <regex.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

// profiles.py names them in this order.
enum Trait {
    ARM = 1 << 0,        // imports host memory and dma-bufs
    ARM_OLD = 1 << 1,    // before 1.1.0: only kernels touch imports; no consistency property
    PROTECTED = 1 << 2,
    KHRONOS = 1 << 3,    // closes an import's fd with its buffer, but for the traits below
    SHADOW = 1 << 4,     // copies every host pointer
    INTEGRATED = 1 << 5, // a GPU that shares whole pages; past its cache, only through a map
    DISCRETE = 1 << 6,
    LINES = 1 << 7,      // a GPU that shares whole cache lines
    CLOSES_AT_ONCE = 1 << 8,
    NEVER_CLOSES = 1 << 9,
    QUALCOMM = 1 << 10,
    COPIES_DMA_BUFS = 1 << 11, // reports success for an import that it does not share
    NO_ACQUIRE = 1 << 12,
    NO_COMPILER = 1 << 13,
};
enum Kind { PLAIN, SHADOWED, ARM_IMPORT, ARM_PROTECTED, EXTERNAL, QUALCOMM_IMPORT };
enum { LINE = 64, CACHE = 4 * 4096, MAX_ARGUMENTS = 1024, MAX_FACTS = 32 };

typedef struct Memory {
    struct Memory *next;
    cl_mem handle;
    long serial;
    enum Kind kind;
    char *host;
    size_t size;
    ino_t inode; // of the fd that it was imported from, if any
    int mapped_from_fd, stale, owned_fd, acquired, mapped_for_writing;
} Memory;

static const cl_icd_dispatch *driver;
static cl_icd_dispatch layer;
static pthread_mutex_t lock = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Memory *memories;
static long serials;
static int traits, fact_count;

// What the tests read and set.
const char *violation;
int live_imports, acquires, page_size;
void (*after_launch)(void);

void imitate(int wanted)
{
    traits = wanted, fact_count = 0, violation = NULL, acquires = 0, page_size = getpagesize();
}

static void unlock(int *unused) { (void)unused, pthread_mutex_unlock(&lock); }
#define LOCKED int held __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock)

static cl_int broken(const char *rule) { return violation = violation ?: rule, CL_INVALID_OPERATION; }

static void *fail(cl_int *status, cl_int code)
{
    if (status) *status = code;
    return NULL;
}

#define QUEUE cl_command_queue queue
#define EVENTS cl_uint waits, const cl_event *awaited, cl_event *event
#define ORDER waits, awaited, event

#include "device.h"
#include "memory.h"
#include "access.h"
#include "imports.h"
#include "commands.h"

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
        .clBuildProgram = build,
        .clCreateBuffer = create_any_buffer,
        .clCreateBufferWithProperties = import_khronos,
        .clCreateKernel = create_kernel,
        .clCreateProgramWithSource = create_program,
        .clCreateSubBuffer = sub_buffer,
        .clEnqueueCopyBuffer = copy_buffer,
        .clEnqueueFillBuffer = fill_buffer,
        .clEnqueueMapBuffer = map_buffer,
        .clEnqueueNDRangeKernel = launch,
        .clEnqueueReadBuffer = read_buffer,
        .clEnqueueUnmapMemObject = unmap,
        .clEnqueueWriteBuffer = write_buffer,
        .clFinish = finish,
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
