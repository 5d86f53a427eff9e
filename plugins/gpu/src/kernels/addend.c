// What a library leaves to do. Before its product, this copies the addend to `out`. After one that
// it wrote to `left`, contiguous and in T, this adds the addend and stores the result.

KERNEL(opdock_addend)(PRODUCT_PARAMETERS, i64 has_sums, DIVISORS, i64 count, i64 span) {
    FOR_EACH_ITEM(item, count, span) {
        COORDINATES(item, rows, columns, b, r, c)
        FINISH(has_sums ? ELEMENTS(T, left)[item] : (T)0, b, r, c)
    }
}
