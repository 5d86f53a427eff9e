// What NVRTC has built in, for g++. It includes no header, which would take longer than the kernel.

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
// One block runs at a time.
#define __shared__ static

static struct { unsigned x; } threadIdx, blockIdx;
static void (*double_barrier)(void*);
static void* double_fiber;

static void __syncthreads() {
    const unsigned thread = threadIdx.x;
    void* const fiber = double_fiber;
    double_barrier(fiber);
    threadIdx.x = thread;
    double_fiber = fiber;
}

// Every thread of a block makes the same shuffles, so two barriers can stand in for one.
static unsigned __shfl_xor_sync(unsigned members, unsigned x, unsigned mask) {
    static unsigned offered[1024];
    if (members != 0xffffffffu || mask >= 32) __builtin_trap();
    offered[threadIdx.x] = x;
    __syncthreads();
    x = offered[threadIdx.x ^ mask];
    __syncthreads();
    return x;
}

#define __cvta_global_to_generic(address) ((void*)(address))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __fdiv_rn(a, b) ((float)(a) / (float)(b))
#define __umulhi(a, b) ((unsigned)((unsigned long long)(a) * (b) >> 32))
#define __umul64hi(a, b) ((unsigned long long)((unsigned __int128)(a) * (b) >> 64))
#define __popc(x) __builtin_popcount(x)
#define ptx_cvt_f32_f16(bits) ((float)__builtin_bit_cast(_Float16, bits))
#define ptx_cvt_rn_f16_f32(x) __builtin_bit_cast(unsigned short, (_Float16)(x))

#define DOUBLE_OVERLOAD(name, parameters, arguments)                               \
    static inline float name parameters(float) { return __builtin_##name##f arguments; } \
    static inline double name parameters(double) { return __builtin_##name arguments; }
#define DOUBLE_ONE(T) (T a)
#define DOUBLE_TWO(T) (T a, T b)
#define DOUBLE_THREE(T) (T a, T b, T c)
#define DOUBLE_UNARY(name) DOUBLE_OVERLOAD(name, DOUBLE_ONE, (a))
#define DOUBLE_BINARY(name) DOUBLE_OVERLOAD(name, DOUBLE_TWO, (a, b))

// In a namespace, so that each calls the C library's function of its name and not itself.
inline namespace overloads {
DOUBLE_UNARY(fabs) DOUBLE_UNARY(rint) DOUBLE_UNARY(floor) DOUBLE_UNARY(ceil) DOUBLE_UNARY(trunc)
DOUBLE_UNARY(sqrt) DOUBLE_UNARY(exp) DOUBLE_UNARY(expm1) DOUBLE_UNARY(log) DOUBLE_UNARY(log1p)
DOUBLE_UNARY(log2) DOUBLE_UNARY(log10) DOUBLE_UNARY(sin) DOUBLE_UNARY(cos) DOUBLE_UNARY(tan)
DOUBLE_UNARY(tanh) DOUBLE_UNARY(erf) DOUBLE_UNARY(erfc) DOUBLE_UNARY(lgamma)
DOUBLE_BINARY(fmod) DOUBLE_BINARY(pow) DOUBLE_BINARY(atan2)
DOUBLE_OVERLOAD(fma, DOUBLE_THREE, (a, b, c))
}

// Only a barrier switches threads, so these are atomic as they stand.
#define DOUBLE_ATOMIC(name, value) \
    template <class T> static T name(T* slot, T x) { const T old = *slot; *slot = value; return old; }
DOUBLE_ATOMIC(atomicAdd, old + x)
DOUBLE_ATOMIC(atomicOr, old | x)
DOUBLE_ATOMIC(atomicMin, old < x ? old : x)
DOUBLE_ATOMIC(atomicMax, old > x ? old : x)

template <class T> static T atomicCAS(T* slot, T expected, T desired) {
    const T old = *slot;
    if (old == expected) *slot = desired;
    return old;
}

// As on the hardware, it flushes subnormal operands and results.
static inline float atomicAdd(float* slot, float x) {
    const auto flush = [](float y) { return fabs(y) < __FLT_MIN__ ? 0 * y : y; };
    const float old = *slot;
    *slot = flush(flush(old) + flush(x));
    return old;
}

// Parameters arrive one after another, each a whole number of words.
template <class T> static const T& double_take(const char*& cursor) {
    static_assert(sizeof(T) % 8 == 0);
    cursor += sizeof(T);
    return *(const T*)(cursor - sizeof(T));
}

template <class... T> static void double_call(void (*kernel)(T...), const char* cursor) {
    // Braces evaluate from left to right, which a plain call does not.
    struct Call {
        Call(void (*kernel)(T...), const T&... arguments) { kernel(arguments...); }
    } call{kernel, double_take<T>(cursor)...};
}

template <class... T> static unsigned long double_size(void (*)(T...), unsigned long n) {
    const unsigned long sizes[] = {sizeof(T)..., 0};
    return sizes[n];
}

#define DOUBLE_PUBLIC extern "C" __attribute__((visibility("default")))
#define DOUBLE_EXPORT(kernel)                                                                   \
    DOUBLE_PUBLIC unsigned long double_parameter_size(unsigned long n) {                        \
        return double_size(kernel, n);                                                          \
    }                                                                                           \
    DOUBLE_PUBLIC void double_thread(const char* parameters, unsigned block, unsigned thread,   \
                                     void (*barrier)(void*), void* fiber) {                     \
        blockIdx.x = block, threadIdx.x = thread;                                               \
        double_barrier = barrier, double_fiber = fiber;                                         \
        double_call(kernel, parameters);                                                        \
    }
