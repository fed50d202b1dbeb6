/* The vector type and the integer products for 512-bit registers, with VNNI. The including file includes the
   intrinsics, so that tests can emulate them. */
#include "qblock.h"

enum { GROUP = 8, BF16_GROUP = 8, PANEL_GROUP = 8 };

typedef __m512 vec;

#define v_splat _mm512_set1_ps
#define v_load _mm512_loadu_ps
#define v_store _mm512_storeu_ps
#define v_add _mm512_add_ps
#define v_mul _mm512_mul_ps
#define v_div _mm512_div_ps
#define v_max _mm512_max_ps
#define v_min _mm512_min_ps
#define v_fma _mm512_fmadd_ps

INLINE vec v_load_f16(const void *x) { return _mm512_cvtph_ps(_mm256_loadu_si256(x)); }
INLINE vec v_bits_to_exponent(vec a) { return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a), 23)); }

#ifdef WITH_BF16
enum { WORDS_IN_PAIR = 1 };
typedef __m512bh bf16_weights;

INLINE __m512bh as_bf16(__m512i bits) {
    __m512bh pairs;
    memcpy(&pairs, &bits, sizeof pairs);
    return pairs;
}

#define v_load_bf16(x, word) as_bf16(_mm512_loadu_si512(x))

INLINE vec v_dot_bf16(__m512bh w, const float *x, vec sums) {
    return _mm512_dpbf16_ps(sums, w, as_bf16(_mm512_set1_epi32(word_at(x))));
}

/* Rounds floats to bf16, two to each word of `out`. `size` must be a multiple of BLOCK. */
INLINE void round_to_bf16(float *out, const float *x, size_t size) {
    for (size_t i = 0; i < size; i += 2 * TILE) {
        __m512bh pairs = _mm512_cvtne2ps_pbh(v_load(x + i + TILE), v_load(x + i));
        memcpy(out + i / 2, &pairs, sizeof pairs);
    }
}
#else
INLINE vec v_load_bf16(const void *x, int second) {
    __m512i pairs = _mm512_loadu_si512(x);
    return _mm512_castsi512_ps(second ? _mm512_and_si512(pairs, _mm512_set1_epi32(-65536)) : _mm512_slli_epi32(pairs, 16));
}
#endif

/* Adds a block's products with `count` tokens to `sums`. The block stays in 16 registers, each with one quad: four
   columns of every row. Several tokens at once give enough independent sums to hide their latency. */
INLINE void int_group(const __m512i *quads, vec scales, const qblock *x, const int count, float *sums) {
    __m512i dots[4][2];
    for (int t = 0; t < count; t++)
        for (int half = 0; half < 2; half++) dots[t][half] = _mm512_set1_epi32(x[t].starts[half]);
    UNROLLED for (int i = 0; i < 16; i++) {
        int half = i % 2, quad = half * 8 + i / 2;
        for (int t = 0; t < count; t++)
            dots[t][half] = _mm512_dpbusd_epi32(dots[t][half], quads[quad], _mm512_set1_epi32(word_at(x[t].values + quad * 4)));
    }
    for (int t = 0; t < count; t++) {
        vec first = v_mul(_mm512_cvtepi32_ps(dots[t][0]), v_splat(x[t].scales[0]));
        vec both = v_fma(_mm512_cvtepi32_ps(dots[t][1]), v_splat(x[t].scales[1]), first);
        v_store(sums + t * TILE, v_fma(both, scales, v_load(sums + t * TILE)));
    }
}

INLINE void int_block(const uint8_t *w, format type, const int8_t *table, vec scales, const qblock *x, size_t tokens,
                      float *sums) {
    __m512i quads[16], offset = _mm512_set1_epi8(-128), nibble = _mm512_set1_epi8(15);
    __m512i levels = _mm512_xor_si512(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i *)table)), offset);
    UNROLLED for (int quad = 0; quad < 16; quad++) {
        __m512i stored = _mm512_loadu_si512(w + (type == INT8 ? quad : quad / 2) * 64);
        __m512i codes = _mm512_and_si512(quad % 2 ? _mm512_srli_epi16(stored, 4) : stored, nibble);
        quads[quad] = type == INT8 ? _mm512_xor_si512(stored, offset) : _mm512_shuffle_epi8(levels, codes);
    }
    size_t t = 0;
    for (; t + 4 <= tokens; t += 4) int_group(quads, scales, x + t, 4, sums + t * TILE);
    if (tokens - t == 3) int_group(quads, scales, x + t, 3, sums + t * TILE);
    if (tokens - t == 2) int_group(quads, scales, x + t, 2, sums + t * TILE);
    if (tokens - t == 1) int_group(quads, scales, x + t, 1, sums + t * TILE);
}

enum { SHORT_TILES = 2, SHORT_GROUP = 8 };

/* To GCC the lanes of an __m512i have 64 bits. Sums of that type are copied to other registers around each product. */
#if defined(__GNUC__) || defined(__clang__)
typedef int32_t ivec __attribute__((vector_size(64)));
#define AS(type, vector) ((type)(vector))
#else
typedef __m512i ivec;
#define AS(type, vector) (vector)
#endif
typedef __m512i short_pairs;

#define load_pairs _mm512_loadu_si512

INLINE ivec i_zero(void) { return AS(ivec, _mm512_setzero_si512()); }
INLINE vec i_to_floats(ivec a) { return _mm512_cvtepi32_ps(AS(__m512i, a)); }

INLINE ivec i_dot(short_pairs w, const int16_t *x, ivec sums) {
    return AS(ivec, _mm512_dpwssd_epi32(AS(__m512i, sums), w, _mm512_set1_epi32(word_at(x))));
}

INLINE void v_store_pairs(void *out, vec even, vec odd) {
    __m512i low = _mm512_and_si512(_mm512_castps_si512(even), _mm512_set1_epi32(0xffff));
    _mm512_storeu_si512(out, _mm512_or_si512(low, _mm512_slli_epi32(_mm512_castps_si512(odd), 16)));
}

#include "operations.h"
