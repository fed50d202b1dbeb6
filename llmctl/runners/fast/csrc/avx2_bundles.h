/* Products with INT8 and INT4 weights for AVX2 without VNNI, in little more than two operations for 32 multiply-adds.

   AVX2 multiplies unsigned bytes by signed ones, and adds each two neighbours in 16 bits. Widening such a sum costs as
   much as making it, so here four are added up before one is widened. The 8 activations that meet in it are a "bundle".
   They are scaled down until no weights can make their sum overflow, which costs about a bit of their precision.
   But widening is a product too, so each bundle gets a scale of its own for free, which wins that back.

   A quarter of a block has two bundles. The first has the first two columns of each quad, and the second the others. */

#define LARGEST_FACTOR 8000.0f /* So that the sums of a block's 8 bundles, times their factors, stay below 2^31. */

/* A block of one token's activations. An activation is worth value * its bundle's factor * scale. */
typedef struct {
    int8_t values[BLOCK];
    int16_t starts[8]; /* Each bundle's sum begins here, which cancels the weights' 128. It may wrap meanwhile. */
    int16_t factors[8];
    float scale;
} qblock;

/* Returns the sum or the maximum of each bundle, given a block's 8 vectors. */
INLINE __m256 over_bundles(const __m256 x[8], const int takes_maximum) {
#define JOIN(a, b) (takes_maximum ? _mm256_max_ps(a, b) : _mm256_add_ps(a, b))
    __m256 halves[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        __m256 first = JOIN(x[4 * half], x[4 * half + 1]), second = JOIN(x[4 * half + 2], x[4 * half + 3]);
        halves[half] = JOIN(_mm256_shuffle_ps(first, second, 0x88), _mm256_shuffle_ps(first, second, 0xdd));
    }
    return JOIN(_mm256_permute2f128_ps(halves[0], halves[1], 0x20), _mm256_permute2f128_ps(halves[0], halves[1], 0x31));
#undef JOIN
}

/* Returns the largest of 8 floats that are not negative. Compared as integers, a NaN is the largest, and is not lost. */
INLINE float largest_lane(__m256 x) {
    __m128i top = _mm_max_epi32(_mm_castps_si128(_mm256_castps256_ps128(x)), _mm_castps_si128(_mm256_extractf128_ps(x, 1)));
    top = _mm_max_epi32(top, _mm_shuffle_epi32(top, 0x4e));
    return float_of((uint32_t)_mm_cvtsi128_si32(_mm_max_epi32(top, _mm_shuffle_epi32(top, 0xb1))));
}

INLINE __m256 absolute(__m256 x) { return _mm256_and_ps(x, _mm256_castsi256_ps(_mm256_set1_epi32(0x7fffffff))); }

INLINE __m128i to_shorts(__m256 x) {
    __m256i integers = _mm256_cvtps_epi32(x);
    return _mm_packs_epi32(_mm256_castsi256_si128(integers), _mm256_extracti128_si256(integers, 1));
}

