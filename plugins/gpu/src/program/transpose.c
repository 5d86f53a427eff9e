// A compiled map, some of whose inputs are dense down the last dimension but one. STAGED(X) lists
// those, and DIRECT(X) the others. A block takes a square of the last two dimensions. It reads the
// staged inputs down the columns, into shared memory, and then works along the rows.

// The padding spreads a column over the banks of shared memory.
#define DECLARE_SQUARE(k, dtype) SHARED stored_##dtype square##k[SQUARE][SQUARE + 1];
#define STAGE(k, dtype) square##k[x][y] = data##k[at##k];
#define UNSTAGE(k, dtype) pack##k.lane[0] = square##k[x][y];

#define FIND_ELEMENT                               \
    const Index row = top + y, column = left + x;  \
    if (row >= rows || column >= columns) continue; \
    MOVING(DECLARE_AT) MOVING(MOVE_TO_ROW) MOVING(MOVE_TO_COLUMN)

KERNEL(ENTRY)(PARAMETERS) {
    STAGED(DECLARE_SQUARE)
    READ_RECORD
    const Index rows = EXTENT(rank - 2);
    const u32 across = (u32)((columns + SQUARE - 1) / SQUARE), down = (u32)((rows + SQUARE - 1) / SQUARE);
    const u32 block = BLOCK_INDEX - (u32)record[FIRST_BLOCK], filled = 1;
    const Index left = (Index)(block % across) * SQUARE, top = (Index)(block / across % down) * SQUARE;

    PROLOGUE
    MOVING(DECLARE_ORIGIN)
    SEEK(block / across / down, 0, rank - 2, MOVE_ORIGIN)
    for (u32 slot = THREAD; slot < SQUARE * SQUARE; slot += BLOCK) {
        const u32 x = slot / SQUARE, y = slot % SQUARE;
        FIND_ELEMENT
        STAGED(STAGE)
    }
    SYNC();
    for (u32 slot = THREAD; slot < SQUARE * SQUARE; slot += BLOCK) {
        const u32 x = slot % SQUARE, y = slot / SQUARE;
        FIND_ELEMENT
        LOADED(DECLARE_LANES)
        STAGED(UNSTAGE)
        DIRECT(LOAD_WHOLE)
        COMPUTE_AND_STORE
    }
}
