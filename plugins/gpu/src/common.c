// What every kernel builds on the dialect.

typedef float f32;
#if HAS_F64
typedef double f64;
#endif

#define PASTE(a, b) a##b
#define JOIN(a, b) PASTE(a, b)
#define UNROLL _Pragma("unroll")
#define LESSER(a, b) ((a) < (b) ? (a) : (b))

// A block of one thread needs no barrier, and a CPU's compiler is far quicker without any.
#if BLOCK == 1
#define THREAD 0u
#define SYNC()
#else
#define THREAD THREAD_INDEX
#define SYNC() BARRIER()
#endif

// A tensor's parameters, and the pointer to its first element.
#define TENSOR(name) Region name##_region, i64 name##_offset
#define ELEMENTS(type, name) ((GLOBAL type*)locate(name##_region, name##_offset))

// Visits this thread's share of `count` items, of which each block takes `span`.
#define FOR_EACH_ITEM(item, count, span)                                         \
    for (Index item = (Index)BLOCK_INDEX * (Index)(span) + THREAD,               \
               end = LESSER(item - THREAD + (Index)(span), (Index)(count));      \
         item < end; item += BLOCK)

// Each dtype in memory, and how it becomes a value and back.
#define stored_bool u8
#define stored_u8 u8
#define stored_i8 i8
#define stored_i16 i16
#define stored_i32 i32
#define stored_i64 i64
#define stored_f16 u16
#define stored_bf16 u16
#define stored_f32 f32
#define stored_f64 f64

#define load_bool(x) ((x) != 0)
#define load_u8(x) ((i32)(x))
#define load_i8(x) ((i32)(x))
#define load_i16(x) ((i32)(x))
#define load_i32(x) (x)
#define load_i64(x) (x)
#define load_f16(x) f16_to_f32(x)
#define load_bf16(x) f32_from_bits((u32)(x) << 16)
#define load_f32(x) (x)
#define load_f64(x) (x)

#define store_bool(x) ((u8)(x))
#define store_u8(x) ((u8)(x))
#define store_i8(x) ((i8)(x))
#define store_i16(x) ((i16)(x))
#define store_i32(x) (x)
#define store_i64(x) (x)
#define store_f16(x) f32_to_f16(x)
#define store_f32(x) (x)
#define store_f64(x) (x)

FUNCTION u16 store_bf16(f32 x) {
    u32 bits = f32_to_bits(x);
    return x != x ? (u16)0x7fc0 : (u16)((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16);
}

// Each type of value as the low bits of a u64, and back.
#define to_word_bool(x) ((u64)(x))
#define to_word_i32(x) ((u64)(u32)(x))
#define to_word_i64(x) ((u64)(x))
#define to_word_u32(x) ((u64)(x))
#define to_word_u64(x) (x)
#define to_word_f32(x) ((u64)f32_to_bits(x))
#define to_word_f64(x) f64_to_bits(x)

#define from_word_bool(x) ((x) != 0)
#define from_word_i32(x) ((i32)(x))
#define from_word_i64(x) ((i64)(x))
#define from_word_u32(x) ((u32)(x))
#define from_word_u64(x) ((u64)(x))
#define from_word_f32(x) f32_from_bits((u32)(x))
#define from_word_f64(x) f64_from_bits((u64)(x))

// n / extent, for an n below 2³¹, by the multiplier and shift that `divisor` in `source.rs` makes.
FUNCTION u32 quotient_u32(u32 n, i64 extent, i64 divisor) {
    return (mul_high_u32(n, (u32)divisor) + n) >> (u32)(divisor >> 32);
}

FUNCTION u64 quotient_u64(u64 n, i64 extent, i64 divisor) { return n / (u64)extent; }

#define QUOTIENT(n, extent, divisor) JOIN(quotient_, Index)(n, extent, divisor)
