/* The vector type for 256-bit registers, and how they read integer weights, with or without VNNI. */
#include <immintrin.h>

#include "scalar.h"

enum { GROUP = 4, BF16_GROUP = 6, PANEL_GROUP = 2 };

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
INLINE __m256 widened(__m256i pairs, int second) {
    return second ? _mm256_castsi256_ps(_mm256_and_si256(pairs, _mm256_set1_epi32(-65536))) : shifted(pairs, 16);
}
INLINE vec v_load_bf16(const void *x, int second) { return (vec){widened(load_256(x, 0), second), widened(load_256(x, 1), second)}; }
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

/* A quad is four columns of a block, and an octet is eight. This copies one quad of activations to every lane. */
INLINE __m256i splat_quad(const int8_t *bytes, size_t quad) { return _mm256_set1_epi32(word_at(bytes + quad * 4)); }

/* Left to itself, a compiler reorders the sums, and unrolls and hoists until it needs more registers than there are. */
#if defined(__GNUC__) || defined(__clang__)
#define in_order(sum) __asm__ volatile("" : "+x"(sum))
#define keep_loads_here() __asm__ volatile("" ::: "memory")
#else
#define in_order(sum) ((void)0)
#define keep_loads_here() ((void)0)
#endif

/* v_fma, for sums that leave no register to spare. */
INLINE vec ordered_fma(vec a, vec b, vec c) {
    vec sums = v_fma(a, b, c);
    in_order(sums.low);
    in_order(sums.high);
    return sums;
}
#define v_bf16_fma ordered_fma

/* One block of a tile. `data` is as the matrix stores it or, if `is_unpacked`, holds the results of load_quad. */
typedef struct {
    const uint8_t *data;
    format type;
    int is_unpacked;
    __m256i levels;
} block;

INLINE block stored_block(const uint8_t *data, format type, const int8_t *levels) {
    return (block){data, type, 0, _mm256_xor_si256(_mm256_broadcastsi128_si256(load_128(levels, 0)), _mm256_set1_epi8(-128))};
}

/* Returns the first or the second quad of an octet, for the rows [8 * side, 8 * side + 8), with 128 added to each
   weight, since x86 multiplies unsigned bytes by signed ones. */
INLINE __m256i load_quad(const block w, size_t octet, int second, int side) {
    if (w.is_unpacked) return load_256(w.data + octet * 128, second * 2 + side);
    if (w.type == INT8) return _mm256_xor_si256(load_256(w.data + octet * 128, second * 2 + side), _mm256_set1_epi8(-128));
    __m256i codes = load_256(w.data + octet * 64, side);
    return _mm256_shuffle_epi8(w.levels, _mm256_and_si256(second ? _mm256_srli_epi16(codes, 4) : codes, _mm256_set1_epi8(15)));
}

/* Writes every quad of a block to `quads`, and returns the block that reads them there. */
INLINE block unpack(const block w, __m256i quads[32]) {
    ROLLED for (size_t octet = 0; octet < 8; octet++)
        UNROLLED for (int i = 0; i < 4; i++) quads[octet * 4 + i] = load_quad(w, octet, i / 2, i % 2);
    return (block){(const uint8_t *)quads, w.type, 1, w.levels};
}

/* Each of these defines qblock, quantise, int_group, and UNPACKED_GROUP: how many tokens read an unpacked block at once. */
#ifdef WITH_VNNI
#include "avx2_vnni.h"
#else
#include "avx2_bundles.h"
#endif

INLINE void int_few(const block w, const vec *scales, const qblock *x, size_t tokens, float *sums) {
    if (tokens == 1) int_group(w, scales, x, 1, sums);
    else if (tokens == 2) int_group(w, scales, x, 2, sums);
    else if (tokens == 3) int_group(w, scales, x, 3, sums);
    else int_group(w, scales, x, GROUP, sums);
}

/* Adds the block's products with every token to `sums`. For a few tokens, the block is unpacked as it is multiplied.
   More tokens leave no registers for that, so it is unpacked once beforehand. */
INLINE void int_block(const uint8_t *data, format type, const int8_t *table, vec scales, const qblock *x, size_t tokens,
                      float *sums) {
    block w = stored_block(data, type, table);
    if (tokens <= GROUP) {
        int_few(w, &scales, x, tokens, sums);
        return;
    }
    __m256i unpacked[32];
    w = unpack(w, unpacked);
    size_t t = 0;
    for (; t + UNPACKED_GROUP <= tokens; t += UNPACKED_GROUP) int_group(w, &scales, x + t, UNPACKED_GROUP, sums + t * TILE);
    if (t < tokens) int_few(w, &scales, x + t, tokens - t, sums + t * TILE);
}

enum { SHORT_TILES = 1, SHORT_GROUP = 6 };

typedef struct {
    __m256i low, high;
} ivec, short_pairs;

INLINE ivec i_zero(void) { return (ivec){_mm256_setzero_si256(), _mm256_setzero_si256()}; }
INLINE vec i_to_floats(ivec a) { return (vec){_mm256_cvtepi32_ps(a.low), _mm256_cvtepi32_ps(a.high)}; }
INLINE short_pairs load_pairs(const void *x) { return (short_pairs){load_256(x, 0), load_256(x, 1)}; }

INLINE __m256i dot_pair(__m256i sums, __m256i weights, __m256i pair) {
#ifdef WITH_VNNI
    sums = _mm256_dpwssd_avx_epi32(sums, weights, pair);
#else
    sums = _mm256_add_epi32(sums, _mm256_madd_epi16(weights, pair));
#endif
    in_order(sums);
    return sums;
}

INLINE ivec i_dot(short_pairs w, const int16_t *x, ivec sums) {
    __m256i pair = _mm256_set1_epi32(word_at(x));
    return (ivec){dot_pair(sums.low, w.low, pair), dot_pair(sums.high, w.high, pair)};
}

INLINE __m256i paired(__m256 even, __m256 odd) {
    return _mm256_blend_epi16(_mm256_castps_si256(even), _mm256_slli_epi32(_mm256_castps_si256(odd), 16), 0xaa);
}

INLINE void v_store_pairs(void *out, vec even, vec odd) {
    _mm256_storeu_si256((__m256i *)out, paired(even.low, odd.low));
    _mm256_storeu_si256((__m256i *)out + 1, paired(even.high, odd.high));
}

#include "operations.h"
