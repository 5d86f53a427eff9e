// Threads that work on one line of data together.

// A block divides into `count` teams of `lanes` threads, each team with a line of data to itself.
typedef struct {
    u32 lanes, count;
    u32 index, lane;  // of this thread
    u32 gap;          // from one lane's thread to the next's
} Team;

// Neighbouring threads should read neighbouring elements: of one line if that is `contiguous`,
// else of neighbouring lines.
FUNCTION Team join_team(u32 lanes, bool contiguous) {
    Team team;
    team.lanes = BLOCK == 1 ? 1 : lanes;
    team.count = BLOCK / team.lanes;
    team.index = contiguous ? THREAD / team.lanes : THREAD % team.count;
    team.lane = contiguous ? THREAD % team.lanes : THREAD / team.count;
    team.gap = contiguous ? 1 : team.count;
    return team;
}

// Combines the totals of up to 16 threads that are `stride` apart, and multiplies `stride` by that.
#define COMBINE_IN_SHARED(team)                                                          \
    words[THREAD] = totals[o];                                                           \
    SYNC();                                                                              \
    const u32 reach = LESSER(team.gap * team.lanes, 16 * stride);                        \
    const u32 leader = THREAD & ~(reach - stride);                                       \
    totals[o] = words[leader];                                                           \
    for (u32 other = stride; other < reach; other += stride)                             \
        totals[o] = COMBINE_TOTAL(o, totals[o], words[leader + other]);                  \
    stride = reach;                                                                      \
    SYNC();

// REDUCE_TEAM combines each of a team's words `totals[first]` to `totals[end - 1]`, with
// COMBINE_TOTAL(o, a, b), in which `a` is from the earlier lanes. Every lane gets the same bits.
// IS_WIDE_TOTAL(o) says whether a word's upper half counts. All the block must come here, and it
// needs `SHARED u64 words[BLOCK]`.
#if BLOCK == 1
#define REDUCE_TEAM(team, first, end)
#elif defined(WARP)
#define REDUCE_TEAM(team, first, end)                                                     \
    UNROLL for (u32 o = first; o < end; o++) {                                            \
        u32 stride = team.gap;                                                            \
        for (; stride < LESSER(team.gap * team.lanes, WARP); stride *= 2) {               \
            u64 other = shuffle_xor_u32((u32)totals[o], stride);                          \
            if (IS_WIDE_TOTAL(o))                                                         \
                other |= (u64)shuffle_xor_u32((u32)(totals[o] >> 32), stride) << 32;      \
            const u64 own = totals[o];                                                    \
            const bool is_later = (THREAD & stride) != 0;                                 \
            totals[o] = COMBINE_TOTAL(o, is_later ? other : own, is_later ? own : other); \
        }                                                                                 \
        while (stride < team.gap * team.lanes) { COMBINE_IN_SHARED(team) }                \
    }
#else
// It is one loop, since a CPU's compiler takes far longer over nested ones with barriers.
#define REDUCE_TEAM(team, first, end)                                 \
    {                                                                 \
        u32 o = first, stride = team.gap;                             \
        do {                                                          \
            COMBINE_IN_SHARED(team)                                   \
            if (stride == team.gap * team.lanes) o++, stride = team.gap; \
        } while (o < end);                                            \
    }
#endif
