// Combines each source[o, m, i] into target[o, index[o, m, i], i]. Without COMBINE it replaces.

#define PARAMETERS                                                                          \
    TENSOR(target), TENSOR(index), TENSOR(source), STRIDES(target), STRIDES(index),         \
    STRIDES(source), i64 extent, i64 middle, i64 inner, DIVISORS, i64 owners, i64 count, i64 span

FUNCTION void update(GLOBAL T* slot, T value) {
#if !defined(COMBINE)
    *slot = value;
#elif ORDERED
    const T old = *slot;
    *slot = COMBINE(old, value);
#elif defined(NATIVE_ATOMIC)
    NATIVE_ATOMIC(slot, value);
#else
    // The first guess is zero: a wrong one fetches the slot, with no plain read to race with.
    for (Bits expected = 0;;) {
        const T old = JOIN(from_word_, T)(expected), combined = COMBINE(old, value);
        const Bits desired = (Bits)JOIN(to_word_, T)(combined);
        const Bits found = JOIN(compare_and_swap_, Bits)((GLOBAL Bits*)slot, expected, desired);
        if (found == expected) break;
        expected = found;
    }
#endif
}

#define SCATTER(o, m, i, is_own)           \
    const u64 n = AT(u64, index, o, m, i); \
    if (n < (u64)extent && is_own) update(&AT(T, target, o, (Index)n, i), AT(T, source, o, m, i));

#if ORDERED
// An item is up to STRIP neighbouring columns, and one in `owners` of the target's rows, which is a
// power of two. One thread makes every update of those, in order.
KERNEL(opdock_scatter)(PARAMETERS) {
    const Index strips = ((Index)inner + STRIP - 1) / STRIP, lines = (Index)count / (Index)owners;
    FOR_EACH_ITEM(item, count, span) {
        const Index owner = item / lines, line = item - owner * lines;
        const Index o = line / strips, first = (line - o * strips) * STRIP;
        const Index last = LESSER(first + STRIP, (Index)inner);
        for (Index m = 0; m < (Index)middle; m++)
            for (Index i = first; i < last; i++) { SCATTER(o, m, i, (n & (owners - 1)) == owner) }
    }
}
#else
KERNEL(opdock_scatter)(PARAMETERS) {
    FOR_EACH_ITEM(item, count, span) {
        COORDINATES(item, middle, inner, o, m, i)
        SCATTER(o, m, i, true)
    }
}
#endif
