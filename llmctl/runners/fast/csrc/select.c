/* Which instruction sets this CPU, and its operating system, can run. */
#include "kernels.h"

extern const kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

#if HAS_X86
#if defined(_MSC_VER) && !defined(__clang__)
#define cpuid(leaf, r) __cpuidex((int *)(r), leaf, 0)
#define saved_registers() ((unsigned)_xgetbv(0))
#else
#include <cpuid.h>
#define cpuid(leaf, r) __cpuid_count(leaf, 0, (r)[0], (r)[1], (r)[2], (r)[3])
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static size_t list_vector_kernels(const kernels **list) {
    enum { EAX, EBX, ECX };
    const unsigned fma = 1u << 12, osxsave = 1u << 27, f16c = 1u << 29, ymm = 0x06, zmm = 0xe0;
    const unsigned avx2 = 1u << 5, avx512f = 1u << 16, avx512bw = 1u << 30, vnni = 1u << 11;
    unsigned top[4], basic[4], extended[4];
    size_t count = 0;
    cpuid(0, top);
    cpuid(1, basic);
    if (top[EAX] < 7 || !has_all(basic[ECX], fma | osxsave | f16c) || !has_all(saved_registers(), ymm)) return 0;
    cpuid(7, extended);
    if (has_all(saved_registers(), zmm) && has_all(extended[EBX], avx512f | avx512bw) && has_all(extended[ECX], vnni))
        list[count++] = &avx512_kernels;
    if (has_all(extended[EBX], avx2)) list[count++] = &avx2_kernels;
    return count;
}

#elif HAS_ARM
#if defined(_WIN32)
#include <windows.h>
#define has_dot_product() IsProcessorFeaturePresent(43) /* PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE */
#elif defined(__linux__)
#include <sys/auxv.h>
#define has_dot_product() (getauxval(AT_HWCAP) & 1ul << 20) /* HWCAP_ASIMDDP */
#elif defined(__ARM_FEATURE_DOTPROD)
#define has_dot_product() 1
#else
#define has_dot_product() 0
#endif

static size_t list_vector_kernels(const kernels **list) {
    list[0] = &neon_kernels;
    return has_dot_product() ? 1 : 0;
}

#else
#define list_vector_kernels(list) 0
#endif

const kernels *const *usable_kernels(void) {
    static const kernels *list[4];
    list[list_vector_kernels(list)] = &portable_kernels;
    return list;
}
