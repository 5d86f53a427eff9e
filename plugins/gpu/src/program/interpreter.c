// Runs any program from its bytecode, which follows the records. `interpreter.rs` writes that, and
// defines OPERATIONS(X), COMBINERS(X), DTYPES(X) and SLOTS(X).
//
// A program that does not reduce arrives as one whose every dimension is kept.

// The bytecode's header. Then come two words for each instruction, and two for each total: first
// those of a row program's reductions, and then one for each output.
enum { PACK_WIDTH, INPUTS, OUTPUTS, SCALARS, INSTRUCTIONS, REDUCTIONS, CODE_HEADER_WORDS };

// The fields of a total. Its code combines two values, or is 0 for an output that is only stored.
enum { REGISTER, DTYPE, PASS, IS_WALKED };

// The first word of either holds a code in 16 bits, and then four fields of 8.
#define CODE(word) ((u32)(word) & 0xffffu)
#define FIELD(word, n) ((u32)((word) >> (16 + 8 * n)) & 0xffu)

// These are no `switch`, on one as long as which Mesa's compiler crashes.
#define OPERATION(own, result, first, operand, expression)                    \
    if (code == own) {                                                        \
        const first a = from_word_##first(x);                                 \
        const operand b = from_word_##operand(y), c = from_word_##operand(z); \
        const result value = expression;                                      \
        word = to_word_##result(value);                                       \
    }

FUNCTION u64 operate(u32 code, u64 x, u64 y, u64 z) {
    u64 word = 0;
    OPERATIONS(OPERATION)
    return word;
}

// Any other code keeps the earlier value.
FUNCTION u64 combine(u32 code, u64 x, u64 y) {
    u64 word = x, z = 0;
    COMBINERS(OPERATION)
    return word;
}

#define LOAD_CASE(code, dtype, type) \
    case code: return to_word_##type(load_##dtype(((GLOBAL stored_##dtype*)data)[at]));
