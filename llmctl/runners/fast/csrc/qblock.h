/* A block of one token's activations, rounded to int8 with a scale for each half. */
#include "scalar.h"

/* x86 multiplies unsigned bytes by signed ones, so there each weight has 128 added. Each half's sum begins at `starts`,
   which cancels that. */
typedef struct {
    int8_t values[BLOCK];
    float scales[2];
    int32_t starts[2];
} qblock;

INLINE void quantise(const float *x, int largest_weight, qblock *q) {
    (void)largest_weight; /* No weights make these sums overflow. */
    for (int half = 0; half < 2; half++) {
        int32_t total = 0;
        q->scales[half] = quantise_half(x + half * 32, q->values + half * 32);
        for (int i = 0; i < 32; i++) total += q->values[half * 32 + i];
        q->starts[half] = -128 * total;
    }
}