/* Stores 4 vectors of whole numbers as bytes. */
INLINE void store_bytes(int8_t *out, const __m256 x[4]) {
    __m256i first = _mm256_packs_epi32(_mm256_cvtps_epi32(x[0]), _mm256_cvtps_epi32(x[1]));
    __m256i second = _mm256_packs_epi32(_mm256_cvtps_epi32(x[2]), _mm256_cvtps_epi32(x[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); /* Packing works within each half of a register. */
    _mm256_storeu_si256((__m256i *)out, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(first, second), order));
}

/* Returns the least scale that each bundle may have, beside weights of at most `largest_weight`.

   Two neighbours, alone or added, may be 127 before rounding: times weights of up to 255, that stays below 2^15.
   The whole bundle's product must too, though rounding may add 4 to the sum of its sizes. */
INLINE __m256 least_scales_of(const float *x, int largest_weight) {
    __m256 sizes[8], pair_sizes[8];
    UNROLLED for (int i = 0; i < 8; i++) {
        __m256 values = _mm256_loadu_ps(x + 8 * i);
        sizes[i] = absolute(values);
        pair_sizes[i] = _mm256_max_ps(sizes[i], absolute(_mm256_add_ps(values, _mm256_permute_ps(values, 0xb1))));
    }
    __m256 by_pairs = _mm256_mul_ps(over_bundles(pair_sizes, 1), _mm256_set1_ps(1.0f / 127));
    __m256 by_sum = _mm256_mul_ps(over_bundles(sizes, 0), _mm256_set1_ps(1 / (32760.0f / (float)largest_weight - 4)));
    return absolute(_mm256_max_ps(by_pairs, by_sum)); /* If either is a NaN, by_sum is, and that is what this takes. */
}

INLINE void quantise(const float *x, int largest_weight, qblock *q) {
    __m256 least_scales = least_scales_of(x, largest_weight), rounded[8];
    q->scale = largest_lane(least_scales) / LARGEST_FACTOR;
    __m256 inverse = _mm256_set1_ps(q->scale > 1e-30f ? 1 / q->scale : 0);
    __m256 factors = _mm256_max_ps(_mm256_ceil_ps(_mm256_mul_ps(least_scales, inverse)), _mm256_set1_ps(1));
    __m256 inverses = _mm256_div_ps(inverse, factors);
    UNROLLED for (int i = 0; i < 8; i++) {
        __m256i bundles = _mm256_add_epi32(_mm256_setr_epi32(0, 0, 1, 1, 0, 0, 1, 1), _mm256_set1_epi32(i / 2 * 2));
        __m256 scaled = _mm256_mul_ps(_mm256_loadu_ps(x + 8 * i), _mm256_permutevar8x32_ps(inverses, bundles));
        rounded[i] = _mm256_round_ps(scaled, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    }
    store_bytes(q->values, rounded);
    store_bytes(q->values + BLOCK / 2, rounded + 4);
    _mm_storeu_si128((__m128i *)q->factors, to_shorts(factors));
    _mm_storeu_si128((__m128i *)q->starts, _mm_mullo_epi16(to_shorts(over_bundles(rounded, 0)), _mm_set1_epi16(-128)));
}

/* Adds the block's products with `count` tokens to `sums`. `count` must be a constant, so that the sums stay in
   registers. */
INLINE void int_group(const block w, const vec *scales, const qblock *x, const int count, float *sums) {
    __m256i dots[GROUP][2];
    keep_loads_here();
    UNROLLED for (int quarter = 0; quarter < 4; quarter++) {
        __m256i shorts[GROUP][2];
        UNROLLED for (int t = 0; t < count; t++) shorts[t][0] = shorts[t][1] = _mm256_set1_epi32(word_at(x[t].starts + 2 * quarter));
        UNROLLED for (int quad = 4 * quarter; quad < 4 * quarter + 4; quad++) {
            __m256i weights[2] = {load_quad(w, quad / 2, quad % 2, 0), load_quad(w, quad / 2, quad % 2, 1)};
            UNROLLED for (int t = 0; t < count; t++) {
                __m256i values = splat_quad(x[t].values, quad);
                UNROLLED for (int side = 0; side < 2; side++) {
                    __m256i sum = _mm256_add_epi16(shorts[t][side], _mm256_maddubs_epi16(weights[side], values));
                    in_order(sum);
                    shorts[t][side] = sum;
                }
            }
        }
        UNROLLED for (int t = 0; t < count; t++) {
            __m256i factors = _mm256_set1_epi32(word_at(x[t].factors + 2 * quarter));
            UNROLLED for (int side = 0; side < 2; side++) {
                __m256i sum = _mm256_madd_epi16(shorts[t][side], factors);
                if (quarter) sum = _mm256_add_epi32(sum, dots[t][side]);
                in_order(sum);
                dots[t][side] = sum;
            }
        }
    }
    UNROLLED for (int t = 0; t < count; t++) {
        vec floats = {_mm256_cvtepi32_ps(dots[t][0]), _mm256_cvtepi32_ps(dots[t][1])};
        v_store(sums + t * TILE, v_fma(v_mul(floats, v_splat(x[t].scale)), *scales, v_load(sums + t * TILE)));
    }
}

enum { UNPACKED_GROUP = 3 }; /* With more tokens, the sums would not stay in registers. */
