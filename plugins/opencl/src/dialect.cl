// opdock-gpu's dialect in OpenCL C 1.2.

#pragma OPENCL FP_CONTRACT OFF
#if HAS_F64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
#if HAS_ATOMICS_64
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#endif

typedef uchar u8;
typedef char i8;
typedef ushort u16;
typedef short i16;
typedef uint u32;
typedef int i32;
typedef ulong u64;
typedef long i64;

#define KERNEL(name) __kernel __attribute__((reqd_work_group_size(BLOCK, 1, 1))) void name
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define THREAD_INDEX ((u32)get_local_id(0))
#define BLOCK_INDEX ((u32)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)

typedef __global u8* Region;
#define locate(region, bytes) ((region) + (bytes))
#define TABLE_PARAMETER const __global i64* restrict launch_table
#define TABLE launch_table

#define f32_to_bits(x) as_uint(x)
#define f32_from_bits(x) as_float(x)
#define f64_to_bits(x) as_ulong(x)
#define f64_from_bits(x) as_double(x)

// Every device loads and stores halves, whether or not it computes with them.
FUNCTION float f16_to_f32(u16 bits) { return vload_half(0, (const half*)&bits); }

FUNCTION u16 f32_to_f16(float x) {
    u16 bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}

#if !DIVIDES_EXACTLY && HAS_F64
// A double has over twice the digits, so rounding twice does no harm.
#define divide_f32(a, b) ((float)((double)(a) / (double)(b)))
#else
#define divide_f32(a, b) ((a) / (b))
#endif

#define mul_high_u32(a, b) mul_hi(a, b)
#define mul_high_u64(a, b) mul_hi(a, b)
#define count_ones(x) popcount(x)

#if SHUFFLES
#define WARP get_max_sub_group_size()
#define shuffle_xor_u32(x, mask) sub_group_shuffle_xor(x, mask)
#endif

#define shared_add(p, x) atomic_add(p, x)
#define shared_or(p, x) atomic_or(p, x)
#define compare_and_swap_u32(p, expected, desired) atomic_cmpxchg(p, expected, desired)
#define atomic_sum_i32(p, x) atomic_add(p, x)
#define atomic_min_i32(p, x) atomic_min(p, x)
#define atomic_max_i32(p, x) atomic_max(p, x)
#if HAS_ATOMICS_64
#define compare_and_swap_u64(p, expected, desired) atom_cmpxchg(p, expected, desired)
#define atomic_sum_i64(p, x) atom_add(p, x)
#endif
