// Preloaded before OpenCL, it gives the answers of other vendors' drivers. QUIRK says which.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_RESOURCES = -5, INVALID_WORK_GROUP_SIZE = -54, KERNEL_WORK_GROUP_SIZE = 0x11B0 };

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int has(const char* quirk) { return strcmp(getenv("QUIRK"), quirk) == 0; }

int clFinish(void* queue) {
    const int status = REAL(clFinish)(queue);
    return has("illegal address") ? -9999 : status;
}

int clReleaseMemObject(void* buffer) {
    const int status = REAL(clReleaseMemObject)(buffer);
    return has("release") ? OUT_OF_RESOURCES : status;
}

int clEnqueueWriteBuffer(void* queue, void* buffer, int blocking, size_t offset, size_t bytes,
                         void* source, int waits, void* events, void* event) {
    if (has("lazy allocation")) return OUT_OF_RESOURCES;
    return REAL(clEnqueueWriteBuffer)(queue, buffer, blocking, offset, bytes, source, waits, events, event);
}

int clGetKernelWorkGroupInfo(void* kernel, void* device, int key, size_t size, size_t* value, void* used) {
    const int status = REAL(clGetKernelWorkGroupInfo)(kernel, device, key, size, value, used);
    if (has("small blocks") && key == KERNEL_WORK_GROUP_SIZE && value) *value = 96;
    return status;
}

int clEnqueueNDRangeKernel(void* queue, void* kernel, int rank, void* origin, void* global,
                           size_t* local, int waits, void* events, void* event) {
    if (has("small blocks") && *local > 96) return INVALID_WORK_GROUP_SIZE;
    return REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, origin, global, local, waits, events, event);
}
