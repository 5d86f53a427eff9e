// out[o, m, i] = source[o, index[o, m, i], i], or zero. T is any type of the elements' size.

KERNEL(opdock_gather)(TENSOR(source), TENSOR(index), TENSOR(out), STRIDES(source), STRIDES(index),
                      STRIDES(out), i64 extent, i64 middle, i64 inner, DIVISORS, i64 count, i64 span) {
    FOR_EACH_ITEM(item, count, span) {
        COORDINATES(item, middle, inner, o, m, i)
        const u64 n = AT(u64, index, o, m, i);
        ELEMENTS(T, out)[item] = n < (u64)extent ? AT(T, source, o, (Index)n, i) : (T)0;
    }
}
