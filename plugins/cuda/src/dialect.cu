// opdock-gpu's dialect in CUDA C++. It needs no header, since NVRTC may be installed without any.

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef short i16;
typedef unsigned int u32;
typedef int i32;
typedef unsigned long long u64;
typedef long long i64;

// Unless told that one block at a time is enough, the compiler spills registers to fit in more.
#define KERNEL(name) extern "C" __global__ void __launch_bounds__(BLOCK, 1) name
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define ALIGNED(bytes) alignas(bytes)
#define THREAD_INDEX threadIdx.x
#define BLOCK_INDEX blockIdx.x
#define BARRIER() __syncthreads()

// An address that was a number could point to any kind of memory, unless the compiler is told.
typedef u64 Region;
FUNCTION u8* locate(Region region, i64 bytes) {
    return (u8*)__cvta_global_to_generic(region + (u64)bytes);
}

// A short table is itself a parameter. As a grid constant, it is not copied for each thread.
struct InlineTable {
    i64 words[INLINE_WORDS];
};
#define TABLE_PARAMETER const i64* table_address, const __grid_constant__ InlineTable inline_table
#define TABLE (table_address ? table_address : inline_table.words)

#define f32_to_bits(x) __float_as_uint(x)
#define f32_from_bits(x) __uint_as_float(x)
#define f64_to_bits(x) ((u64)__double_as_longlong(x))
#define f64_from_bits(x) __longlong_as_double((i64)(x))

FUNCTION float f16_to_f32(u16 bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}

FUNCTION u16 f32_to_f16(float x) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

#define divide_f32(a, b) __fdiv_rn(a, b)
#define mul_high_u32(a, b) __umulhi(a, b)
#define mul_high_u64(a, b) __umul64hi(a, b)
#define count_ones(x) ((u32)__popc(x))

#define WARP 32u
#define shuffle_xor_u32(x, mask) __shfl_xor_sync(0xffffffffu, x, mask)

#define shared_add(p, x) atomicAdd(p, x)
#define shared_or(p, x) atomicOr(p, x)
#define compare_and_swap_u32(p, expected, desired) atomicCAS(p, expected, desired)
#define compare_and_swap_u64(p, expected, desired) atomicCAS(p, expected, desired)
#define atomic_sum_i32(p, x) atomicAdd(p, x)
#define atomic_min_i32(p, x) atomicMin(p, x)
#define atomic_max_i32(p, x) atomicMax(p, x)
#define atomic_sum_i64(p, x) atomicAdd((u64*)(p), (u64)(x))
#define atomic_min_i64(p, x) atomicMin(p, x)
#define atomic_max_i64(p, x) atomicMax(p, x)
#define atomic_sum_f32(p, x) add_keeping_subnormals(p, x)
#define atomic_sum_f64(p, x) atomicAdd(p, x)

// The hardware's atomic sum flushes subnormal floats. That changes nothing if x is 2^-100 or more:
// a subnormal is then rounded away beside it, and no sum with it is subnormal.
FUNCTION void add_keeping_subnormals(float* slot, float x) {
    if (!(fabs(x) < 0x1p-100f)) {
        atomicAdd(slot, x);
        return;
    }
    for (u32 expected = *(volatile u32*)slot;;) {
        const u32 desired = f32_to_bits(f32_from_bits(expected) + x);
        if (desired == expected) return;
        const u32 found = atomicCAS((u32*)slot, expected, desired);
        if (found == expected) return;
        expected = found;
    }
}
