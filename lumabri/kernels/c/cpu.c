/* What this processor can run, and the state of its floating-point unit. */
#include "kernels.h"
#include "pool.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

const char *lk_runnable_isas(void) {
    unsigned a = 0, b, c, d;
    int f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "scalar";
    int vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
    if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        return vnni ? "avx512vnni avxvnni avx2 scalar" : "avx512vnni avx2 scalar";
    return vnni ? "avxvnni avx2 scalar" : "avx2 scalar";
}

void standard_floats(void) {
    enum { STANDARD = 0x1f80, FLAGS = 0x3f };
    if ((_mm_getcsr() & ~(unsigned)FLAGS) != STANDARD) _mm_setcsr(STANDARD);
}

#elif defined(__aarch64__)
#include "system.h"

const char *lk_runnable_isas(void) {
    return has_arm_dot_product() ? "neondot neon scalar" : "neon scalar";
}

void standard_floats(void) {
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    if (control) __asm__ volatile("msr fpcr, xzr");
}

#else
#include <fenv.h>

const char *lk_runnable_isas(void) { return "scalar"; }
void standard_floats(void) { fesetenv(FE_DFL_ENV); }

#endif

const char *lk_compiler(void) {
#ifdef __clang__
    return "clang " __clang_version__;
#else
    return "gcc " __VERSION__;
#endif
}
