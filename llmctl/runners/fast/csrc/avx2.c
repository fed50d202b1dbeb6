/* AVX2, with FMA and F16C. */
#include "kernels.h"
#if HAS_X86
#include <immintrin.h>
#define ISA TARGET("avx2,fma,f16c")
#include "scalar.h"

enum { GROUP = 4 };

typedef struct {
    __m256 low, high;
} vec;

#define BOTH(operation) return (vec){operation(a.low, b.low), operation(a.high, b.high)}

INLINE __m128i load_128(const void *x, int index) { return _mm_loadu_si128((const __m128i *)x + index); }
INLINE __m256i load_256(const void *x, int index) { return _mm256_loadu_si256((const __m256i *)x + index); }
INLINE __m256 shifted(__m256i x, const int bits) { return _mm256_castsi256_ps(_mm256_slli_epi32(x, bits)); }

INLINE vec v_splat(float x) { return (vec){_mm256_set1_ps(x), _mm256_set1_ps(x)}; }
INLINE vec v_load(const float *x) { return (vec){_mm256_loadu_ps(x), _mm256_loadu_ps(x + 8)}; }
INLINE vec v_load_f16(const void *x) { return (vec){_mm256_cvtph_ps(load_128(x, 0)), _mm256_cvtph_ps(load_128(x, 1))}; }
INLINE vec v_load_bf16(const void *x) {
    return (vec){shifted(_mm256_cvtepu16_epi32(load_128(x, 0)), 16), shifted(_mm256_cvtepu16_epi32(load_128(x, 1)), 16)};
}
INLINE void v_store(float *x, vec v) { _mm256_storeu_ps(x, v.low), _mm256_storeu_ps(x + 8, v.high); }
INLINE vec v_add(vec a, vec b) { BOTH(_mm256_add_ps); }
INLINE vec v_mul(vec a, vec b) { BOTH(_mm256_mul_ps); }
INLINE vec v_div(vec a, vec b) { BOTH(_mm256_div_ps); }
INLINE vec v_max(vec a, vec b) { BOTH(_mm256_max_ps); }
INLINE vec v_min(vec a, vec b) { BOTH(_mm256_min_ps); }
INLINE vec v_fma(vec a, vec b, vec c) {
    return (vec){_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
INLINE vec v_bits_to_exponent(vec a) {
    return (vec){shifted(_mm256_castps_si256(a.low), 23), shifted(_mm256_castps_si256(a.high), 23)};
}

/* AVX2 multiplies bytes only as unsigned by signed, and sums them to 16 bits: four instructions for 32 products, of
   which three need the two multiplier ports. With 16-bit operands it is also four, but only two need those ports. So
   a token or two use bytes, and a batch widens the block once for all its tokens. The integer sums are the same. */
enum { NARROW_TOKENS = 2 };

typedef struct {
    union {
        struct {
            int8_t values[BLOCK], sizes[BLOCK];
        } narrow;
        int16_t wide[BLOCK]; /* Each four columns in the order 0, 2, 1, 3. */
    };
    float scales[2];
} qblock;

INLINE void quantise(const float *x, qblock *q, size_t tokens) {
    int8_t values[BLOCK];
    for (int half = 0; half < 2; half++) q->scales[half] = quantise_half(x + half * 32, values + half * 32);
    if (tokens <= NARROW_TOKENS) {
        memcpy(q->narrow.values, values, BLOCK);
        for (int i = 0; i < 2; i++) _mm256_storeu_si256((__m256i *)q->narrow.sizes + i, _mm256_abs_epi8(load_256(values, i)));
        return;
    }
    const __m128i order = _mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15);
    for (int i = 0; i < 4; i++)
        _mm256_storeu_si256((__m256i *)q->wide + i, _mm256_cvtepi8_epi16(_mm_shuffle_epi8(load_128(values, i), order)));
}

/* Columns [4 * quad, 4 * quad + 4) of rows [8 * side, 8 * side + 8), as int8. */
INLINE __m256i load_quad(const uint8_t *w, format type, __m256i levels, int quad, int side) {
    if (type == INT8) return load_256(w, quad * 2 + side);
    __m256i codes = load_256(w, quad / 2 * 2 + side);
    return _mm256_shuffle_epi8(levels, _mm256_and_si256(quad % 2 ? _mm256_srli_epi16(codes, 4) : codes, _mm256_set1_epi8(15)));
}

INLINE vec to_floats(const __m256i dots[2]) { return (vec){_mm256_cvtepi32_ps(dots[0]), _mm256_cvtepi32_ps(dots[1])}; }

/* Keeps a compiler from reordering a chain of integer sums into one that needs more registers than there are. */
#if defined(__GNUC__) || defined(__clang__)
#define in_order(sum) __asm__("" : "+x"(sum))
#else
#define in_order(sum) ((void)0)
#endif

INLINE vec narrow_half(const uint8_t *w, format type, __m256i levels, const qblock *x, int half) {
    __m256i dots[2] = {_mm256_setzero_si256(), _mm256_setzero_si256()};
    UNROLLED for (int quad = half * 8; quad < half * 8 + 8; quad++) {
        __m256i values = _mm256_set1_epi32(word_at(x->narrow.values + quad * 4));
        __m256i sizes = _mm256_set1_epi32(word_at(x->narrow.sizes + quad * 4));
        for (int side = 0; side < 2; side++) {
            __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(load_quad(w, type, levels, quad, side), values));
            dots[side] = _mm256_add_epi32(dots[side], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            in_order(dots[side]);
        }
    }
    return to_floats(dots);
}

INLINE void wide_group(const __m256i *panel, const vec *scales, const qblock *x, const int count, float *sums) {
    vec first[GROUP];
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256i dots[GROUP][2];
        for (int t = 0; t < count; t++) dots[t][0] = dots[t][1] = _mm256_setzero_si256();
        UNROLLED for (int pair = half * 16; pair < half * 16 + 16; pair++)
            for (int t = 0; t < count; t++) {
                __m256i values = _mm256_set1_epi32(word_at(x[t].wide + pair * 2));
                for (int side = 0; side < 2; side++) {
                    dots[t][side] = _mm256_add_epi32(dots[t][side], _mm256_madd_epi16(panel[pair * 2 + side], values));
                    in_order(dots[t][side]);
                }
            }
        for (int t = 0; t < count; t++) {
            if (half == 0) first[t] = v_mul(to_floats(dots[t]), v_splat(x[t].scales[0]));
            else {
                vec both = v_fma(to_floats(dots[t]), v_splat(x[t].scales[1]), first[t]);
                v_store(sums + t * TILE, v_fma(both, *scales, v_load(sums + t * TILE)));
            }
        }
    }
}

