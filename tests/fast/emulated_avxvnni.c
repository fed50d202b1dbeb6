/* The AVX-VNNI kernels on any CPU with AVX2. */
#include <immintrin.h>

#define SET emulated
#define ISA TARGET("avx2,fma,f16c")
#define WITH_VNNI
#include "scalar.h"

static ISA __m256i dot_products(__m256i sums, __m256i unsigned_bytes, __m256i signed_bytes) {
    int32_t out[8];
    uint8_t a[32];
    int8_t b[32];
    memcpy(out, &sums, 32), memcpy(a, &unsigned_bytes, 32), memcpy(b, &signed_bytes, 32);
    for (int i = 0; i < 32; i++) out[i / 4] += a[i] * b[i];
    return memcpy(&sums, out, 32), sums;
}

static ISA __m256i short_products(__m256i sums, __m256i left, __m256i right) { return _mm256_add_epi32(sums, _mm256_madd_epi16(left, right)); }

#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpwssd_avx_epi32 short_products
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 dot_products

#include "avx2.h"
