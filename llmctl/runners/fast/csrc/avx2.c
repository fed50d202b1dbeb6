/* AVX2, with FMA and F16C. */
#include "kernels.h"
#if HAS_X86
#define SET avx2
#define ISA TARGET("avx2,fma,f16c")
#include "avx2.h"
#endif
