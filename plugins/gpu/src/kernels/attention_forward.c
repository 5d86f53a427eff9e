// A block walks the keys for its queries. For each query it keeps the greatest score so far, and
// sums that are relative to it.

#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define PLUS(a, b) ((a) + (b))

// Combines `values[i]` over the threads that share a row.
#define COMBINE_ROWS(values, combine)                                                           \
    EACH_ROW weights[THREAD % SIDE][OWN_ROW] = values[i];                                       \
    SYNC();                                                                                     \
    EACH_ROW {                                                                                  \
        values[i] = weights[0][OWN_ROW];                                                        \
        for (u32 lane = 1; lane < SIDE; lane++) values[i] = combine(values[i], weights[lane][OWN_ROW]); \
    }                                                                                           \
    SYNC();

KERNEL(opdock_attention)(TENSOR(query), TENSOR(key), TENSOR(value), TENSOR(mask), TENSOR(output),
                         TENSOR(logsumexp), STRIDES(query), STRIDES(key), STRIDES(value),
                         STRIDES(mask), STRIDES(output), STRIDES(logsumexp), PROBLEM) {
    DECLARE_SHARED
    FIND_QUERIES
    DECLARE_TOTALS(totals)
    T peaks[OWN], masses[OWN];
    EACH_ROW peaks[i] = HIDDEN, masses[i] = 0;

    for (Index first_key = 0; first_key < end_key; first_key += TILE) {
        const u32 key_count = (u32)LESSER(end_key - first_key, TILE);
        DOTS(scores, query, head, first_query, query_count, key, key_head, first_key, key_count, features)
        T next_peaks[OWN];
        EACH_ROW {
            next_peaks[i] = peaks[i];
            EACH_COLUMN {
                const Index q = first_query + OWN_ROW, k = first_key + OWN_COLUMN;
                scores[i][j] = SEES(q, k) ? SCORE(scores[i][j], q, k) : HIDDEN;
                next_peaks[i] = GREATER(scores[i][j], next_peaks[i]);
            }
        }
        COMBINE_ROWS(next_peaks, GREATER)
        EACH_ROW {
            const T peak = next_peaks[i] == HIDDEN ? 0 : next_peaks[i], rescale = exp(peaks[i] - peak);
            peaks[i] = next_peaks[i];
            masses[i] *= rescale;
            EACH_CHUNK EACH_COLUMN totals[c][i][j] *= rescale;
            EACH_COLUMN {
                const T weight = exp(scores[i][j] - peak);
                masses[i] += weight;
                weights[OWN_COLUMN][OWN_ROW] = weight * DROPOUT(first_query + OWN_ROW, first_key + OWN_COLUMN);
            }
        }
        ACCUMULATE(totals, query_count, value, key_head, first_key, key_count, value_features)
    }

    COMBINE_ROWS(masses, PLUS)
    STORE_TOTALS(output, head, first_query, query_count, value_features,
                 masses[i] == 0 ? 0 : totals[c][i][j] / masses[i])
    EACH_ROW if (OWN_ROW < query_count && THREAD % SIDE == 0)
        AT(T, logsumexp, head, first_query + OWN_ROW, 0) = masses[i] == 0 ? 0 : peaks[i] + log(masses[i]);
}
