/* AVX-512 with VNNI. */
#include "kernels.h"
#if HAS_X86
#include <immintrin.h>
#define SET avx512
#define ISA TARGET("avx512f,avx512bw,avx512vnni")
#include "avx512.h"
#endif
