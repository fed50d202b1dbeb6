/* A block of one token's activations, rounded to int8 with a scale for each half. */
#include "scalar.h"

typedef struct {
    int8_t values[BLOCK];
    float scales[2];
} qblock;

INLINE void quantise(const float *x, qblock *q, size_t tokens) {
    (void)tokens;
    for (int half = 0; half < 2; half++) q->scales[half] = quantise_half(x + half * 32, q->values + half * 32);
}
