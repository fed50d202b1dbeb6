/* Prints how many billion multiply-adds a second this many threads can do with an instruction set's registers alone:
   first of bytes, and then of floats. They are the ceilings for reading a prompt. Usage: peaks THREADS SET */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 1 << 21, TRIES = 8 };

/* Defines a function that runs `step` on `count` independent sums, and returns how many multiply-adds that made.
   The empty assembly hides the values from the compiler, which would otherwise do the products once. */
#define PEAK(name, features, type, register_kind, count, products, step) \
    __attribute__((target(features))) static double name(void) {         \
        type sums[count] = {0}, a = {0}, b = {0};                        \
        for (int round = 0; round < ROUNDS; round++) {                   \
            _Pragma("GCC unroll 16") for (int i = 0; i < count; i++) {   \
                type sum = sums[i];                                      \
                __asm__ volatile("" : register_kind(a), register_kind(b)); \
                sum = step;                                              \
                __asm__ volatile("" : register_kind(sum));               \
                sums[i] = sum;                                           \
            }                                                            \
        }                                                                \
        return (double)ROUNDS * count * products;                        \
    }

#if defined(__x86_64__)
#include <immintrin.h>
typedef int lanes8 __attribute__((vector_size(32)));
typedef int lanes16 __attribute__((vector_size(64)));
PEAK(bytes_avx2, "avx2", __m256i, "+x", 12, 32, _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b)))
PEAK(bytes_avxvnni, "avxvnni", lanes8, "+x", 12, 32, (lanes8)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b))
PEAK(bytes_avx512, "avx512vnni", lanes16, "+v", 16, 64, (lanes16)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)a, (__m512i)b))
PEAK(floats_avx2, "avx2,fma", __m256, "+x", 12, 8, _mm256_fmadd_ps(a, b, sum))
PEAK(floats_avx512, "avx512f", __m512, "+v", 16, 16, _mm512_fmadd_ps(a, b, sum))
PEAK(floats_bf16, "avx512bf16", __m512, "+v", 16, 32, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b))
#define SETS \
    {"avx2", bytes_avx2, floats_avx2}, {"avxvnni", bytes_avxvnni, floats_avx2}, {"avx512", bytes_avx512, floats_avx512}, \
    {"avx512bf16", bytes_avx512, floats_bf16},
#elif defined(__aarch64__)
#include <arm_neon.h>
PEAK(bytes_neon, "arch=armv8.2-a+dotprod", int32x4_t, "+w", 16, 16, vdotq_s32(sum, (int8x16_t)a, (int8x16_t)b))
PEAK(floats_neon, "arch=armv8.2-a", float32x4_t, "+w", 16, 4, vfmaq_f32(sum, a, b))
#define SETS {"neon", bytes_neon, floats_neon},
#else
#define SETS
#endif

static const struct {
    const char *name;
    double (*bytes)(void), (*floats)(void);
} sets[] = {SETS{NULL}};

static double best_rate(double (*run)(void), int threads) {
    double best = 0;
    for (int try = 0; try < TRIES; try++) {
        double products = 0, start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : products)
        products += run();
        double rate = products / (omp_get_wtime() - start) / 1e9;
        best = rate > best ? rate : best;
    }
    return best;
}

/* Prints nothing for a set that it does not know. */
int main(int argc, char **argv) {
    for (int i = 0; argc == 3 && sets[i].name; i++)
        if (!strcmp(sets[i].name, argv[2]))
            printf("%.1f %.1f\n", best_rate(sets[i].bytes, atoi(argv[1])), best_rate(sets[i].floats, atoi(argv[1])));
    return 0;
}
