// A compiled program that reduces. Each output has a total, in the same order.

#define OUTPUT(k) (k - (OPERAND_COUNT - TOTAL_COUNT))
#define EACH_TOTAL UNROLL for (u32 o = 0; o < TOTAL_COUNT; o++)
#define STORE_TOTAL(k, dtype, type, value) \
    data##k[origin##k] = store_##dtype(from_word_##type(totals[OUTPUT(k)]));

KERNEL(ENTRY)(PARAMETERS) {
    SHARED u64 words[BLOCK];
    READ_RECORD
    const Share share = find_share(record);
    const Team team = share.team;

    PROLOGUE
    Index first = share.first_result;
    do {
        BEGIN_RESULT
        if (TABLE[FINISHING]) {
            for (Index pack = share.first_pack; pack < end; pack += team.lanes)
                EACH_TOTAL totals[o] = COMBINE_TOTAL(o, totals[o], EARLIER_PARTIAL(pack, TOTAL_COUNT));
        } else {
            TOTALS(DECLARE_SUMS)
            for (Index pack = share.first_pack; pack < end; pack += team.lanes) {
                FIND_PACK
                LOAD_PACKS
                EACH_LANE {
                    BODY
                    TOTALS(ADD_VALUE)
                }
            }
            EACH_LANE { TOTALS(ADD_LANE) }
        }
        REDUCE_TEAM(team, 0, TOTAL_COUNT)
        if (live && team.lane == 0) {
            if (share.segments > 1) EACH_TOTAL OWN_PARTIAL(share, TOTAL_COUNT) = totals[o];
            else { STORED(STORE_TOTAL) }
        }
        first += team.count;
    } while (first < share.end_result);
}
