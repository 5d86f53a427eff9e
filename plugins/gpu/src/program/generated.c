// The frame of a compiled program, for any rank, shape and number of groups. `generate.rs` defines
// PROLOGUE and BODY, and these lists of the operands, where k numbers the inputs and then outputs:
//
//   BUFFERS(X)  X(k, dtype)               those in memory
//   MOVING(X)   X(k, index type, step)    those that differ from element to element
//   STAGED(X)   X(k, dtype)               inputs among both that `transpose.c` stages
//   DIRECT(X)   X(k, dtype)               the other inputs among both
//   STORED(X)   X(k, dtype, type, value)  outputs
//
// A thread takes a pack of WIDTH neighbouring elements at a time. If WIDTH is above 1, each tensor
// steps by 0 or 1 along the last dimension, and its packs are aligned to PACK_ALIGNMENT elements.

#define LOADED(X) STAGED(X) DIRECT(X)
#define EACH_LANE UNROLL for (u32 j = 0; j < WIDTH; j++)

#define DECLARE_PACK(k, dtype)                                         \
    typedef struct ALIGNED(PACK_ALIGNMENT * sizeof(stored_##dtype)) {  \
        stored_##dtype lane[WIDTH];                                    \
    } Pack##k;
BUFFERS(DECLARE_PACK)

// What PROLOGUE and BODY read.
#define SCALAR(n, type) from_word_##type(offsets[OPERAND_COUNT + n])
#define UNIFORM(k, dtype) load_##dtype(*data##k)
#define ELEMENT(k, dtype) load_##dtype(pack##k.lane[j])
#define POSITION(k) (offsets[k] + at##k + (i64)j * step##k)

#define DIMENSION(d) (dimensions + (d) * (DIMENSION_FIELDS + OPERAND_COUNT))
#define EXTENT(d) ((Index)DIMENSION(d)[LENGTH])
#define STRIDE(d, k) DIMENSION(d)[DIMENSION_FIELDS + k]
#define LAST_STRIDE(k) STRIDE(rank - 1, k)

#define DECLARE_REGION(k, dtype) Region region##k,
#define DECLARE_DATA(k, dtype) \
    GLOBAL stored_##dtype* data##k = (GLOBAL stored_##dtype*)locate(region##k, offsets[k]);
#define DECLARE_STEP(k, type, by) \
    const type step##k = (type)by, down##k = rank > 1 ? (type)STRIDE(rank - 2, k) : 0;
#define DECLARE_ORIGIN(k, type, by) type origin##k = 0;
#define DECLARE_AT(k, type, by) type at##k = origin##k;
#define MOVE_ORIGIN(k, type, by) origin##k += (type)coordinate * (type)STRIDE(d, k);
#define MOVE_AT(k, type, by) at##k += (type)coordinate * (type)STRIDE(d, k);
#define MOVE_TO_ROW(k, type, by) at##k += (type)row * down##k;
#define MOVE_TO_COLUMN(k, type, by) at##k += (type)column * step##k;

// Moves every operand to the element with that row-major index in dimensions `first` to `end`.
#define SEEK(index, first, end, move)                                                    \
    for (Index d = end, rest = index; d-- > first;) {                                    \
        Index outer = d == first ? 0 : QUOTIENT(rest, EXTENT(d), DIMENSION(d)[DIVISOR]); \
        Index coordinate = rest - outer * EXTENT(d);                                     \
        MOVING(move)                                                                     \
        rest = outer;                                                                    \
    }

#define DECLARE_LANES(k, dtype) Pack##k pack##k;
#define LOAD_WHOLE(k, dtype)                                              \
    if (WIDTH == 1 || step##k != 0) pack##k = *(GLOBAL Pack##k*)(data##k + at##k); \
    else EACH_LANE pack##k.lane[j] = data##k[at##k];
// Lanes past the end of a row repeat its last element, so that one BODY serves all. Without
// `volatile`, LLVM merges these with the whole pack's, and then moves every pack lane by lane.
#define LANES(k, dtype) ((volatile GLOBAL stored_##dtype*)data##k + at##k)
#define LOAD_PART(k, dtype) EACH_LANE pack##k.lane[j] = LANES(k, dtype)[LESSER(j, filled - 1) * step##k];

// Finds pack number `pack` in each operand. `filled` of its lanes are real.
#define FIND_PACK                                                                 \
    Index column = pack;                                                          \
    MOVING(DECLARE_AT)                                                            \
    if (rank - kept_rank > 1) {                                                   \
        const Index row = QUOTIENT(pack, row_packs, row_divisor);                 \
        column -= row * row_packs;                                                \
        if (rank - kept_rank == 2) { MOVING(MOVE_TO_ROW) }                        \
        else SEEK(row, kept_rank, rank - 1, MOVE_AT)                              \
    }                                                                             \
    column *= WIDTH;                                                              \
    MOVING(MOVE_TO_COLUMN)                                                        \
    const u32 filled = WIDTH == 1 ? 1 : (u32)LESSER(columns - column, WIDTH);

#define LOAD_PACKS        \
    LOADED(DECLARE_LANES) \
    if (filled == WIDTH) { LOADED(LOAD_WHOLE) } else { LOADED(LOAD_PART) }

#define DECLARE_RESULT(k, dtype, type, value) Pack##k pack##k;
#define KEEP(k, dtype, type, value) pack##k.lane[j] = store_##dtype(value);
#define STORE_WHOLE(k, dtype, type, value) *(GLOBAL Pack##k*)(data##k + at##k) = pack##k;
#define STORE_LANE(k, dtype, type, value) LANES(k, dtype)[j] = pack##k.lane[j];
#define COMPUTE_AND_STORE                                \
    STORED(DECLARE_RESULT)                               \
    EACH_LANE { BODY STORED(KEEP) }                      \
    if (filled == WIDTH) { STORED(STORE_WHOLE) }         \
    else EACH_LANE if (j < filled) { STORED(STORE_LANE) }

#define PARAMETERS BUFFERS(DECLARE_REGION) TENSOR(partials), TABLE_PARAMETER
#define READ_RECORD                                                               \
    const GLOBAL i64* record = find_record(TABLE);                                \
    const GLOBAL i64* offsets = record + RECORD_FIELDS;                           \
    const GLOBAL i64* dimensions = offsets + OPERAND_COUNT + SCALAR_COUNT;        \
    const u32 rank = (u32)record[RANK], kept_rank = (u32)record[KEPT_RANK];       \
    const Index columns = (Index)record[COLUMNS];                                 \
    const Index row_packs = (columns + WIDTH - 1) / WIDTH;                        \
    const i64 row_divisor = record[ROW_DIVISOR];                                  \
    BUFFERS(DECLARE_DATA)                                                         \
    MOVING(DECLARE_STEP)

// What a team knows of its result in the round that starts at `first`. Idle teams walk no pack.
#define BEGIN_RESULT                             \
    const Index result = first + team.index;     \
    const bool live = result < share.end_result; \
    const Index end = live ? share.end_pack : 0; \
    MOVING(DECLARE_ORIGIN)                       \
    SEEK(result, 0, kept_rank, MOVE_ORIGIN)      \
    u64 totals[TOTAL_COUNT] = {TOTALS(IDENTITY_WORD)};
