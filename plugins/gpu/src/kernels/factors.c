// Factors of the dtype DTYPE, whose products are summed in T.

#define STORED JOIN(stored_, DTYPE)
#define LOAD(element) ((T)JOIN(load_, DTYPE)(element))
#define STORE(value) JOIN(store_, DTYPE)(value)

#if FLOATING
#define MULTIPLY_ADD(a, b, sum) fma(a, b, sum)
#else
#define MULTIPLY_ADD(a, b, sum) ((a) * (b) + (sum))
#endif
