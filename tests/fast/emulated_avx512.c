/* The AVX-512 kernels on any x86 CPU, through SIMDe. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>

#define SET emulated
#define ISA
#ifdef EMULATE_BF16
#define WITH_BF16
#endif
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
LANE_BY_LANE(from_integers, __m512, float, __m512i, int32_t, (float))

static __m512i dot_products(__m512i sums, __m512i unsigned_bytes, __m512i signed_bytes) {
    int32_t out[16];
    uint8_t a[64];
    int8_t b[64];
    memcpy(out, &sums, 64), memcpy(a, &unsigned_bytes, 64), memcpy(b, &signed_bytes, 64);
    for (int i = 0; i < 64; i++) out[i / 4] += a[i] * b[i];
    return memcpy(&sums, out, 64), sums;
}

static __m512i short_products(__m512i sums, __m512i left, __m512i right) {
    int32_t out[16];
    int16_t a[32], b[32];
    memcpy(out, &sums, 64), memcpy(a, &left, 64), memcpy(b, &right, 64);
    for (int i = 0; i < 32; i++) out[i / 2] += a[i] * b[i];
    return memcpy(&sums, out, 64), sums;
}

/* And BF16's two. */
static __m512i to_bf16(__m512 high, __m512 low) {
    uint32_t in[32];
    uint16_t out[32];
    memcpy(in, &low, 64), memcpy(in + 16, &high, 64);
    for (int i = 0; i < 32; i++) out[i] = (uint16_t)((in[i] + 0x7fff + (in[i] >> 16 & 1)) >> 16);
    __m512i result;
    return memcpy(&result, out, 64), result;
}

static __m512 bf16_products(__m512 sums, __m512i left, __m512i right) {
    float out[16];
    uint16_t a[32], b[32];
    memcpy(out, &sums, 64), memcpy(a, &left, 64), memcpy(b, &right, 64);
    for (int i = 0; i < 32; i++) out[i / 2] += float_of((uint32_t)a[i] << 16) * float_of((uint32_t)b[i] << 16);
    return memcpy(&sums, out, 64), sums;
}

#undef _mm512_cvtph_ps
#undef _mm512_cvtepi32_ps
#undef _mm512_dpbusd_epi32
#undef _mm512_dpwssd_epi32
#undef _mm512_cvtne2ps_pbh
#undef _mm512_dpbf16_ps
#define _mm512_cvtph_ps from_halves
#define _mm512_cvtepi32_ps from_integers
#define _mm512_dpbusd_epi32 dot_products
#define _mm512_dpwssd_epi32 short_products
#define _mm512_cvtne2ps_pbh to_bf16
#define _mm512_dpbf16_ps bf16_products
#define __m512bh __m512i

#include "avx512.h"
