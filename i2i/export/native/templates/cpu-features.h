/* Detection of the instruction sets and extensions that compiler/cpu/targets.py names. */
enum {
    CPU_AVX2 = 1 << 0,
    CPU_AVXVNNI = 1 << 1,
    CPU_AVX512 = 1 << 2,
    CPU_AVX512VNNI = 1 << 3,
    CPU_AVX512BF16 = 1 << 4,
    CPU_NEON = 1 << 5,
    CPU_FULLFP16 = 1 << 6,
    CPU_DOTPROD = 1 << 7
};

#define HAS_BITS(value, mask) (((value) & (mask)) == (mask))

#if defined(__x86_64__)
#include <cpuid.h>

static unsigned detect_cpu_features(void) {
    enum { XCR0_AVX = 0x06, XCR0_AVX512 = 0xe0 };           /* register state that the OS saves */
    enum { EAX_AVXVNNI = 1 << 4, EAX_AVX512BF16 = 1 << 5 }; /* cpuid.h has them only from GCC 11 */
    unsigned eax, ebx, ecx, edx, xcr0, features = CPU_AVX2;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) ||
        !HAS_BITS(ecx, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C | bit_MOVBE))
        return 0;
    __asm__("xgetbv" : "=a"(xcr0), "=d"(edx) : "c"(0));
    if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) ||
        !HAS_BITS(ebx, bit_AVX2 | bit_BMI | bit_BMI2) || !HAS_BITS(xcr0, XCR0_AVX))
        return 0;
    const char *max_isa = getenv("${isa_variable}");
    unsigned avx512 = bit_AVX512F | bit_AVX512CD | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
    if (HAS_BITS(ebx, avx512) && HAS_BITS(xcr0, XCR0_AVX512) &&
        !(max_isa && !strcmp(max_isa, "avx2")))
        features |= CPU_AVX512;
    if (ecx & bit_AVX512VNNI) features |= CPU_AVX512VNNI;
    if (eax >= 1) { /* the highest subleaf */
        __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
        if (eax & EAX_AVXVNNI) features |= CPU_AVXVNNI;
        if (eax & EAX_AVX512BF16) features |= CPU_AVX512BF16;
    }
    return features;
}
#elif defined(__APPLE__)
static int is_sysctl_set(const char *name) {
    int value = 0;
    size_t byte_count = sizeof value;
    return !sysctlbyname(name, &value, &byte_count, 0, 0) && value;
}

static unsigned detect_cpu_features(void) {
    return CPU_NEON | (is_sysctl_set("hw.optional.arm.FEAT_FP16") ? CPU_FULLFP16 : 0) |
           (is_sysctl_set("hw.optional.arm.FEAT_DotProd") ? CPU_DOTPROD : 0);
}
#else
static unsigned detect_cpu_features(void) {
    enum { AT_HWCAP = 16, HWCAP_ASIMDHP = 1 << 10, HWCAP_ASIMDDP = 1 << 20 };
    unsigned long capabilities = getauxval(AT_HWCAP);
    return CPU_NEON | (capabilities & HWCAP_ASIMDHP ? CPU_FULLFP16 : 0) |
           (capabilities & HWCAP_ASIMDDP ? CPU_DOTPROD : 0);
}
#endif