INLINE void int_block(const uint8_t *w, format type, const int8_t *table, vec scales, const qblock *x, size_t tokens,
                      float *sums) {
    __m256i levels = _mm256_broadcastsi128_si256(load_128(table, 0));
    if (tokens <= NARROW_TOKENS) {
        for (size_t t = 0; t < tokens; t++) {
            vec first = v_mul(narrow_half(w, type, levels, x + t, 0), v_splat(x[t].scales[0]));
            vec both = v_fma(narrow_half(w, type, levels, x + t, 1), v_splat(x[t].scales[1]), first);
            v_store(sums + t * TILE, v_fma(both, scales, v_load(sums + t * TILE)));
        }
        return;
    }
    /* A weight is widened by leaving it in the high byte, which is one instruction. The factor of 256 is exact. */
    __m256i panel[BLOCK];
    scales = v_mul(scales, v_splat(1.0f / 256));
    UNROLLED for (int quad = 0; quad < 16; quad++)
        for (int side = 0; side < 2; side++) {
            __m256i weights = load_quad(w, type, levels, quad, side);
            panel[quad * 4 + side] = _mm256_slli_epi16(weights, 8);
            panel[quad * 4 + 2 + side] = _mm256_and_si256(weights, _mm256_set1_epi16(-256));
        }
    size_t t = 0;
    for (; t + GROUP <= tokens; t += GROUP) wide_group(panel, &scales, x + t, GROUP, sums + t * TILE);
    for (; t < tokens; t++) wide_group(panel, &scales, x + t, 1, sums + t * TILE);
}

#include "floats.h"

#include "attention.h"
#include "linear.h"

const kernels avx2_kernels = {"avx2", linear, attention};
#endif
