// A product whose `left` is one row. A team sums each result, and so `right` is read only once. If
// WIDTH is above 1, both factors are dense along the sum, and aligned to PACK_ALIGNMENT elements.

typedef struct ALIGNED(PACK_ALIGNMENT * sizeof(STORED)) {
    STORED lane[WIDTH];
} Pack;

#define EACH_LANE UNROLL for (u32 j = 0; j < WIDTH; j++)
#define VALUE(word) JOIN(from_word_, T)(word)
#define COMBINE_TOTAL(o, a, b) JOIN(to_word_, T)(VALUE(a) + VALUE(b))
#define IS_WIDE_TOTAL(o) (sizeof(T) == 8)
#define LEFT(k) AT(STORED, left, batch, 0, k)
#define RIGHT(k) AT(STORED, right, batch, k, column)

KERNEL(opdock_matvec)(PRODUCT_PARAMETERS, i64 results, i64 lanes, i64 contiguous) {
    SHARED u64 words[BLOCK];
    const Team team = join_team((u32)lanes, contiguous != 0);
    const Index result = (Index)BLOCK_INDEX * team.count + team.index;
    const Index batch = result / (Index)columns, column = result - batch * (Index)columns;
    const bool live = result < (Index)results;
    const Index end = live ? (Index)inner : 0, whole = end / WIDTH * WIDTH;

    T sums[WIDTH], sum = 0;
    EACH_LANE sums[j] = 0;
    for (Index k = team.lane * WIDTH; k < whole; k += team.lanes * WIDTH) {
        const Pack a = *(GLOBAL Pack*)&LEFT(k), b = *(GLOBAL Pack*)&RIGHT(k);
        EACH_LANE sums[j] = MULTIPLY_ADD(LOAD(a.lane[j]), LOAD(b.lane[j]), sums[j]);
    }
    for (Index k = whole + team.lane; k < end; k += team.lanes)
        sum = MULTIPLY_ADD(LOAD(LEFT(k)), LOAD(RIGHT(k)), sum);
    EACH_LANE sum += sums[j];

    u64 totals[1] = {JOIN(to_word_, T)(sum)};
    REDUCE_TEAM(team, 0, 1)
    if (live && team.lane == 0) FINISH(VALUE(totals[0]), batch, 0, column)
}
