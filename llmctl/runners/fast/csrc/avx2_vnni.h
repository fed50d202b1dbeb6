/* Products with INT8 and INT4 weights for AVX-VNNI. */
#include "qblock.h"

INLINE void add_octet(__m256i dots[][2], const block w, size_t octet, const qblock *x, const int count) {
    UNROLLED for (int second = 0; second < 2; second++) {
        __m256i weights[2] = {load_quad(w, octet, second, 0), load_quad(w, octet, second, 1)};
        UNROLLED for (int t = 0; t < count; t++) {
            __m256i values = splat_quad(x[t].values, octet * 2 + second);
            __m256i low = _mm256_dpbusd_avx_epi32(dots[t][0], weights[0], values);
            __m256i high = _mm256_dpbusd_avx_epi32(dots[t][1], weights[1], values);
            in_order(low);
            in_order(high);
            dots[t][0] = low, dots[t][1] = high;
        }
    }
}

/* Adds the block's products with `count` tokens to `sums`. `count` must be a constant, so that the sums stay in
   registers. */
INLINE void int_group(const block w, const vec *scales, const qblock *x, const int count, float *sums) {
    vec first[GROUP];
    UNROLLED for (size_t half = 0; half < 2; half++) {
        __m256i dots[GROUP][2];
        UNROLLED for (int t = 0; t < count; t++) dots[t][0] = dots[t][1] = _mm256_set1_epi32(x[t].starts[half]);
        ROLLED for (size_t octet = half * 4; octet < half * 4 + 4; octet++) add_octet(dots, w, octet, x, count);
        UNROLLED for (int t = 0; t < count; t++) {
            vec floats = {_mm256_cvtepi32_ps(dots[t][0]), _mm256_cvtepi32_ps(dots[t][1])};
            if (half == 0) first[t] = v_mul(floats, v_splat(x[t].scales[0]));
            else v_store(sums + t * TILE, v_fma(v_fma(floats, v_splat(x[t].scales[1]), first[t]), *scales, v_load(sums + t * TILE)));
        }
    }
}

enum { UNPACKED_GROUP = GROUP };
