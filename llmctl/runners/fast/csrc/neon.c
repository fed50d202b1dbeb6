/* 64-bit Arm with the dot-product extension. */
#include "kernels.h"
#if HAS_ARM
#include <arm_neon.h>
#define SET neon
#if defined(__ARM_FEATURE_DOTPROD)
#define ISA
#elif defined(__clang__)
#define ISA TARGET("dotprod")
#else
#define ISA TARGET("arch=armv8.2-a+dotprod")
#endif
#include "qblock.h"

enum { GROUP = 4, BF16_GROUP = 5, PANEL_GROUP = 2 };

typedef struct {
    float32x4_t part[4];
} vec;

#define EACH_PART(value)                          \
    vec r;                                        \
    for (int i = 0; i < 4; i++) r.part[i] = value; \
    return r

INLINE uint16x4_t load_halves(const void *x, int part) { return vld1_u16((const uint16_t *)x + part * 4); }

INLINE vec v_splat(float x) { EACH_PART(vdupq_n_f32(x)); }
INLINE vec v_load(const float *x) { EACH_PART(vld1q_f32(x + i * 4)); }
INLINE vec v_load_f16(const void *x) { EACH_PART(vcvt_f32_f16(vreinterpret_f16_u16(load_halves(x, i)))); }
INLINE vec v_load_bf16(const void *x, int second) {
    const uint32_t *pairs = x;
    EACH_PART(vreinterpretq_f32_u32(second ? vandq_u32(vld1q_u32(pairs + i * 4), vdupq_n_u32(0xffff0000))
                                           : vshlq_n_u32(vld1q_u32(pairs + i * 4), 16)));
}
INLINE void v_store(float *x, vec v) {
    for (int i = 0; i < 4; i++) vst1q_f32(x + i * 4, v.part[i]);
}
INLINE vec v_add(vec a, vec b) { EACH_PART(vaddq_f32(a.part[i], b.part[i])); }
INLINE vec v_mul(vec a, vec b) { EACH_PART(vmulq_f32(a.part[i], b.part[i])); }
INLINE vec v_div(vec a, vec b) { EACH_PART(vdivq_f32(a.part[i], b.part[i])); }
INLINE vec v_max(vec a, vec b) { EACH_PART(vmaxq_f32(a.part[i], b.part[i])); }
INLINE vec v_min(vec a, vec b) { EACH_PART(vminq_f32(a.part[i], b.part[i])); }
INLINE vec v_fma(vec a, vec b, vec c) { EACH_PART(vfmaq_f32(c.part[i], a.part[i], b.part[i])); }
INLINE vec v_bits_to_exponent(vec a) { EACH_PART(vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.part[i]), 23))); }

/* Returns dots + the products of four rows with 16 columns of x. */
INLINE int32x4_t dot_16(int32x4_t dots, const int8x16_t *quads, const int8_t *x) {
    int8x16_t values = vld1q_s8(x);
    dots = vdotq_laneq_s32(vdotq_laneq_s32(dots, quads[0], values, 0), quads[1], values, 1);
    return vdotq_laneq_s32(vdotq_laneq_s32(dots, quads[2], values, 2), quads[3], values, 3);
}

INLINE float32x4_t dot_32(const int8x16_t *quads, const int8_t *x) {
    return vcvtq_f32_s32(dot_16(dot_16(vdupq_n_s32(0), quads, x), quads + 4, x + 16));
}

/* Adds the block's products with every token to `sums`. It takes four rows at a time, which stay in 16 registers. */
INLINE void int_block(const uint8_t *w, format type, const int8_t *table, vec scales, const qblock *x, size_t tokens,
                      float *sums) {
    int8x16_t levels = vld1q_s8(table), quads[16];
    UNROLLED for (int part = 0; part < 4; part++) {
        UNROLLED for (int quad = 0; quad < 16; quad++) {
            uint8x16_t stored = vld1q_u8(w + (type == INT8 ? quad : quad / 2) * 64 + part * 16);
            uint8x16_t codes = quad % 2 ? vshrq_n_u8(stored, 4) : vandq_u8(stored, vdupq_n_u8(15));
            quads[quad] = type == INT8 ? vreinterpretq_s8_u8(stored) : vqtbl1q_s8(levels, codes);
        }
        for (size_t t = 0; t < tokens; t++) {
            float *out = sums + t * TILE + part * 4;
            float32x4_t first = vmulq_n_f32(dot_32(quads, x[t].values), x[t].scales[0]);
            float32x4_t both = vfmaq_n_f32(first, dot_32(quads + 8, x[t].values + 32), x[t].scales[1]);
            vst1q_f32(out, vfmaq_f32(vld1q_f32(out), both, scales.part[part]));
        }
    }
}

enum { SHORT_TILES = 1, SHORT_GROUP = 4 };

typedef struct {
    int32x4_t part[4];
} ivec;

/* Each part has four rows' first column, and then their second. */
typedef struct {
    int16x4x2_t part[4];
} short_pairs;

INLINE ivec i_zero(void) { return (ivec){{vdupq_n_s32(0), vdupq_n_s32(0), vdupq_n_s32(0), vdupq_n_s32(0)}}; }
INLINE vec i_to_floats(ivec a) { EACH_PART(vcvtq_f32_s32(a.part[i])); }

INLINE short_pairs load_pairs(const void *x) {
    short_pairs w;
    UNROLLED for (int i = 0; i < 4; i++) w.part[i] = vld2_s16((const int16_t *)x + i * 8);
    return w;
}

INLINE ivec i_dot(short_pairs w, const int16_t *x, ivec sums) {
    int16x4_t pair = vreinterpret_s16_s32(vdup_n_s32(word_at(x)));
    UNROLLED for (int i = 0; i < 4; i++)
        sums.part[i] = vmlal_lane_s16(vmlal_lane_s16(sums.part[i], w.part[i].val[0], pair, 0), w.part[i].val[1], pair, 1);
    return sums;
}

INLINE void v_store_pairs(void *out, vec even, vec odd) {
    for (int i = 0; i < 4; i++) {
        uint32x4_t pairs = vsliq_n_u32(vreinterpretq_u32_f32(even.part[i]), vreinterpretq_u32_f32(odd.part[i]), 16);
        vst1q_u8((uint8_t *)out + i * 16, vreinterpretq_u8_u32(pairs));
    }
}

#include "operations.h"
#endif
