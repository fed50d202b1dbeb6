/* AVX-512 with VNNI and BF16. Products with bf16 weights take half the time, and round their activations to bf16, as
   training did. */
#include "kernels.h"
#if HAS_AVX512BF16
#include <immintrin.h>
#define SET avx512bf16
#define ISA TARGET("avx512f,avx512bw,avx512vnni,avx512bf16")
#define WITH_BF16
#include "avx512.h"
#endif
