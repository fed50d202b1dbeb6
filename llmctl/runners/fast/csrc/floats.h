/* Float arithmetic, written once. The including file defines `vec` (16 floats), its v_ operations, and GROUP: how
   many tokens' sums fit in its registers. */
#include <math.h>

#include "scalar.h"

/* How many bytes ahead weights are prefetched. The hardware's own prefetching stops at each page's end. Weights are
   fetched into the L2 cache, which can wait for more lines at once than L1, and so keeps memory busy while a few
   tokens' arithmetic goes on. */
enum { WEIGHTS_AHEAD = 8192 };

/* So few tokens mostly wait for memory. They read two tiles side by side, and prefetch less far ahead in each. */
enum { FEW_TOKENS = 2, FEW_BF16_TOKENS = 4, PANEL_AHEAD = 1024 };

/* Loads up to TILE floats. If `count` is less, the other lanes are zero. */
INLINE vec v_load_some(const float *x, size_t count) {
    if (count >= TILE) return v_load(x);
    float padded[TILE] = {0};
    memcpy(padded, x, count * sizeof *x);
    return v_load(padded);
}

INLINE void v_store_some(float *x, vec v, size_t count) {
    if (count >= TILE) {
        v_store(x, v);
        return;
    }
    float padded[TILE];
    v_store(padded, v);
    memcpy(x, padded, count * sizeof *x);
}

INLINE float v_sum(vec v) {
    float lanes[TILE];
    v_store(lanes, v);
    for (int half = TILE / 2; half; half /= 2)
        for (int i = 0; i < half; i++) lanes[i] += lanes[i + half];
    return lanes[0];
}

/* Returns e^x, as 2^n e^r with |r| <= ln(2) / 2. Clamping keeps results clear of the slow subnormal range. Nothing here
   is fused, so that every instruction set gives the same bits. */
INLINE vec v_exp(vec x) {
    static const float series[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1, 1};
    x = v_min(v_splat(60), v_max(v_splat(-60), x));
    vec rounded = v_add(v_mul(x, v_splat(1.44269504f)), v_splat(ROUNDER + 127));
    vec n = v_add(rounded, v_splat(-(ROUNDER + 127)));
    vec r = v_add(v_add(x, v_mul(n, v_splat(-0.693359375f))), v_mul(n, v_splat(2.12194440e-4f)));
    vec sum = v_splat(1.0f / 720);
    for (int i = 0; i < 6; i++) sum = v_add(v_mul(sum, r), v_splat(series[i]));
    return v_mul(sum, v_bits_to_exponent(rounded));
}

INLINE vec v_one_plus_exp(vec x, float factor) { return v_add(v_splat(1), v_exp(v_mul(x, v_splat(factor)))); }
INLINE vec v_sigmoid(vec x) { return v_div(v_splat(1), v_one_plus_exp(x, -1)); }

/* Returns SiLU or GELU of x. GELU's tanh approximation is x * sigmoid(sqrt(8 / pi) * (x + 0.044715 x^3)). */
INLINE vec v_activate(vec x, activation kind) {
    if (kind == SILU) return v_div(x, v_one_plus_exp(x, -1));
    vec cubic = v_mul(x, v_add(v_splat(1), v_mul(v_mul(x, x), v_splat(0.044715f))));
    return v_div(x, v_one_plus_exp(cubic, -1.59576912f));
}

/* out = activation(gates) * x. Either input may be out. */
static ISA void gate(float *out, const float *gates, const float *x, size_t size, activation kind) {
    for (size_t i = 0; i < size; i += TILE)
        v_store_some(out + i, v_mul(v_activate(v_load_some(gates + i, size - i), kind), v_load_some(x + i, size - i)), size - i);
}

INLINE float sum_of_squares(const float *x, size_t size) {
    vec squares = v_splat(0);
    for (size_t i = 0; i < size; i += TILE) {
        vec v = v_load_some(x + i, size - i);
        squares = v_add(squares, v_mul(v, v));
    }
    return v_sum(squares);
}

static ISA float rms_scale(const float *x, size_t size, float eps) { return 1 / sqrtf(sum_of_squares(x, size) / (float)size + eps); }

static ISA void rms_norm(float *out, const float *x, const float *weight, size_t size, float eps) {
    float scale = rms_scale(x, size, eps);
    for (size_t i = 0; i < size; i++) out[i] = x[i] * scale * weight[i];
}

/* The product of one F32 or F16 tile: sums[t][0..TILE) += the tile's columns times x[t]. */
typedef struct {
    const uint8_t *tile;
    size_t columns;
    const float *x;
    size_t x_stride;
    float *sums;
    size_t sums_stride;
} product;

INLINE void float_group(const product *p, const format type, size_t first, const int count) {
    const float *x = p->x + first * p->x_stride;
    float *out = p->sums + first * p->sums_stride;
    const uint8_t *column = p->tile;
    vec sums[GROUP];
    for (int t = 0; t < count; t++) sums[t] = v_load(out + t * p->sums_stride);
    for (size_t k = 0; k < p->columns; k++, column += TILE * float_bytes(type)) {
        vec w = type == F32 ? v_load((const float *)column) : v_load_f16(column);
        prefetch_far((uintptr_t)column + WEIGHTS_AHEAD);
        for (int t = 0; t < count; t++) sums[t] = v_fma(w, v_splat(x[t * p->x_stride + k]), sums[t]);
    }
    for (int t = 0; t < count; t++) v_store(out + t * p->sums_stride, sums[t]);
}

/* Type and count are constants in each call, so each gets a loop of its own with its sums in registers. */
INLINE void float_groups(const product *p, const format type, size_t tokens) {
    size_t t = 0;
    for (; t + GROUP <= tokens; t += GROUP) float_group(p, type, t, GROUP);
    if (GROUP > 4 && t + 4 <= tokens) float_group(p, type, t, 4), t += 4;
    if (tokens - t == 3) float_group(p, type, t, 3);
    if (tokens - t == 2) float_group(p, type, t, 2);
    if (tokens - t == 1) float_group(p, type, t, 1);
}

static ISA void float_tile(product p, format type, size_t tokens) {
    if (type == F32) float_groups(&p, F32, tokens);
    else float_groups(&p, F16, tokens);
}
