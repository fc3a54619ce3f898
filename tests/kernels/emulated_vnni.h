/* Included first, this lets the VNNI builds run on AVX2, with SIMDe's portable intrinsics. */
#define COMPACT
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* AVX-VNNI's instruction is AVX-512's under another encoding. */
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

/* SIMDe 0.7.4 lacks five conversions, and the gather. */
#define CONVERSION(name, from, to, lane_from, lane_to)                    \
    static inline to name(from x) {                                       \
        union { from all; lane_from lanes[16]; } in = {x};                \
        union { to all; lane_to lanes[16]; } out;                         \
        for (int i = 0; i < 16; i++) out.lanes[i] = (lane_to)in.lanes[i]; \
        return out.all;                                                   \
    }

#undef _mm512_cvtph_ps
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_i32gather_epi32
#define _mm512_cvtph_ps floats_of_halves
#define _mm512_cvtepi32_ps floats_of_ints
#define _mm512_cvtepu8_epi32 ints_of_bytes
#define _mm512_cvtepi8_epi32 ints_of_signed_bytes
#define _mm512_cvtepu16_epi32 ints_of_shorts
#define _mm512_i32gather_epi32 gather_words
CONVERSION(floats_of_halves, __m256i, __m512, _Float16, float)
CONVERSION(floats_of_ints, __m512i, __m512, int32_t, float)
CONVERSION(ints_of_bytes, __m128i, __m512i, uint8_t, int32_t)
CONVERSION(ints_of_signed_bytes, __m128i, __m512i, int8_t, int32_t)
CONVERSION(ints_of_shorts, __m256i, __m512i, uint16_t, int32_t)

static inline __m512i gather_words(__m512i indices, const void *base, int scale) {
    union { __m512i all; int32_t lanes[16]; } at = {indices}, out;
    for (int i = 0; i < 16; i++) __builtin_memcpy(out.lanes + i, (const char *)base + at.lanes[i] * scale, 4);
    return out.all;
}
