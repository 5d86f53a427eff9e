// Products of TILE × TILE squares. A block stages DEPTH lines of each factor at a time in shared
// memory, and each of its SIDE × SIDE threads keeps OWN × OWN sums.

#define OWN (TILE / SIDE)
#define OWN_ROW (THREAD / SIDE + i * SIDE)
#define OWN_COLUMN (THREAD % SIDE + j * SIDE)
// Spreads a staged column over the banks of shared memory.
#define PADDING (BLOCK == 1 ? 0 : 1)

// A GPU keeps the sums in registers only if every loop over them is unrolled.
#if BLOCK == 1
#define UNROLL_ON_GPU
#else
#define UNROLL_ON_GPU UNROLL
#endif
#define EACH_ROW UNROLL_ON_GPU for (u32 i = 0; i < OWN; i++)
#define EACH_COLUMN UNROLL_ON_GPU for (u32 j = 0; j < OWN; j++)

// Fills staged[k][x] from `element`, and with zeros past `depth` and `x_count`. Neighbouring threads
// go along whichever of k and x is nearer in memory.
#define STAGE(staged, along_k, x_count, element)                        \
    for (u32 slot = THREAD; slot < DEPTH * TILE; slot += BLOCK) {       \
        const u32 k = along_k ? slot % DEPTH : slot / TILE;             \
        const u32 x = along_k ? slot / DEPTH : slot % TILE;             \
        staged[k][x] = k < depth && x < x_count ? LOAD(element) : (T)0; \
    }

// Adds the product of `lefts`, from its line `first` on, and `rights` to `height` rows of `sums`.
#if BLOCK == 1
// One row of sums fits a CPU's vector registers.
#define MULTIPLY(sums, lefts, first, height)                                      \
    for (u32 i = 0; i < height; i++) {                                            \
        T row[OWN];                                                               \
        UNROLL for (u32 j = 0; j < OWN; j++) row[j] = sums[i][j];                 \
        for (u32 k = 0; k < depth; k++)                                           \
            UNROLL for (u32 j = 0; j < OWN; j++)                                  \
                row[j] = MULTIPLY_ADD(lefts[first + k][i], rights[k][j], row[j]); \
        UNROLL for (u32 j = 0; j < OWN; j++) sums[i][j] = row[j];                 \
    }
#else
#define MULTIPLY(sums, lefts, first, height) \
    for (u32 k = 0; k < DEPTH; k++)          \
        EACH_ROW EACH_COLUMN sums[i][j] =    \
            MULTIPLY_ADD(lefts[first + k][OWN_ROW], rights[k][OWN_COLUMN], sums[i][j]);
#endif
