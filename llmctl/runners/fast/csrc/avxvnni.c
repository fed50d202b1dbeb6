/* AVX2 with AVX-VNNI's products of bytes, for the CPUs since Alder Lake that have no AVX-512. */
#include "kernels.h"
#if HAS_AVXVNNI
#define SET avxvnni
#define ISA TARGET("avx2,fma,f16c,avxvnni")
#define WITH_VNNI
#include "avx2.h"
#endif
