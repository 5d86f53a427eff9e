// What attention's kernels share. Scores exist one square at a time, and never leave the block.
// Every tensor is [batch, heads, length, features], with any strides.

// What `mask` holds.
enum { NO_MASK, BOOL_MASK, F32_MASK, OWN_MASK };

#define STRIDES(name) i64 name##_stride0, i64 name##_stride1, i64 name##_stride2, i64 name##_stride3
#define OFFSET(name, head, line, feature)                                \
    (batch * (Index)name##_stride0 + (head) * (Index)name##_stride1 +    \
     (line) * (Index)name##_stride2 + (feature) * (Index)name##_stride3)
#define AT(type, name, head, line, feature) ELEMENTS(type, name)[OFFSET(name, head, line, feature)]

// `group` heads of queries share one of keys. A weight is dropped if its word is below `threshold`.
#define PROBLEM                                                                                \
    i64 heads, i64 group, i64 queries, i64 keys, i64 features, i64 value_features,             \
    i64 mask_kind, i64 is_causal, i64 scale_word, i64 threshold, i64 factor_word, i64 seed, i64 call
#define SCALE JOIN(from_word_, T)(scale_word)
#define HIDDEN ((T)f32_from_bits(0xff800000u))

#define DECLARE_SHARED                      \
    SHARED T lefts[DEPTH][TILE + PADDING];  \
    SHARED T rights[DEPTH][TILE + PADDING]; \
    SHARED T weights[TILE][TILE + PADDING];

// A block's results are CHUNKS squares wide.
// More than a few come only of small squares. Unrolled, their barriers take PoCL minutes to compile.
#if CHUNKS <= 4
#define EACH_CHUNK UNROLL_ON_GPU for (u32 c = 0; c < CHUNKS; c++)
#else
#define EACH_CHUNK _Pragma("unroll 1") for (u32 c = 0; c < CHUNKS; c++)
#endif
#define DECLARE_TOTALS(totals)  \
    T totals[CHUNKS][OWN][OWN]; \
    EACH_CHUNK EACH_ROW EACH_COLUMN totals[c][i][j] = 0;
#define STORE_TOTALS(name, head, first, count, width, value)                            \
    EACH_CHUNK EACH_ROW EACH_COLUMN if (OWN_ROW < count && c * TILE + OWN_COLUMN < (u32)width) \
        AT(STORED, name, head, first + OWN_ROW, c * TILE + OWN_COLUMN) = STORE(value);

// Declares `sums`: the dot product of each of some lines of `a` with each of some lines of `b`.
#define DOTS(sums, a, a_head, a_first, a_count, b, b_head, b_first, b_count, width)   \
    T sums[OWN][OWN];                                                                 \
    EACH_ROW EACH_COLUMN sums[i][j] = 0;                                              \
    for (u32 start = 0; start < (u32)width; start += DEPTH) {                         \
        const u32 depth = LESSER((u32)width - start, DEPTH);                          \
        STAGE(lefts, true, a_count, AT(STORED, a, a_head, a_first + x, start + k))    \
        STAGE(rights, true, b_count, AT(STORED, b, b_head, b_first + x, start + k))   \
        SYNC();                                                                       \
        MULTIPLY(sums, lefts, 0, a_count)                                             \
        SYNC();                                                                       \
    }

// Adds to `height` rows of `totals` the lines of `b`, each times its `weights[line][row]`.
#define ACCUMULATE(totals, height, b, head, first, count, width)                             \
    EACH_CHUNK for (u32 start = 0; start < count; start += DEPTH) {                          \
        const u32 depth = LESSER(count - start, DEPTH);                                      \
        const u32 rest = (u32)width - LESSER((u32)width, c * TILE);                          \
        STAGE(rights, false, rest, AT(STORED, b, head, first + start + k, c * TILE + x))     \
        SYNC();                                                                              \
        MULTIPLY(totals[c], weights, start, height)                                          \
        SYNC();                                                                              \
    }

FUNCTION T read_mask(GLOBAL u8* mask, i64 kind, Index at) {
    if (kind == NO_MASK) return 0;
    if (kind == BOOL_MASK) return mask[at] ? 0 : HIDDEN;
    return kind == F32_MASK ? (T)((GLOBAL f32*)mask)[at] : LOAD(((GLOBAL STORED*)mask)[at]);
}

#define SEES(q, k) ((q) < (Index)queries && (k) < (Index)keys && !(is_causal && (k) > (q)))
#define SCORE(dot, q, k) \
    (dot * SCALE + read_mask(ELEMENTS(u8, mask), mask_kind, OFFSET(mask, head, q, k)))

// The first word of a block of Philox4x32-10.
FUNCTION u32 philox(u64 key, u64 low, u64 high) {
    u32 a = (u32)low, b = (u32)(low >> 32), c = (u32)high, d = (u32)(high >> 32);
    for (u32 round = 0; round < 10; round++) {
        const u32 next_a = mul_high_u32(c, 0xcd9e8d57u) ^ b ^ ((u32)key + round * 0x9e3779b9u);
        const u32 next_c = mul_high_u32(a, 0xd2511f53u) ^ d ^ ((u32)(key >> 32) + round * 0xbb67ae85u);
        b = c * 0xcd9e8d57u, d = a * 0xd2511f53u, a = next_a, c = next_c;
    }
    return a;
}

#define WEIGHT_INDEX(q, k) ((((u64)batch * heads + head) * queries + (q)) * keys + (k))
#define DROPOUT(q, k)                                                               \
    (threshold != 0 && philox(seed, WEIGHT_INDEX(q, k), call) < (u64)threshold      \
         ? (T)0 : JOIN(from_word_, T)(factor_word))

// A block for each square's worth of queries. The last come first, since they see the most keys.
#define FIND_QUERIES                                                                          \
    const u32 squares = (u32)((queries + TILE - 1) / TILE);                                   \
    const Index batch = BLOCK_INDEX / squares / (u32)heads;                                   \
    const Index head = BLOCK_INDEX / squares % (u32)heads, key_head = head / (Index)group;    \
    const Index first_query = (Index)(squares - 1 - BLOCK_INDEX % squares) * TILE;            \
    const u32 query_count = (u32)LESSER((Index)queries - first_query, TILE);                  \
    const Index end_key = is_causal ? LESSER((Index)keys, first_query + query_count) : (Index)keys;
