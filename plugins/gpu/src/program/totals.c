// The running totals of a compiled program, which TOTALS(X) lists as X(n, type, value). The
// interpreter combines in the same order: each lane of a pack over the thread's packs, then the
// lanes, then the team.

#define COMBINE_CASE(n, type, value) \
    if (o == n) return to_word_##type(COMBINE##n(from_word_##type(a), from_word_##type(b)));
#define WIDTH_CASE(n, type, value) if (o == n) return sizeof(type) == 8;

FUNCTION u64 COMBINE_TOTAL(u32 o, u64 a, u64 b) {
    TOTALS(COMBINE_CASE)
    return 0;
}

FUNCTION bool IS_WIDE_TOTAL(u32 o) {
    TOTALS(WIDTH_CASE)
    return false;
}

#define IDENTITY_WORD(n, type, value) to_word_##type(IDENTITY##n),
#define DECLARE_SUMS(n, type, value) \
    type sums##n[WIDTH];             \
    EACH_LANE sums##n[j] = IDENTITY##n;
#define ADD_VALUE(n, type, value) sums##n[j] = j < filled ? COMBINE##n(sums##n[j], value) : sums##n[j];
#define ADD_LANE(n, type, value) totals[n] = COMBINE_TOTAL(n, totals[n], to_word_##type(sums##n[j]));
