// Tensors of rank 3 with any strides.

#define STRIDES(name) i64 name##_stride0, i64 name##_stride1, i64 name##_stride2
#define AT(type, name, i0, i1, i2)                                                     \
    ELEMENTS(type, name)[(i0) * (Index)name##_stride0 + (i1) * (Index)name##_stride1 + \
                         (i2) * (Index)name##_stride2]

// Declares the coordinates of a row-major `item` in a shape that ends in `middle` and `inner`.
#define DIVISORS i64 middle_divisor, i64 inner_divisor
#define COORDINATES(item, middle, inner, o, m, i)                \
    const Index row = QUOTIENT(item, inner, inner_divisor);      \
    const Index i = item - row * (Index)inner;                   \
    const Index o = QUOTIENT(row, middle, middle_divisor), m = row - o * (Index)middle;
