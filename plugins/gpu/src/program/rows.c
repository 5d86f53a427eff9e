// A compiled row program. A team has a row, and makes one pass over it for each round of reductions
// and a last one to store. PASSES has all but the last, each a PASS between the row's own values.
// ROW_STORED(X) lists the outputs that have one element for each row.

#define OWN_PACK (share.first_pack + h * team.lanes)

#if HELD
// A thread has at most HELD packs of the row, and keeps them in registers.
#define DECLARE_HELD(k, dtype) Pack##k held##k[HELD];
#define HOLD(k, dtype) held##k[h] = pack##k;
#define RECALL(k, dtype) const Pack##k pack##k = held##k[h];
#define FOR_EACH_PACK UNROLL for (u32 h = 0; h < HELD; h++) if (OWN_PACK < end)
#define FETCH_PACKS LOADED(RECALL)
#else
#define FOR_EACH_PACK for (Index h = 0; OWN_PACK < end; h++)
#define FETCH_PACKS LOAD_PACKS
#endif

// Computes `totals[first]` to `totals[last - 1]`, which `list` lists, from the values of `body`.
#define PASS(list, body, first, last)    \
    {                                    \
        list(DECLARE_SUMS)               \
        FOR_EACH_PACK {                  \
            const Index pack = OWN_PACK; \
            FIND_PACK                    \
            FETCH_PACKS                  \
            EACH_LANE {                  \
                body                     \
                list(ADD_VALUE)          \
            }                            \
        }                                \
        EACH_LANE { list(ADD_LANE) }     \
    }                                    \
    REDUCE_TEAM(team, first, last)

#define ROW(k, dtype) load_##dtype(live ? data##k[origin##k] : (stored_##dtype)0)
#define STORE_ROW(k, dtype, type, value) data##k[origin##k] = store_##dtype(value);

KERNEL(ENTRY)(PARAMETERS) {
    SHARED u64 words[BLOCK];
    READ_RECORD
    const Share share = find_share(record);
    const Team team = share.team;

    PROLOGUE
    Index first = share.first_result;
    do {
        BEGIN_RESULT
#if HELD
        LOADED(DECLARE_HELD)
        FOR_EACH_PACK {
            const Index pack = OWN_PACK;
            FIND_PACK
            LOAD_PACKS
            LOADED(HOLD)
        }
#endif
        PASSES
        FOR_EACH_PACK {
            const Index pack = OWN_PACK;
            FIND_PACK
            FETCH_PACKS
            COMPUTE_AND_STORE
        }
#if STORES_ROWS
        // The output may be an input that another lane is still reading.
        SYNC();
        if (live && team.lane == 0) { ROW_STORED(STORE_ROW) }
#endif
        first += team.count;
    } while (first < share.end_result);
}