#define STORE_CASE(code, dtype, type) \
    case code: ((GLOBAL stored_##dtype*)data)[at] = store_##dtype(from_word_##type(word)); break;

FUNCTION u64 load_word(u32 dtype, GLOBAL u8* data, i64 at) {
    switch (dtype) { DTYPES(LOAD_CASE) }
    return 0;
}

FUNCTION void store_word(u32 dtype, GLOBAL u8* data, i64 at, u64 word) {
    switch (dtype) { DTYPES(STORE_CASE) }
}

// How far operand k's element with that row-major index lies from its first.
FUNCTION i64 seek(const GLOBAL i64* dimensions, u32 operands, u32 rank, u32 k, Index index) {
    i64 at = 0;
    for (u32 d = rank; d-- > 0;) {
        const GLOBAL i64* dimension = dimensions + d * (DIMENSION_FIELDS + operands);
        Index outer = d == 0 ? 0 : QUOTIENT(index, dimension[LENGTH], dimension[DIVISOR]);
        at += (i64)(index - outer * (Index)dimension[LENGTH]) * dimension[DIMENSION_FIELDS + k];
        index = outer;
    }
    return at;
}

#define DECLARE_REGION(k) Region region##k,
#define LIST_REGION(k) region##k,
#define EACH_TOTAL for (u32 o = begin; o < stop; o++)
#define TOTAL(o) code[2 * (instructions + o)]
#define IDENTITY(o) (u64)code[2 * (instructions + o) + 1]
#define COMBINE_TOTAL(o, a, b) combine(CODE(TOTAL(o)), a, b)
#define IS_WIDE_TOTAL(o) true
// Stores to the output of total `o`, at a row-major index in the first `rank` dimensions.
#define STORE(o, rank, index, word)                                              \
    {                                                                            \
        const u32 k = inputs + o - reductions;                                   \
        store_word(FIELD(TOTAL(o), DTYPE), locate(regions[k], offsets[k]),       \
                   seek(dimensions, operands, rank, k, index), word);            \
    }

KERNEL(opdock_interpret)(SLOTS(DECLARE_REGION) TENSOR(partials), TABLE_PARAMETER) {
    SHARED u64 words[BLOCK];
    Region regions[SLOT_COUNT] = {SLOTS(LIST_REGION)};
    u64 registers[REGISTER_COUNT], totals[TOTAL_COUNT], lane_totals[TOTAL_COUNT];

    const GLOBAL i64* table = TABLE;
    const GLOBAL i64* header = table + HEADER_WORDS + table[GROUP_COUNT] * table[RECORD_WORDS];
    const GLOBAL i64* code = header + CODE_HEADER_WORDS;
    const u32 width = (u32)header[PACK_WIDTH], instructions = (u32)header[INSTRUCTIONS];
    const u32 inputs = (u32)header[INPUTS], outputs = (u32)header[OUTPUTS];
    const u32 operands = inputs + outputs, reductions = (u32)header[REDUCTIONS];
    const u32 total_count = reductions + outputs;

    const GLOBAL i64* record = find_record(table);
    const GLOBAL i64* offsets = record + RECORD_FIELDS;
    const GLOBAL i64* dimensions = offsets + operands + header[SCALARS];
    const u32 rank = (u32)record[RANK];
    const Index columns = (Index)record[COLUMNS], row_packs = (columns + width - 1) / width;
    const Index rows = (Index)record[PACKS] / row_packs;
    const Share share = find_share(record);
    const Team team = share.team;

    // Each turn is one pass over a result's elements, for the totals from `begin` to `stop`.
    Index first = share.first_result;
    u32 begin = 0;
    do {
        const Index result = first + team.index;
        const bool live = result < share.end_result;
        const Index end = live ? share.end_pack : 0;
        u32 stop = begin + 1;
        while (stop < total_count && FIELD(TOTAL(stop), PASS) == FIELD(TOTAL(begin), PASS)) stop++;
        for (u32 o = begin; o < total_count; o++) totals[o] = IDENTITY(o);
        if (table[FINISHING]) {
            for (Index pack = share.first_pack; pack < end; pack += team.lanes)
                EACH_TOTAL totals[o] = COMBINE_TOTAL(o, totals[o], EARLIER_PARTIAL(pack, outputs));
        } else for (u32 j = 0; j < width; j++) {
            EACH_TOTAL lane_totals[o] = IDENTITY(o);
            for (Index pack = share.first_pack; pack < end; pack += team.lanes) {
                const Index row = QUOTIENT(pack, row_packs, record[ROW_DIVISOR]);
                const Index column = (pack - row * row_packs) * width + j;
                if (column >= columns) continue;
                const Index element = (result * rows + row) * columns + column;
                for (u32 n = 0; n < instructions; n++) {
                    const i64 word = code[2 * n];
                    u64 value = (u64)code[2 * n + 1];
                    if (CODE(word) >= FIRST_OPERATION) {
                        value = operate(CODE(word), registers[FIELD(word, 1)],
                                        registers[FIELD(word, 2)], registers[FIELD(word, 3)]);
                    } else if (CODE(word) == READ_SCALAR) {
                        value = (u64)offsets[operands + value];
                    } else if (CODE(word) == READ_TOTAL) {
                        value = totals[value];
                    } else if (CODE(word) != READ_CONSTANT) {
                        const u32 k = (u32)value;
                        const i64 at = seek(dimensions, operands, rank, k, element);
                        value = CODE(word) == READ_POSITION
                                    ? (u64)(offsets[k] + at)
                                    : load_word(FIELD(word, 1), locate(regions[k], offsets[k]), at);
                    }
                    registers[FIELD(word, 0)] = value;
                }
                EACH_TOTAL {
                    const u64 value = registers[FIELD(TOTAL(o), REGISTER)];
                    if (FIELD(TOTAL(o), IS_WALKED)) STORE(o, rank, element, value)
                    else if (CODE(TOTAL(o)) == 0) totals[o] = value;
                    else lane_totals[o] = COMBINE_TOTAL(o, lane_totals[o], value);
                }
            }
            EACH_TOTAL totals[o] = COMBINE_TOTAL(o, totals[o], lane_totals[o]);
        }
        REDUCE_TEAM(team, begin, stop)
        if (live && team.lane == 0 && stop == total_count) EACH_TOTAL {
            if (share.segments > 1) OWN_PARTIAL(share, outputs) = totals[o];
            else if (!FIELD(TOTAL(o), IS_WALKED)) STORE(o, (u32)record[KEPT_RANK], result, totals[o])
        }
        first += stop == total_count ? team.count : 0;
        begin = stop == total_count ? 0 : stop;
    } while (first < share.end_result);
}
