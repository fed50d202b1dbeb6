/* The AVX-512 kernels on any x86 CPU, through SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#define ISA
#include "scalar.h"

/* Older SIMDe lacks these four. */
#define LANE_BY_LANE(name, To, to, From, from, convert) \
    static To name(From x) {                            \
        from in[16];                                    \
        to out[16];                                     \
        memcpy(in, &x, sizeof in);                      \
        for (int i = 0; i < 16; i++) out[i] = convert(in[i]); \
        To result;                                      \
        memcpy(&result, out, sizeof out);               \
        return result;                                  \
    }
LANE_BY_LANE(from_halves, __m512, float, __m256i, uint16_t, from_half)
LANE_BY_LANE(from_shorts, __m512i, uint32_t, __m256i, uint16_t, (uint32_t))
LANE_BY_LANE(from_integers, __m512, float, __m512i, int32_t, (float))

static __m512i dot_products(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    int32_t out[16];
    uint8_t a[64];
    int8_t b[64];
    memcpy(out, &sums, 64), memcpy(a, &unsigned_bytes, 64), memcpy(b, &signed_bytes, 64);
    for (int i = 0; i < 64; i++) out[i / 4] += a[i] * b[i];
    return memcpy(&sums, out, 64), sums;
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi32_ps
#undef _mm512_dpbusd_epi32
#define _mm512_cvtph_ps from_halves
#define _mm512_cvtepu16_epi32 from_shorts
#define _mm512_cvtepi32_ps from_integers
#define _mm512_dpbusd_epi32 dot_products

#include "avx512.c"
