/* Which instruction sets this CPU, and its operating system, can run. */
#include "kernels.h"

extern const kernels portable_kernels, avx2_kernels, avxvnni_kernels, avx512_kernels, avx512bf16_kernels, neon_kernels;

#if HAS_X86
#if defined(_MSC_VER) && !defined(__clang__)
#define cpuid(leaf, part, r) __cpuidex((int *)(r), leaf, part)
#define saved_registers() ((unsigned)_xgetbv(0))
#else
#include <cpuid.h>
#define cpuid(leaf, part, r) __cpuid_count(leaf, part, (r)[0], (r)[1], (r)[2], (r)[3])
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}
#endif

static int has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static size_t list_vector_kernels(const kernels **list) {
    enum { EAX, EBX, ECX };
    enum { AVXVNNI = 1 << 4, AVX512BF16 = 1 << 5 };
    const unsigned fma = 1u << 12, osxsave = 1u << 27, f16c = 1u << 29, ymm = 0x06, zmm = 0xe0;
    const unsigned avx2 = 1u << 5, avx512f = 1u << 16, avx512bw = 1u << 30, vnni = 1u << 11;
    unsigned top[4], basic[4], extended[4], newer[4] = {0};
    size_t count = 0;
    cpuid(0, 0, top);
    cpuid(1, 0, basic);
    if (top[EAX] < 7 || !has_all(basic[ECX], fma | osxsave | f16c) || !has_all(saved_registers(), ymm)) return 0;
    cpuid(7, 0, extended);
    if (extended[EAX] >= 1) cpuid(7, 1, newer);
    if (has_all(saved_registers(), zmm) && has_all(extended[EBX], avx512f | avx512bw) && has_all(extended[ECX], vnni)) {
#if HAS_AVX512BF16
        if (has_all(newer[EAX], AVX512BF16)) list[count++] = &avx512bf16_kernels;
#endif
        list[count++] = &avx512_kernels;
    }
    if (!has_all(extended[EBX], avx2)) return count;
#if HAS_AVXVNNI
    if (has_all(newer[EAX], AVXVNNI)) list[count++] = &avxvnni_kernels;
#endif
    list[count++] = &avx2_kernels;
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
    static const kernels *list[6];
    list[list_vector_kernels(list)] = &portable_kernels;
    return list;
}
