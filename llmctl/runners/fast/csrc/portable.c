/* Plain C: the fallback, and what the vector kernels are tested against. */
#define SET portable
#define ISA
#include "qblock.h"

enum { GROUP = 4, BF16_GROUP = 4, PANEL_GROUP = 1 };

typedef struct {
    float lane[TILE];
} vec;

#define EACH_LANE(value)                             \
    vec r;                                           \
    for (int i = 0; i < TILE; i++) r.lane[i] = value; \
    return r

INLINE vec v_splat(float x) { EACH_LANE(x); }
INLINE vec v_load(const float *x) { EACH_LANE(x[i]); }
INLINE vec v_load_f16(const void *x) { EACH_LANE(from_half(((const uint16_t *)x)[i])); }
INLINE vec v_load_bf16(const void *x, int second) { EACH_LANE(float_of((uint32_t)((const uint16_t *)x)[i * 2 + second] << 16)); }
INLINE void v_store(float *x, vec v) { memcpy(x, &v, sizeof v); }
INLINE vec v_add(vec a, vec b) { EACH_LANE(a.lane[i] + b.lane[i]); }
INLINE vec v_mul(vec a, vec b) { EACH_LANE(a.lane[i] * b.lane[i]); }
INLINE vec v_div(vec a, vec b) { EACH_LANE(a.lane[i] / b.lane[i]); }
INLINE vec v_fma(vec a, vec b, vec c) { EACH_LANE(a.lane[i] * b.lane[i] + c.lane[i]); }
/* v_max and v_min keep a NaN in their second argument. */
INLINE vec v_max(vec a, vec b) { EACH_LANE(a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vec v_min(vec a, vec b) { EACH_LANE(a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]); }
INLINE vec v_bits_to_exponent(vec a) { EACH_LANE(float_of(bits_of(a.lane[i]) << 23)); }

INLINE void int_block(const uint8_t *w, format type, const int8_t *levels, vec scales, const qblock *x, size_t tokens,
                      float *sums) {
    for (int row = 0; row < TILE; row++) {
        int8_t weights[BLOCK];
        for (int k = 0; k < BLOCK; k++)
            weights[k] = type == INT8 ? (int8_t)w[(k / 4 * TILE + row) * 4 + k % 4]
                                      : levels[w[(k / 8 * TILE + row) * 4 + k % 4] >> (k & 4) & 15];
        for (size_t t = 0; t < tokens; t++) {
            int32_t low = 0, high = 0;
            for (int k = 0; k < 32; k++) low += weights[k] * x[t].values[k];
            for (int k = 32; k < BLOCK; k++) high += weights[k] * x[t].values[k];
            sums[t * TILE + row] += ((float)low * x[t].scales[0] + (float)high * x[t].scales[1]) * scales.lane[row];
        }
    }
}

enum { SHORT_TILES = 1, SHORT_GROUP = 2 };

typedef struct {
    uint32_t lane[TILE]; /* Unsigned, so that the sums of a spoilt input wrap around. */
} ivec;

typedef const int16_t *short_pairs;

INLINE ivec i_zero(void) { return (ivec){{0}}; }
INLINE vec i_to_floats(ivec a) { EACH_LANE((float)(int32_t)a.lane[i]); }
INLINE short_pairs load_pairs(const void *x) { return x; }

INLINE ivec i_dot(short_pairs w, const int16_t *x, ivec sums) {
    for (int i = 0; i < TILE; i++) sums.lane[i] += (uint32_t)(w[2 * i] * x[0]) + (uint32_t)(w[2 * i + 1] * x[1]);
    return sums;
}

INLINE void v_store_pairs(void *out, vec even, vec odd) {
    uint16_t pairs[TILE][2];
    for (int i = 0; i < TILE; i++) pairs[i][0] = (uint16_t)bits_of(even.lane[i]), pairs[i][1] = (uint16_t)bits_of(odd.lane[i]);
    memcpy(out, pairs, sizeof pairs);
}

#include "operations.h"
