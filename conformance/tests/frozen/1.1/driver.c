/* A driver of ABI 1.1 in C99, on main memory. Beside one kernel of 1.0, it has an option, the new
 * properties of a device, free memory, events, pinned memory, a product that keeps its width and has
 * constraints, and a product with int8 weights. All its work is done when a slot returns. */

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "opdock.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define PROPERTY(key, kind, ...) {key, {.tag = OPDOCK_VALUE_##kind, __VA_ARGS__}}
#define WORDS(key, words) PROPERTY(key, TEXT, .data = words, .length = sizeof(words) - 1)
#define NUMBERS(key, array) PROPERTY(key, INTEGERS, .data = array, .length = COUNT(array))
#define SET(key) PROPERTY(key, BOOL, .number.integer = 1)
#define DECLARE(subject, ...)                                                         \
    do {                                                                              \
        const OpdockProperty list[] = {__VA_ARGS__};                                  \
        call->services->declare(call, OPDOCK_SUBJECT_##subject, list, COUNT(list));   \
    } while (0)
#define END(status, cause) \
    (snprintf(call->message, sizeof call->message, cause), OPDOCK_STATUS_##status)

enum { TILE = 4 };
static const int64_t F32[] = {OPDOCK_DTYPE_F32};

static uint64_t bytes_of_pages(int which) {
    return (uint64_t)sysconf(which) * (uint64_t)sysconf(_SC_PAGESIZE);
}

static OpdockStatus list_devices(OpdockCall *call) {
    static const int64_t dtypes[] = {OPDOCK_DTYPE_I8, OPDOCK_DTYPE_F32};
    DECLARE(DEVICE, WORDS("description", "main memory, by ABI 1.1"), NUMBERS("dtypes", dtypes),
            NUMBERS("compute_types", F32), SET("is_cpu"),
            PROPERTY("block_bytes", INTEGER, .number.integer = 1 << 22),
            PROPERTY("memory", INTEGER, .number.integer = (int64_t)bytes_of_pages(_SC_PHYS_PAGES)));
    return OPDOCK_STATUS_OK;
}

static OpdockStatus open_device(uint32_t index, const OpdockProperty *options, size_t count,
                                OpdockDevice *device, OpdockCall *call) {
    static int only;
    for (size_t at = 0; at < count; at++) {
        const OpdockValue *value = &options[at].value;
        if (strcmp(options[at].key, "frozen.power") != 0) continue;
        if (value->length != 2 || memcmp(value->data, "on", 2) != 0)
            return END(FAILED, "frozen.power must be on");
    }
    *device = &only;
    return OPDOCK_STATUS_OK;
}

static OpdockStatus close_device(OpdockDevice device, OpdockCall *call) { return OPDOCK_STATUS_OK; }

/* Buffers, pinned blocks and events are all plain allocations. */
static OpdockStatus allocate(OpdockDevice device, uint64_t bytes, void **memory, OpdockCall *call) {
    const int failed = bytes > PTRDIFF_MAX || posix_memalign(memory, OPDOCK_PINNED_ALIGNMENT, bytes);
    return failed ? END(OUT_OF_MEMORY, "the heap is full") : OPDOCK_STATUS_OK;
}

static OpdockStatus release(OpdockDevice device, void *memory, OpdockCall *call) {
    free(memory);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus move(void *to, uint64_t to_offset, const void *from, uint64_t offset, size_t bytes) {
    memcpy((char *)to + to_offset, (const char *)from + offset, bytes);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus upload(OpdockDevice device, OpdockBuffer to, uint64_t offset, const uint8_t *from,
                           size_t bytes, OpdockCall *call) {
    return move(to, offset, from, 0, bytes);
}

static OpdockStatus download(OpdockDevice device, OpdockBuffer from, uint64_t offset, uint8_t *to,
                             size_t bytes, OpdockCall *call) {
    return move(to, 0, from, offset, bytes);
}

static OpdockStatus free_memory(OpdockDevice device, uint64_t *bytes, OpdockCall *call) {
    *bytes = bytes_of_pages(_SC_AVPHYS_PAGES);
    return OPDOCK_STATUS_OK;
}

/* ---- Events. Each holds the time at which it was recorded. */

static OpdockStatus record_event(OpdockDevice device, uint32_t timed, OpdockEvent *event, OpdockCall *call) {
    const OpdockStatus status = allocate(device, sizeof(struct timespec), event, call);
    if (status == OPDOCK_STATUS_OK) clock_gettime(CLOCK_MONOTONIC, *event);
    return status;
}

static OpdockStatus query_event(OpdockDevice device, OpdockEvent event, uint32_t *complete, OpdockCall *call) {
    *complete = 1;
    return OPDOCK_STATUS_OK;
}

static OpdockStatus wait_event(OpdockDevice device, OpdockEvent event, OpdockCall *call) {
    return OPDOCK_STATUS_OK;
}

static OpdockStatus elapsed_time(OpdockDevice device, OpdockEvent start, OpdockEvent end,
                                 uint64_t *nanoseconds, OpdockCall *call) {
    const struct timespec *first = start, *last = end;
    *nanoseconds = (uint64_t)((last->tv_sec - first->tv_sec) * 1000000000 + last->tv_nsec - first->tv_nsec);
    return OPDOCK_STATUS_OK;
}

/* ---- Pinned memory. */

static OpdockStatus allocate_pinned(OpdockDevice device, size_t bytes, OpdockPinned *pinned,
                                    uint8_t **address, OpdockCall *call) {
    const OpdockStatus status = allocate(device, bytes, pinned, call);
    if (status == OPDOCK_STATUS_OK) *address = *pinned;
    return status;
}

static OpdockStatus upload_pinned(OpdockDevice device, OpdockBuffer to, uint64_t to_offset,
                                  OpdockPinned from, size_t offset, size_t bytes, OpdockCall *call) {
    return move(to, to_offset, from, offset, bytes);
}

static OpdockStatus download_pinned(OpdockDevice device, OpdockPinned to, size_t to_offset,
                                    OpdockBuffer from, uint64_t offset, size_t bytes, OpdockCall *call) {
    return move(to, to_offset, from, offset, bytes);
}

/* ---- Kernels, on contiguous tensors. */

static const int64_t *shape(const OpdockValue *value) {
    return ((const OpdockTensor *)value->data)->shape;
}

static void *start(const OpdockValue *value) {
    const OpdockTensor *tensor = value->data;
    return (char *)tensor->buffer + tensor->offset * (tensor->dtype == OPDOCK_DTYPE_I8 ? 1 : 4);
}

static OpdockStatus mul(const OpdockValue *in, const OpdockValue *result, OpdockCall *call) {
    const float *a = start(&in[0]), *b = in[1].tag == OPDOCK_VALUE_TENSOR ? start(&in[1]) : NULL;
    const float number = in[1].tag == OPDOCK_VALUE_REAL ? (float)in[1].number.real : (float)in[1].number.integer;
    float *out = start(result);
    int64_t count = 1;
    for (uint32_t dim = ((const OpdockTensor *)result->data)->rank; dim--;) count *= shape(result)[dim];
    while (count--) out[count] = a[count] * (b ? b[count] : number);
    return OPDOCK_STATUS_OK;
}

static OpdockStatus matmul_add(const OpdockValue *in, const OpdockValue *result, OpdockCall *call) {
    const int64_t rows = shape(&in[0])[1], depth = shape(&in[0])[2], columns = shape(&in[1])[2];
    const float *addend = in[2].tag == OPDOCK_VALUE_TENSOR ? start(&in[2]) : NULL;
    /* A host of ABI 1.0 knows nothing of the constraint. */
    if (columns % TILE) return END(DECLINED, "the columns are no whole tiles");
    for (int64_t row = 0; row < shape(&in[0])[0] * rows; row++) {
        const float *a = (float *)start(&in[0]) + row * depth;
        const float *b = (float *)start(&in[1]) + row / rows * depth * columns;
        float *out = (float *)start(&in[3]) + row * columns;
        for (int64_t n = 0; n < columns; n++) out[n] = addend ? addend[row * columns + n] : 0;
        for (int64_t k = 0; k < depth; k++)
            for (int64_t first = 0; first < columns; first += TILE)
                for (int64_t n = first; n < first + TILE; n++) out[n] += a[k] * b[k * columns + n];
    }
    return OPDOCK_STATUS_OK;
}

static OpdockStatus int8_product(const OpdockValue *in, const OpdockValue *result, OpdockCall *call) {
    const int64_t rows = shape(result)[0], columns = shape(result)[1], depth = shape(&in[0])[1];
    const float *inputs = start(&in[0]), *scales = start(&in[2]);
    const int8_t *codes = start(&in[1]);
    for (int64_t at = 0; at < rows * columns; at++) {
        const int64_t row = at / columns, column = at % columns;
        double sum = 0;
        for (int64_t k = 0; k < depth; k++) sum += (double)inputs[row * depth + k] * codes[column * depth + k];
        ((float *)start(result))[at] = (float)sum * scales[column];
    }
    return OPDOCK_STATUS_OK;
}

static OpdockStatus list_kernels(OpdockDevice device, OpdockCall *call) {
    static const int64_t whole_tiles[] = {1, 2, TILE, 1, 0};
    DECLARE(KERNEL, WORDS("name", "mul"), NUMBERS("dtypes", F32), SET("in_place"), SET("immediates"));
    DECLARE(KERNEL, WORDS("name", "core::matmul_add"), NUMBERS("dtypes", F32), NUMBERS("constraints", whole_tiles));
    DECLARE(KERNEL, WORDS("name", "_weight_int8pack_mm"), NUMBERS("dtypes", F32));
    return OPDOCK_STATUS_OK;
}

static OpdockStatus run_kernel(OpdockDevice device, size_t kernel, const OpdockKernelOperands *operands,
                               OpdockCall *call) {
    return (kernel == 0 ? mul : kernel == 1 ? matmul_add : int8_product)(operands->arguments, operands->outputs, call);
}

OPDOCK_EXPORT const OpdockPlugin *opdock_plugin(const OpdockServices *services) {
    static const OpdockPlugin table = {
        .size = sizeof table, .abi_version = OPDOCK_ABI_VERSION, .name = "frozen", .version = "1.1.0",
        .list_devices = list_devices, .open = open_device, .close = close_device,
        .allocate = allocate, .free = release, .upload = upload, .download = download,
        .list_kernels = list_kernels, .run_kernel = run_kernel, .free_memory = free_memory,
        .record_event = record_event, .query_event = query_event, .wait_event = wait_event,
        .elapsed_time = elapsed_time, .release_event = release,
        .allocate_pinned = allocate_pinned, .free_pinned = release,
        .upload_pinned = upload_pinned, .download_pinned = download_pinned,
    };
    return &table;
}
