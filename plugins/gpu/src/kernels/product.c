// What the kernels of `out = left × right + addend` share. All have the same parameters first.

// What `addend` and `out` hold.
enum { ABSENT, FACTORS_DTYPE, WIDER };

#define PRODUCT_PARAMETERS                                                                  \
    TENSOR(left), TENSOR(right), TENSOR(addend), TENSOR(out), STRIDES(left), STRIDES(right), \
    STRIDES(addend), STRIDES(out), i64 addend_kind, i64 out_kind, i64 rows, i64 inner, i64 columns

// Adds the addend to a finished sum, and rounds once.
#define FINISH(sum, b, r, c)                                                  \
    {                                                                         \
        T total = sum;                                                        \
        if (addend_kind == WIDER) total += AT(T, addend, b, r, c);            \
        else if (addend_kind != ABSENT) total += LOAD(AT(STORED, addend, b, r, c)); \
        if (out_kind == WIDER) AT(T, out, b, r, c) = total;                   \
        else AT(STORED, out, b, r, c) = STORE(total);                         \
    }
