// Three kernels, of which PART chooses one. No two blocks add to the same gradient, so it is the same
// every time. `expected` holds dot(grad_output, output) for each query.

#define PARAMETERS                                                                                \
    TENSOR(query), TENSOR(key), TENSOR(value), TENSOR(mask), TENSOR(output), TENSOR(logsumexp),   \
    TENSOR(grad_output), TENSOR(expected), TENSOR(grad_query), TENSOR(grad_key), TENSOR(grad_value), \
    STRIDES(query), STRIDES(key), STRIDES(value), STRIDES(mask), STRIDES(output), STRIDES(logsumexp), \
    STRIDES(grad_output), STRIDES(expected), STRIDES(grad_query), STRIDES(grad_key),              \
    STRIDES(grad_value), PROBLEM, i64 wants_key, i64 wants_value

// Turns `scores` into the weights after dropout, and `gradients` into those of the scores.
#define DIFFERENTIATE(q, k)                                                                   \
    EACH_ROW EACH_COLUMN {                                                                    \
        T kept = 0, gradient = 0;                                                             \
        if (SEES(q, k)) {                                                                     \
            const T weight = exp(SCORE(scores[i][j], q, k) - AT(T, logsumexp, head, q, 0));   \
            const T factor = DROPOUT(q, k);                                                   \
            kept = weight * factor;                                                           \
            gradient = weight * (factor * gradients[i][j] - AT(T, expected, head, q, 0));     \
        }                                                                                     \
        scores[i][j] = kept, gradients[i][j] = gradient;                                      \
    }
#define SHARE(values) EACH_ROW EACH_COLUMN weights[OWN_COLUMN][OWN_ROW] = values[i][j];

#if PART == 0
KERNEL(opdock_attention_expected)(PARAMETERS) {
    FIND_QUERIES
    for (Index q = first_query + THREAD; q < first_query + query_count; q += BLOCK) {
        T sum = 0;
        for (Index feature = 0; feature < (Index)value_features; feature++)
            sum = fma(LOAD(AT(STORED, grad_output, head, q, feature)),
                      LOAD(AT(STORED, output, head, q, feature)), sum);
        AT(T, expected, head, q, 0) = sum;
    }
}
#elif PART == 1
KERNEL(opdock_attention_queries)(PARAMETERS) {
    DECLARE_SHARED
    FIND_QUERIES
    DECLARE_TOTALS(totals)
    for (Index first_key = 0; first_key < end_key; first_key += TILE) {
        const u32 key_count = (u32)LESSER(end_key - first_key, TILE);
        DOTS(scores, query, head, first_query, query_count, key, key_head, first_key, key_count, features)
        DOTS(gradients, grad_output, head, first_query, query_count, value, key_head, first_key,
             key_count, value_features)
        DIFFERENTIATE(first_query + OWN_ROW, first_key + OWN_COLUMN)
        SHARE(gradients)
        ACCUMULATE(totals, query_count, key, key_head, first_key, key_count, features)
    }
    STORE_TOTALS(grad_query, head, first_query, query_count, features, totals[c][i][j] * SCALE)
}
#else
// Here the rows of a square are keys, and a block walks the queries of all their heads.
KERNEL(opdock_attention_keys)(PARAMETERS) {
    DECLARE_SHARED
    const u32 squares = (u32)((keys + TILE - 1) / TILE), key_heads = (u32)(heads / group);
    const Index batch = BLOCK_INDEX / squares / key_heads, key_head = BLOCK_INDEX / squares % key_heads;
    const Index first_key = (Index)(BLOCK_INDEX % squares) * TILE;
    const u32 key_count = (u32)LESSER((Index)keys - first_key, TILE);
    DECLARE_TOTALS(key_totals)
    DECLARE_TOTALS(value_totals)
    for (Index first_query = is_causal ? first_key : 0; first_query < (Index)queries; first_query += TILE)
        for (Index head = key_head * (Index)group; head < (key_head + 1) * (Index)group; head++) {
            const u32 query_count = (u32)LESSER((Index)queries - first_query, TILE);
            DOTS(scores, key, key_head, first_key, key_count, query, head, first_query, query_count, features)
            DOTS(gradients, value, key_head, first_key, key_count, grad_output, head, first_query,
                 query_count, value_features)
            DIFFERENTIATE(first_query + OWN_COLUMN, first_key + OWN_ROW)
            SHARE(scores)
            ACCUMULATE(value_totals, key_count, grad_output, head, first_query, query_count, value_features)
            SHARE(gradients)
            ACCUMULATE(key_totals, key_count, query, head, first_query, query_count, features)
        }
    if (wants_key) STORE_TOTALS(grad_key, key_head, first_key, key_count, features, key_totals[c][i][j] * SCALE)
    if (wants_value) STORE_TOTALS(grad_value, key_head, first_key, key_count, value_features, value_totals[c][i][j])
}
#endif
