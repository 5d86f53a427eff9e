// The table that describes a launch of a program. `table.rs` writes it.

// Its header. A record for each group follows.
enum { GROUP_COUNT, RECORD_WORDS, FINISHING, HEADER_WORDS };

// The fields of a record. Then come an offset for each operand, the scalars, and for each
// dimension its own fields and each operand's stride.
enum {
    FIRST_BLOCK,
    RANK,
    KEPT_RANK,   // leading dimensions that are not walked
    COLUMNS,     // the extent of the last walked dimension, which is cut into packs
    ROW_DIVISOR, // divides by the packs in that
    PACKS,       // in all walked dimensions
    SPAN,        // packs for each block
    RESULTS,     // elements in the kept dimensions
    LANES,       // threads that share a result
    CONTIGUOUS,  // see join_team
    ROUNDS,      // results for each team
    SEGMENTS,    // blocks that share a result; if several, a FINISHING launch combines theirs
    PARTIALS,    // where they leave them, in words
    EARLIER,     // where a FINISHING launch finds them, PACKS for each result
    RECORD_FIELDS
};

enum { LENGTH, DIVISOR, DIMENSION_FIELDS };

// The record of the group that this block works on.
FUNCTION const GLOBAL i64* find_record(const GLOBAL i64* table) {
    const GLOBAL i64* records = table + HEADER_WORDS;
    u32 words = (u32)table[RECORD_WORDS], low = 0, high = (u32)table[GROUP_COUNT];
    while (high - low > 1) {
        u32 middle = (low + high) / 2;
        if ((u32)records[middle * words + FIRST_BLOCK] <= BLOCK_INDEX) low = middle;
        else high = middle;
    }
    return records + low * words;
}

// Output o's total in a segment of `result`, in the area that starts at record[field].
#define PARTIAL(field, segment, segments, outputs) \
    ELEMENTS(u64, partials)[record[field] + ((i64)result * segments + segment) * outputs + o]
#define EARLIER_PARTIAL(pack, outputs) PARTIAL(EARLIER, pack, record[PACKS], outputs)
#define OWN_PARTIAL(share, outputs) PARTIAL(PARTIALS, share.segment, share.segments, outputs)

// A thread's share of a reduction.
typedef struct {
    Team team;
    Index first_result, end_result;  // the block's: a team takes every `team.count`th
    Index first_pack, end_pack;      // the thread takes every `team.lanes`th
    u32 segment, segments;
} Share;

FUNCTION Share find_share(const GLOBAL i64* record) {
    Share share;
    u32 block = BLOCK_INDEX - (u32)record[FIRST_BLOCK];
    share.team = join_team((u32)record[LANES], record[CONTIGUOUS] != 0);
    share.segments = (u32)record[SEGMENTS];
    share.segment = block % share.segments;
    Index results = (Index)record[ROUNDS] * share.team.count, span = (Index)record[SPAN];
    share.first_result = block / share.segments * results;
    share.end_result = LESSER(share.first_result + results, (Index)record[RESULTS]);
    share.first_pack = share.segment * span + share.team.lane;
    share.end_pack = LESSER((share.segment + 1) * span, (Index)record[PACKS]);
    return share;
}

FUNCTION i64 integer_power(i64 base, i64 exponent) {
    if (exponent < 0) return base != 1 && base != -1 ? 0 : (exponent & 1) ? base : 1;
    u64 power = 1;
    for (u64 square = (u64)base; exponent != 0; exponent >>= 1, square *= square)
        if (exponent & 1) power *= square;
    return (i64)power;
}
